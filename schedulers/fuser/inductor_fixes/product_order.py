"""Orders a backward's matrix products so that they need less memory.

Of a linear layer's two gradients, the one whose product frees more memory is worked out first. Under
autocast, the input's is the last to read a saved copy of the weight, and the weight's gradient can then take
that copy's place. For an output layer this is a model's peak. Likewise the weight's is the last to read the
layer's saved input.
"""

import re
from collections.abc import Iterator
from itertools import islice, takewhile

from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import base_of, bytes_of, final_users, is_view, value_of
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling, nested_graphs

_PRODUCTS = (aten.aten.mm.default, aten.aten.addmm.default)
_CAST = aten.prims.convert_element_type
_ATTENTION_BACKWARD = re.compile(r"aten\._scaled_dot_product_\w+_backward")
# A result that fits in the L2 is better made right before its reader. So a product moves up only if that
# spares more than the L2 holds, or this share of all that the backward is given, which is close to the peak.
LEAST_SHARE = 0.03


def free_memory_first(visit: Visit) -> Iterator[Node]:
    # Only a backward owns its inputs.
    if not compiling.is_backward_graph(visit.graph):
        return
    notable = LEAST_SHARE * sum(map(bytes_of, visit.graph.find_nodes(op="placeholder")))
    yield from _move_up(visit, notable)
    yield from _move_down(visit)
    yield from _move_past_attention(visit)


def _move_up(visit: Visit, notable: float) -> Iterator[Node]:
    earlier = None  # the last product, unless a write or another stream has come since
    for node in list(visit.graph.nodes):
        if earlier and not _may_pass(node, earlier):
            earlier = None
        if node.target not in _PRODUCTS or visit.settings.wrong_device(device := value_of(node).device):
            continue
        least = min(visit.settings.card_for(device).l2_bytes, notable)
        gains = earlier and _spared(node, earlier) - _spared(earlier, node) > least
        if earlier and gains and all(map(is_view, views := _needed_from(node, earlier))):
            for each in (*sorted(views), node):
                earlier.prepend(each)
            _widen_later(node, earlier, notable)
            yield node
        else:
            earlier = node


def _move_down(visit: Visit) -> Iterator[Node]:
    """Where two inputs share a weight, the first's share of its gradient waits for the second's product."""
    for reader in visit.graph.find_nodes(op="call_function", target=aten.aten.addmm.default):
        share = reader.all_input_nodes[0]
        is_alone = share.target in _PRODUCTS and len(share.users) == 1
        if not is_alone or visit.settings.wrong_device(value_of(share).device):
            continue
        if bytes_of(share) > sum(bytes_of(base_of(each)) for each in share.all_input_nodes):
            between = [*_between(share, reader)]
            if not all(map(is_view, between)) and all(_may_pass(node, share) for node in between):
                reader.prepend(share)
                yield share


def _move_past_attention(visit: Visit) -> Iterator[Node]:
    """Attention's backward takes scratch memory of several times its query's, which Inductor does not count.

    The next layer's weight gradient can wait until that is free, since attention keeps its input anyway.
    """
    for attention in [node for node in visit.graph.nodes if _ATTENTION_BACKWARD.match(str(node.target))]:
        kept = set(map(base_of, attention.all_input_nodes))
        for product in sorted({user for tensor in kept for user in final_users(tensor) if user < attention}):
            if product.target not in _PRODUCTS or visit.settings.wrong_device(value_of(product).device):
                continue
            moved, held = _with_views_and_casts(product), set(map(base_of, product.all_input_nodes)) - kept
            gains = max(map(bytes_of, moved)) > sum(map(bytes_of, held))
            passed = (*_between(product, attention), attention)
            if gains and _only_returned(moved) and all(_may_pass(node, product) for node in passed):
                _put_after(attention, moved)
                yield product


def _widen_later(product: Node, sibling: Node, notable: float) -> None:
    """Under autocast, a weight's gradient is cast to fp32. That can wait for the next layer's two products.

    After those, the sibling's result is free, and so is what that layer saved.
    """
    casts = _with_views_and_casts(product) - {product}
    if _only_returned({product, *casts}) and any(bytes_of(c) - bytes_of(product) > notable for c in casts):
        later = _between(sibling, product.graph.output_node())
        passed = takewhile(lambda node: _may_pass(node, product), later)
        _put_after(max(islice((n for n in passed if n.target in _PRODUCTS), 2), default=sibling), casts)


def _only_returned(nodes: set[Node]) -> bool:
    return all(user in nodes or user.op == "output" for node in nodes for user in node.users)


def _put_after(anchor: Node, nodes: set[Node]) -> None:
    for node in sorted((node for node in nodes if node < anchor), reverse=True):
        anchor.append(node)


def _with_views_and_casts(node: Node) -> set[Node]:
    readers = (user for user in node.users if is_view(user) or aten.op_of(user) is _CAST)
    return {node}.union(*map(_with_views_and_casts, readers))


def _between(node: Node, end: Node) -> Iterator[Node]:
    while (node := node.next) is not end:
        yield node


def _may_pass(node: Node, product: Node) -> bool:
    is_elsewhere = compiling.context_of(node) != compiling.context_of(product)
    return not (is_elsewhere or compiling.is_effectful(node.target))


def _needed_from(node: Node, start: Node) -> set[Node]:
    """What it reads from `start` on, also through views."""
    inputs = {each for each in node.all_input_nodes if not each < start}
    return inputs.union(*(_needed_from(each, start) for each in inputs if is_view(each)))


def _spared(first: Node, second: Node) -> int:
    """The bytes of the second's result that fit where only the first's inputs were."""
    sources = set(map(base_of, first.all_input_nodes))
    owned = (source for source in sources if not source.name.startswith(nested_graphs.FORWARD_INPUT))
    return min(bytes_of(second), sum(bytes_of(each) for each in owned if set(final_users(each)) == {first}))
