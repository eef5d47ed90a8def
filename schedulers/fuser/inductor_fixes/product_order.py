"""Of a linear layer's two gradients, work out first the one whose product frees more memory.

Autograd starts with the weight's. Under autocast, the input's is the last to read a saved copy of the weight,
and the weight's gradient can then take that copy's place. For an output layer this is a model's peak.
"""

from collections.abc import Iterator

from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import bytes_of, final_users, value_of
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling, nested_graphs

_PRODUCT = aten.aten.mm.default


def free_memory_first(visit: Visit) -> Iterator[Node]:
    # Only a backward owns its inputs.
    if not compiling.is_backward_graph(visit.graph):
        return
    for later in visit.graph.find_nodes(op="call_function", target=_PRODUCT):
        views, earlier = _views_before(later)
        device = value_of(later).device
        if earlier.target is not _PRODUCT or visit.settings.wrong_device(device):
            continue
        is_free = earlier not in map(_source, later.all_input_nodes)
        # A result that fits in the L2 is better made right before its reader.
        gains = _spared(later, earlier) - _spared(earlier, later) > visit.settings.card_for(device).l2_bytes
        if is_free and gains and compiling.context_of(earlier) == compiling.context_of(later):
            for node in (*(view for view in views if _source(view) is not earlier), later):
                earlier.prepend(node)
            yield later


def _views_before(node: Node) -> tuple[list[Node], Node]:
    """Those right before it, in order, and the node before them."""
    views, node = list[Node](), node.prev
    while aten.is_view(node):
        views, node = [node, *views], node.prev
    return views, node


def _source(node: Node) -> Node:
    return _source(node.all_input_nodes[0]) if aten.is_view(node) else node


def _spared(first: Node, second: Node) -> int:
    """The bytes of the second's result that fit where only the first's inputs were."""
    sources = set(map(_source, first.all_input_nodes))
    owned = (source for source in sources if not source.name.startswith(nested_graphs.FORWARD_INPUT))
    return min(bytes_of(second), sum(bytes_of(each) for each in owned if set(final_users(each)) == {first}))
