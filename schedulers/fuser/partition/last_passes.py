"""Find the pointwise ops that apply a region's statistics, where the region could not do so itself.

A global response norm is an example: each channel's scale depends on all other channels' sums. Such a last
pass is a region with no reduction. Its kernel loads each statistic once for a whole tile, where Inductor's
works out an address and loads it again for every element.
"""

import operator

from torch.fx import Graph, Node

from schedulers.fuser import aten
from schedulers.fuser.aten import available_from, op_of
from schedulers.fuser.lower import region_op
from schedulers.fuser.regions import moves
from schedulers.torch_internals import compiling


def last_passes(graph: Graph) -> dict[Node, list[int]]:
    """Results that must be stored, each with the dimensions along which its statistics are constant."""
    derived, found = set[Node](), dict[Node, list[int]]()
    for node in graph.nodes:
        sources = [arg for arg in node.all_input_nodes if arg in derived]
        if op_of(node) is operator.getitem and node.args[0].target in region_op.OPS:
            derived.add(node)
        elif sources and (op_of(node) in moves.POOLS or op_of(node) is operator.getitem):
            derived.add(node)
            if dims := _inherited_dims(node, sources[0], found):
                found[node] = dims
        elif sources and (op_of(node) in aten.VIEWS or aten.is_pointwise(node)):
            derived.add(node)
            constant = [_broadcast_dims(node, arg) or found.get(arg) for arg in sources]
            if aten.is_pointwise(node) and (dims := min(filter(None, constant), key=len, default=None)):
                found[node] = dims
    return {
        node: dims
        for node, dims in found.items()
        if aten.is_stored(node) and op_of(node) not in moves.MAX_POOLS
    }


def _inherited_dims(node: Node, source: Node, found: dict[Node, list[int]]) -> list[int] | None:
    """Those of a pooling's input. Else the image's, behind a view or where overlapping windows are heavy."""
    overlaps = op_of(node) in moves.POOLS and moves.overlaps(node)
    return found.get(source) or ([-2, -1] if overlaps or available_from(source) in found else None)


def _broadcast_dims(node: Node, argument: Node) -> list[int]:
    """Counted from the last, as broadcasting does. An `expand` shows as a stride of 0."""
    result, given = aten.value_of(node), aten.value_of(argument)
    varying = {
        dim
        for dim in range(-given.dim(), 0)
        if compiling.size_hint(given.shape[dim]) > 1 and compiling.size_hint(given.stride(dim))
    }
    return [
        d for d in range(-result.dim(), 0) if compiling.size_hint(result.shape[d]) > 1 and d not in varying
    ]
