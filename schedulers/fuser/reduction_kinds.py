"""The ops that combine many elements into one, whether or not a region can hold them."""

from typing import Any

import torch
from torch.fx import Graph, Node

from schedulers.fuser import aten, largest
from schedulers.fuser.aten import op_of
from schedulers.torch_internals import compiling


def _ops(names: str) -> frozenset[Any]:
    return frozenset(getattr(aten.aten, name) for name in names.split())


# Each result is one of the elements, chosen by its order among them.
_SELECTING = _ops(
    """amax amin max min aminmax topk sort kthvalue median nanmedian mode cummax cummin scatter_reduce
    index_reduce segment_reduce _foreach_max _embedding_bag _embedding_bag_forward_only"""
) | {aten.prims.prepare_softmax_online, largest.OP}
_POOLING = _ops(
    """max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
    fractional_max_pool2d fractional_max_pool3d"""
) | frozenset(compiling.pooling_prims())
_ADDING = _ops(
    """_foreach_norm cumsum cumprod logcumsumexp _logcumsumexp index_add scatter_add histc bincount
    _cdist_forward _pdist_forward _ctc_loss _cudnn_ctc_loss _fused_rms_norm _weight_norm_interface"""
)


def selects(node: Node) -> bool:
    return op_of(node) in _SELECTING or op_of(node) in _POOLING


def listed(graph: Graph) -> list[Node]:
    """Those that the report has. In backward, a scatter is only the gradient of some indexing."""
    is_forward = not compiling.is_backward_graph(graph)
    return [
        node for node in graph.nodes if aten.is_reduction(node) or (is_forward and _is_other_reduction(node))
    ]


def _is_other_reduction(node: Node) -> bool:
    """One that the kernels cannot run. Matrix products, convolutions, attention and pooling do not count."""
    if op_of(node) in aten.REDUCERS or op_of(node) is None:
        return False
    if op_of(node) in (aten.aten.index_put, aten.aten._unsafe_index_put):
        return bool(node.args[3] if len(node.args) > 3 else node.kwargs.get("accumulate"))
    if op_of(node) is aten.aten.scatter:
        return "reduce" in node.kwargs
    is_tagged = torch.Tag.reduction in getattr(node.target, "tags", ())
    return is_tagged or op_of(node) in _SELECTING or op_of(node) in _ADDING
