"""Which of a kernel's outputs can take the memory of which input."""

from collections.abc import Iterable

from heuristics import Problem
from schedulers.planning.plans import Plan
from schedulers.planning.tensors import full_shape


def shared_buffers(plan: Plan, spent: Iterable[int]) -> dict[int, int]:
    """For an output's number, that of the input to write it over. Nothing else needs the `spent` inputs."""
    if not _reads_each_element_once(plan.problem):
        return {}
    full = full_shape(plan.layouts)
    places = {layout.name: (layout.dtype, layout.strides) for layout in plan.layouts if layout.shape == full}
    free = {places[f"x{n}"]: n for n in spent if f"x{n}" in places}
    outputs = range(len(plan.fusion.outputs))
    return {n: free.pop(places[f"y{n}"]) for n in outputs if places.get(f"y{n}") in free}


def _reads_each_element_once(problem: Problem) -> bool:
    """Under any schedule. The ends of a peeled row are a tile so small that several threads load it."""
    gathers = any(operand.table for operand in problem.operands)
    return problem.passes == 1 and not gathers and not problem.can_peel
