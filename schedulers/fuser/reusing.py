"""Write a result over an input that nothing else reads, as Inductor's own kernels do, to save its memory."""

from collections.abc import Sequence

from torch.fx import Node

from heuristics import Problem
from schedulers.fuser import aten
from schedulers.planning.plans import Plan
from schedulers.planning.tensors import full_shape
from schedulers.torch_internals import compiling


def overwritten_inputs(plan: Plan, nodes: Sequence[Node], outputs: int) -> dict[int, int]:
    """For an output's number, that of the input to write it over. `nodes` are the region's inputs."""
    if not _reads_each_element_once(plan.problem):
        return {}
    full = full_shape(plan.layouts)
    places = {layout.name: (layout.dtype, layout.strides) for layout in plan.layouts if layout.shape == full}
    spent = {
        places[f"x{n}"]: n
        for n, node in enumerate(nodes)
        if f"x{n}" in places and nodes.count(node) == 1 and _is_spent(node)
    }
    return {n: spent.pop(places[f"y{n}"]) for n in range(outputs) if places.get(f"y{n}") in spent}


def _reads_each_element_once(problem: Problem) -> bool:
    """Under any schedule. The ends of a peeled row are a tile so small that several threads load it."""
    gathers = any(operand.table for operand in problem.operands)
    return problem.passes == 1 and not gathers and not problem.can_peel


def _is_spent(node: Node) -> bool:
    """Whether it is a matrix product's result, which is always fresh memory, and has no other reader."""
    if len(node.users) > 1 or any(compiling.context_of(u) != compiling.context_of(node) for u in node.users):
        return False
    if aten.op_of(node) in aten.VIEWS:
        return _is_spent(node.all_input_nodes[0])
    return aten.op_of(node) in (aten.aten.mm, aten.aten.bmm)
