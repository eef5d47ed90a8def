"""Which of a kernel's outputs can take the memory of which inputs."""

from collections import Counter
from collections.abc import Collection

from schedulers.planning.plans import Plan
from schedulers.planning.shape_rewrites import tensor_behind


def hosts_of_outputs(plan: Plan, spent: Collection[int]) -> dict[int, list[int]]:
    """For an output's number, those of the `spent` inputs that it could be written over, under any schedule.

    The thread that writes an element must be the last to read the element in its place. So the input lies as
    the output does and is read in no other way, and the output is written in the last pass.
    """
    problem = plan.problem
    reads = Counter(tensor_behind(operand.name)[0] for operand in problem.operands)
    places = {layout.name: (layout.dtype, layout.shape, layout.strides) for layout in plan.layouts}
    plain = {o.name: o for o in problem.full_size if not o.table and not o.in_place and reads[o.name] == 1}
    found = {}
    for number in range(len(plan.fusion.outputs)):
        output = plain.get(name := f"y{number}")
        if output and (problem.passes == 1 or not output.early):
            found[number] = [n for n in spent if f"x{n}" in plain and places[f"x{n}"] == places[name]]
    return {number: hosts for number, hosts in found.items() if hosts}
