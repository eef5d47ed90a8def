"""Orders a backward's matrix products so that they need less memory.

Of a linear layer's two gradients, the one whose product frees more memory is worked out first. Under
autocast, the input's is the last to read a saved copy of the weight, and the weight's gradient can then take
that copy's place. For an output layer this is a model's peak. Likewise the weight's is the last to read the
layer's saved input.
"""

import re
from collections.abc import Iterator

from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import base_of, bytes_of, final_users, is_view, value_of
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling, nested_graphs

_PRODUCTS = (aten.aten.mm.default, aten.aten.addmm.default)
_CAST = aten.prims.convert_element_type
_ATTENTION_BACKWARD = re.compile(r"aten\._scaled_dot_product_\w+_backward")


def free_memory_first(visit: Visit) -> Iterator[Node]:
    # Only a backward owns its inputs.
    if not compiling.is_backward_graph(visit.graph):
        return
    yield from _move_up(visit)
    yield from _move_down(visit)
    yield from _move_past_attention(visit)


def _move_up(visit: Visit) -> Iterator[Node]:
    earlier = None  # the last product, unless a write or another stream has come since
    for node in list(visit.graph.nodes):
        if earlier and not _may_pass(node, earlier):
            earlier = None
        if node.target not in _PRODUCTS or visit.settings.wrong_device(device := value_of(node).device):
            continue
        # A result that fits in the L2 is better made right before its reader.
        least = visit.settings.card_for(device).l2_bytes
        gains = earlier and _spared(node, earlier) - _spared(earlier, node) > least
        if earlier and gains and all(map(is_view, views := _needed_from(node, earlier))):
            for each in (*sorted(views), node):
                earlier.prepend(each)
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
            is_unread = all(user in moved or user.op == "output" for node in moved for user in node.users)
            passed = (*_between(product, attention), attention)
            if gains and is_unread and all(_may_pass(node, product) for node in passed):
                for node in sorted((node for node in moved if node < attention), reverse=True):
                    attention.append(node)
                yield product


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
