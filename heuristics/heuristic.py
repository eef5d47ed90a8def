"""The entry points: a problem and a device in, params out."""

from collections.abc import Mapping
from typing import Any

from heuristics.backtracking import Decision, decide
from heuristics.device import Device
from heuristics.inner import InnerHeuristic
from heuristics.outer import OuterHeuristic
from heuristics.params import ReductionParams
from heuristics.problem import Problem


def schedule(problem: Problem, device: Device, **pins: Any) -> ReductionParams:
    """The untuned pick. Keywords pin fields; a pin that no legal schedule has raises ValueError."""
    return decision(problem, device, pins).params


def inner_reduction_heuristic(problem: Problem, device: Device, **pins: Any) -> ReductionParams:
    """`schedule`, for a problem whose innermost axis is reduced."""
    if not problem.fastest_dim:
        raise ValueError(f"{problem} is an outer reduction: use outer_reduction_heuristic or schedule")
    return schedule(problem, device, **pins)


def outer_reduction_heuristic(problem: Problem, device: Device, **pins: Any) -> ReductionParams:
    """`schedule`, for a problem whose innermost axis is kept."""
    if problem.fastest_dim:
        raise ValueError(f"{problem} is an inner reduction: use inner_reduction_heuristic or schedule")
    return schedule(problem, device, **pins)


def decision(problem: Problem, device: Device, pins: Mapping[str, Any]) -> Decision:
    heuristic = InnerHeuristic if problem.fastest_dim else OuterHeuristic
    return decide(heuristic(problem, device, pins))
