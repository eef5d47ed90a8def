"""Write out a short sum of rows that are looked up, as where a mixture of experts joins its experts' results.

As a reduction, in Inductor's kernel or in ours, every element loads and checks its row's index. That takes
several times as long as the memory traffic. Written out as additions, a thread's elements share that work.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, value_of
from schedulers.fuser.building import Builder
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import inductor_ir

NAME = "short_sums"
# Each term is one more load in flight for every element, and so takes registers.
MOST_TERMS = 16
# How many views and pointwise ops may lie between the lookup and the sum.
MOST_BETWEEN = 16

_library = torch.library.Library("schedulers", "FRAGMENT")
_library.define(
    "short_sum(Tensor x, int[] dims, bool keepdim=False) -> Tensor", tags=[torch.Tag.flexible_layout]
)
SHORT_SUM = torch.ops.schedulers.short_sum.default
_library.impl("short_sum", torch.ops.aten.sum.dim_IntList, "CompositeExplicitAutograd")
torch.library.register_fake(SHORT_SUM, lambda *arguments: torch.sum(*arguments), lib=_library)
inductor_ir.lower_with(SHORT_SUM, lambda *arguments: inductor_ir.sum_written_out(MOST_TERMS, *arguments))


def write_out_sums(visit: Visit) -> Iterator[Node]:
    for node in visit.graph.find_nodes(op="call_function", target=aten.aten.sum.dim_IntList):
        if is_short_sum(node) and not visit.settings.wrong_device(value_of(node).device):
            # Under autocast, a sum has a wider type than its terms.
            node.update_arg(0, Builder(node).converted(node.all_input_nodes[0], value_of(node).dtype))
            node.target, node.kwargs = SHORT_SUM, {}
            yield node


def is_short_sum(node: Node) -> bool:
    if node.target is not aten.aten.sum.dim_IntList or len(node.args) < 2 or not node.args[1]:
        return False
    source, dims = node.all_input_nodes[0], aten.reduced_dims(node)
    shape: Any = aten.shape_of(source)
    is_plain = value_of(node).is_floating_point() and "keepdim" not in node.kwargs
    is_across = len(dims) == 1 and dims[0] < len(shape) - 1 and isinstance(shape[dims[0]], int)
    return is_plain and is_across and 1 < shape[dims[0]] <= MOST_TERMS and _is_looked_up(source)


def _is_looked_up(node: Node) -> bool:
    waiting, size = [node], aten.elements_of(node)
    for _ in range(MOST_BETWEEN):
        if waiting and aten.elements_of(source := waiting.pop()) == size and not aten.is_stored(source):
            if op_of(source) in (aten.aten.index, aten.aten.embedding):
                return True
            waiting += source.all_input_nodes if aten.is_view(source) or aten.is_pointwise(source) else ()
    return False
