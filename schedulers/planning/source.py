"""Generated source for a named op, with no torch and no GPU."""

from heuristics import Device, Problem, ReductionParams, check, schedule
from heuristics.problem.named_ops import NAMES
from schedulers.codegen.program import Program, generate
from schedulers.planning.named import resolved_formula


def named_program(problem: Problem, device: Device, params: ReductionParams | None = None) -> Program:
    if problem.op not in NAMES:
        raise ValueError(f"{problem} is not one of the named ops: {', '.join(NAMES)}")
    params = params or schedule(problem, device)
    check(problem, device, params)
    return generate(resolved_formula(problem.op), problem, params, device)


def generated_source(problem: Problem, device: Device, params: ReductionParams | None = None) -> str:
    """The Triton source for a `Problem.of`, under `params` or the heuristic's pick."""
    return named_program(problem, device, params).source
