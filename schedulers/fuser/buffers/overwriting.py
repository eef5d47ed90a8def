"""Write a result over an input that nothing else reads, as Inductor's own kernels do, to save its memory."""

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.lower.region_op import in_call_order, regions_in
from schedulers.fuser.lower.sharing import shared_buffers
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling


def overwrite_inputs(visit: Visit) -> Iterator[Node]:
    for node, region in regions_in(visit.graph):
        _, read, updated, sizes = tuple[Any, ...](node.args)
        inputs = in_call_order(region.call, read, updated)
        if all(isinstance(size, int) for size in sizes):  # other sizes would be another problem
            region.spent = [n for n, each in enumerate(inputs) if inputs.count(each) == 1 and _is_spent(each)]
            if shared_buffers(region.plan, region.spent):
                yield node


def _is_spent(node: Node) -> bool:
    """Whether it is a matrix product's result, which is always fresh memory, and has no other reader."""
    if len(node.users) > 1 or any(compiling.context_of(u) != compiling.context_of(node) for u in node.users):
        return False
    if aten.op_of(node) in aten.VIEWS:
        return _is_spent(node.all_input_nodes[0])
    return aten.op_of(node) in (aten.aten.mm, aten.aten.bmm)
