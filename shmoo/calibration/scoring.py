"""A fit, judged on problems that played no part in it."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from heuristics import Device, predicted_us
from shmoo.results.recorded import Recorded
from shmoo.results.replay import outcome_of
from shmoo.terminal import table_text
from shmoo.workload import Workload

LEFT_OUT_EVERY = 3
# Two finals of the same schedules differ by about this much.
REGRET_NOISE = 1.003
# Twice the model's error on the cards that it suits. Beyond it, the costs are of another kind of card.
WRONG_MODEL_ERROR = 0.2


def left_out(workloads: Iterable[Workload]) -> set[Workload]:
    """All problems of every third channel count or width, in each family. Random ones would have twins."""
    workloads, widths = list(workloads), defaultdict(set)
    for workload in workloads:
        widths[workload.family].add(workload.c)
    return {w for w in workloads if w.c in sorted(widths[w.family])[1::LEFT_OUT_EVERY]}


# With more picks untimed than this, the rest say too little about regret.
UNTIMED_SHARE = 0.1


class Score(NamedTuple):
    geomean_regret: float
    p95_regret: float
    model_error: float
    """The median share by which the predicted time of a problem's best schedule is off."""


@dataclass(frozen=True)
class Calibration:
    """For one model of card. The scores are of problems left out of the fit, with both picks timed."""

    start: Device
    fitted: Device
    fitted_problems: int
    scored_problems: int
    missing_problems: int
    before: Score
    after: Score
    path: Path

    @property
    def device(self) -> Device:
        """What the profile holds: the fitted costs if they pick better.

        A fit to some ops can pick worse for others. So truer times break a tie only where regret may not
        show the gain: if the model was far off, or if many picks were never timed.
        """
        change = self.after.geomean_regret / self.before.geomean_regret
        mended = self.after.model_error < WRONG_MODEL_ERROR <= self.before.model_error
        is_unjudged = self.missing_problems > UNTIMED_SHARE * (self.missing_problems + self.scored_problems)
        unjudged = is_unjudged and self.after.model_error < self.before.model_error
        return (
            self.fitted
            if change <= (REGRET_NOISE if mended or unjudged else 1 / REGRET_NOISE)
            else self.start
        )

    def __str__(self) -> str:
        rows = [
            (name, f"{mean:.3f}", f"{p95:.3f}", f"{error:.1%}")
            for name, (mean, p95, error) in (("before", self.before), ("after", self.after))
        ]
        lines = [
            f"{self.start.name}: fitted on {self.fitted_problems} problems, "
            f"and scored on {self.scored_problems} of other widths.",
            table_text(rows, ("", "regret", "95th percentile", "error of the model")),
        ]
        if self.missing_problems:
            lines.append(f"{self.missing_problems} more have a pick that was never timed, and no score.")
        if self.device is not self.fitted:
            lines.append("The fit picks no better, so the profile keeps the costs from before.")
        return "\n".join([*lines, f"Wrote {self.path}"])


def scores(problems: Sequence[Recorded], devices: Sequence[Device]) -> tuple[int, list[Score]]:
    """The number of problems on which every device's pick was timed, and each device's score on those."""
    regrets = [[outcome_of(problem, device).get("regret", 0) for device in devices] for problem in problems]
    scored = [(problem, row) for problem, row in zip(problems, regrets, strict=True) if all(row)]
    if not scored:
        raise ValueError("no problem that was left out of the fit has times for its picks: sweep more sizes")
    found = []
    for position, device in enumerate(devices):
        column = [row[position] for _, row in scored]
        errors = [_model_error(problem, device) for problem, _ in scored]
        found.append(
            Score(
                statistics.geometric_mean(column), float(np.quantile(column, 0.95)), statistics.median(errors)
            )
        )
    return len(scored), found


def _model_error(problem: Recorded, device: Device) -> float:
    params, time = min(problem.widest_round.items(), key=lambda entry: entry[1])
    return abs(predicted_us(problem.workload.problem(), device, params) / time - 1)
