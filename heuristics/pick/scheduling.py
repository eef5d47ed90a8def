"""The entry points: a problem and a device in, params out."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from heuristics.device import Device
from heuristics.params import FIELD_TYPES, ReductionParams, check_field_type
from heuristics.pick.draft import Breach, Draft
from heuristics.pick.exchange import choose_finishing
from heuristics.pick.invariance import BATCH_INVARIANT, narrowed, stand_in, view_for_any_batch
from heuristics.pick.refitting import looping, refitted
from heuristics.pick.regimes import Regime, classify
from heuristics.pick.solver import solve
from heuristics.pick.staged import should_stage
from heuristics.pick.views import should_group, should_peel
from heuristics.problem import Problem


class Decision(NamedTuple):
    regime: Regime
    params: ReductionParams
    reasons: dict[str, str]


def schedule(problem: Problem, device: Device, **pins: Any) -> ReductionParams:
    """The untuned pick. Keywords pin fields; a pin that no legal schedule has raises ValueError.

    With `batch_invariant=True`, a row is added up in the same order however many rows there are.
    """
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
    pins = dict(pins)
    if type(invariant := pins.pop(BATCH_INVARIANT, False)) is not bool:
        raise ValueError(f"{BATCH_INVARIANT} must be True or False, not {invariant!r}")
    for name, value in pins.items():
        check_field_type(name, value)
    has_an_order = any(operand.is_read for operand in problem.tiled)
    return (_decide_for_any_batch if invariant and has_an_order else _decide_for_this_size)(
        problem, device, pins
    )


def _decide_for_any_batch(problem: Problem, device: Device, pins: Mapping[str, Any]) -> Decision:
    if "entrances" in pins:
        raise ValueError(f"entrances follow from the batch, so they cannot be pinned with {BATCH_INVARIANT}")
    usual, needed = stand_in(problem), dict[str, Any]()
    changes: Mapping[str, Any] = view_for_any_batch(problem, pins)
    while changes:
        if name := next((name for name, value in changes.items() if pins.get(name, value) != value), None):
            raise ValueError(f"with {name}={pins[name]}, a result's bits would depend on its batch")
        needed |= changes
        regime, params, reasons = _decide_for_this_size(usual, device, {**needed, **pins})
        changes = narrowed(problem, params, pins)
    params = refitted(problem, device, looping(usual, params))
    reasons |= {name: "what a batch of any size allows" for name in needed if name not in pins}
    reasons |= dict.fromkeys(("reentrant", "entrances"), "only the grid follows the size of the batch")
    return Decision(regime._replace(why=f"in a batch of {usual.extents[0]:,}, {regime.why}"), params, reasons)


def _decide_for_this_size(problem: Problem, device: Device, pins: Mapping[str, Any]) -> Decision:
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
