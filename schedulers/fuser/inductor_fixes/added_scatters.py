"""Scatter straight into the tensor to which a scatter into zeros would be added.

Where the output layer shares its weight with the embedding, that weight has two gradients. The embedding's
has a few rows that are not zero, and Inductor would write all the others and read them back.
"""

from collections.abc import Iterator
from itertools import permutations
from typing import Any

from torch import Tensor
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, shape_of, value_of
from schedulers.fuser.building import Builder, erase_unused, long_dims
from schedulers.fuser.inductor_fixes.crowded_scatters import adds_to_zeros
from schedulers.fuser.visit import Visit
from schedulers.runtime.slabs import sum_dtype
from schedulers.torch_internals import compiling

_MAKE_A_TENSOR = (aten.aten.mm, aten.aten.addmm, aten.aten.bmm, aten.aten.sum, aten.aten.index_put)


def scatter_onto_terms(visit: Visit) -> Iterator[Node]:
    for total in visit.graph.find_nodes(op="call_function", target=aten.aten.add.Tensor):
        if (found := scatter_in(total)) and not visit.settings.wrong_device(value_of(total).device):
            scatter, term = found
            onto = Builder(total).call(scatter.target, term, *scatter.args[1:], **scatter.kwargs)
            total.replace_all_uses_with(onto)
            erase_unused([total])
            yield onto


def scatter_in(total: Node) -> tuple[Node, Node] | None:
    """The scatter into zeros that only this sum reads, and the other term, if that can take their place."""
    if total.target is not aten.aten.add.Tensor or total.kwargs or len(total.all_input_nodes) != 2:
        return None
    like: Any = value_of(total)
    # In 16 bits, a term that is added to a larger number by itself could be lost.
    if like.dtype != sum_dtype(like.dtype) or not all(_lies_as(arg, total) for arg in total.all_input_nodes):
        return None
    for scatter, term in permutations(total.all_input_nodes):
        if adds_to_zeros(scatter) and len(scatter.users) == 1 and _is_private(term):
            return scatter, term
    return None


def _is_private(term: Node) -> bool:
    """Whether nothing else reads its memory. Inductor would scatter in place even what lies in it."""
    if len(term.users) > 1:
        return False
    if aten.is_view(term):
        return _is_private(term.all_input_nodes[0])
    return aten.is_pointwise(term) or op_of(term) in _MAKE_A_TENSOR


def _lies_as(term: Node, total: Node) -> bool:
    own = value_of(term)
    is_beside = compiling.context_of(term) == compiling.context_of(total)
    is_alike = is_beside and isinstance(own, Tensor) and own.dtype == value_of(total).dtype
    return is_alike and shape_of(term) == shape_of(total) and long_dims(term) == long_dims(total)
