"""The entry points: a problem and a device in, params out."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from heuristics.device import Device
from heuristics.params import FIELD_TYPES, ReductionParams, check_field_type
from heuristics.pick.draft import Breach, Draft
from heuristics.pick.exchange import choose_finishing
from heuristics.pick.regimes import Regime, classify, should_group, should_peel
from heuristics.pick.solver import solve
from heuristics.pick.staged import should_stage
from heuristics.problem import Problem


class Decision(NamedTuple):
    regime: Regime
    params: ReductionParams
    reasons: dict[str, str]


def schedule(problem: Problem, device: Device, **pins: Any) -> ReductionParams:
    """The untuned pick. Keywords pin fields; a pin that no legal schedule has raises ValueError."""
    if problem.fastest_dim:
        return inner_reduction_heuristic(problem, device, **pins)
    return outer_reduction_heuristic(problem, device, **pins)


def inner_reduction_heuristic(problem: Problem, device: Device, **pins: Any) -> ReductionParams:
    """The pick for a problem whose innermost axis is reduced."""
    if not problem.fastest_dim:
        raise ValueError(f"{problem} is an outer reduction: use outer_reduction_heuristic or schedule")
    return decide(problem, device, pins).params


def outer_reduction_heuristic(problem: Problem, device: Device, **pins: Any) -> ReductionParams:
    """The pick for a problem whose innermost axis is kept, or can be `grouped` as if it were."""
    if problem.fastest_dim:
        if problem.grouped_view.fastest_dim:
            raise ValueError(f"{problem} is an inner reduction: use inner_reduction_heuristic or schedule")
        pins.setdefault("grouped", True)
    return decide(problem, device, pins).params


def decide(problem: Problem, device: Device, pins: Mapping[str, Any]) -> Decision:
    """The pick, with its regime and the reason for each field."""
    for name, value in pins.items():
        check_field_type(name, value)
    view = {
        "grouped": should_group(problem, device),
        "peeled": should_peel(problem, pins),
        "staged": should_stage(problem, device, pins),
    }
    try:
        return _decide_rest(Draft(problem, device, pins, view))
    except Breach as breach:
        obstacle = breach
    for field, (value, _) in view.items():
        if field not in pins:
            with suppress(Breach):  # the obstacle to the better choice explains more
                other = view | {field: (not value, obstacle.as_reason(value))}
                return _decide_rest(Draft(problem, device, pins, other))
    wanted = " with " + ", ".join(f"{name}={value}" for name, value in pins.items()) if pins else ""
    raise ValueError(f"cannot schedule {problem} on {device.name}{wanted}: {obstacle}")


def _decide_rest(draft: Draft) -> Decision:
    draft.check_pins()
    regime = classify(draft)
    draft = solve(draft, regime.propose)
    choose_finishing(draft)
    return Decision(regime, draft.params, {field: draft.reasons[field] for field in FIELD_TYPES})
