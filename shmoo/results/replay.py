"""Score any heuristic against recorded times, with no GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from heuristics import Device, Problem, ReductionParams, schedule
from shmoo.results.cards import card_names, device_of
from shmoo.results.recorded import Recorded, recorded

Heuristic = Callable[[Problem, Device], ReductionParams]

OUTCOMES = ("scored", "missing", "failed", "refused", "uncontested")
_COLUMNS = (
    *("card", "family", "direction", "problem", "input_bytes"),
    *("outcome", "stage", "time_us", "best_us", "regret", "params", "message"),
)


@dataclass(frozen=True, eq=False)
class Replay:
    problems: pd.DataFrame
    """A row for each problem on each card. Only one whose outcome is `scored` has a regret."""

    @property
    def summary(self) -> pd.DataFrame:
        """By card and family: the count of each outcome, and the regret of the scored problems."""
        groups = self.problems.groupby(["card", "family"], sort=False)
        table = pd.DataFrame({key: _figures(group) for key, group in groups}).T
        counts = dict.fromkeys(("problems", *OUTCOMES), "int64")
        return table.rename_axis(["card", "family"]).astype(counts)

    def __repr__(self) -> str:
        return self.summary.to_string(float_format="{:.3f}".format)

    def _repr_html_(self) -> str:
        return self.summary.to_html(float_format="{:.3f}".format)


def replay(frame: pd.DataFrame, heuristic: Heuristic = schedule, *, device: Device | None = None) -> Replay:
    """Ask `heuristic` about each problem of `frame`, and look its picks up. No time is ever estimated.

    `device` is by default the built-in one that has the card's name.
    """
    timed = {where: group for where, group in recorded(frame).items() if any(p.rounds for p in group)}
    if not timed:
        raise ValueError("the frame has no times from a GPU, so there is nothing to score against")
    records, names = [], card_names(timed)
    for environment, problems in timed.items():
        card = device or device_of(environment.card)
        records += [_where(p, names[environment]) | outcome_of(p, card, heuristic) for p in problems]
    return Replay(pd.DataFrame(records, columns=_COLUMNS))


def _where(problem: Recorded, card: str) -> dict[str, Any]:
    workload = problem.workload
    return {
        "card": card,
        "family": workload.family,
        "direction": workload.direction,
        "problem": workload.key,
        "input_bytes": workload.tensor_bytes,
    }


def outcome_of(problem: Recorded, device: Device, heuristic: Heuristic = schedule) -> dict[str, Any]:
    question = problem.workload.problem()
    try:
        params = heuristic(question, device)
    except ValueError as error:  # as `schedule` does for pins that no legal schedule has
        return {"outcome": "refused", "message": str(error)}
    if not isinstance(params, ReductionParams):
        raise TypeError(f"the heuristic must return ReductionParams, and gave {params!r} for {question}")
    if failure := problem.failures.get(params):
        return {"outcome": "failed", "params": params, "message": f"{failure.status}: {failure.message}"}
    # Times shift between rounds, so a pick is held only against those that were timed with it.
    for final, times in problem.rounds.items():
        if params in times:
            time, best = times[params], min(times.values())
            found = {"params": params, "stage": "search" if final is None else "final", "time_us": time}
            if not problem.contested:
                return found | {"outcome": "uncontested"}
            return found | {"outcome": "scored", "best_us": best, "regret": time / best}
    return {"outcome": "missing", "params": params}


def _figures(problems: pd.DataFrame) -> dict[str, float]:
    regret = problems["regret"].dropna()
    return {
        "problems": len(problems),
        **{outcome: (problems["outcome"] == outcome).sum() for outcome in OUTCOMES},
        "geomean_regret": np.exp(regret.map(np.log).mean()),
        "p95_regret": regret.quantile(0.95),
        "max_regret": regret.max(),
    }
