"""The tuned schedules that a benchmark enters beside the heuristic's pick."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from heuristics import ReductionParams, check
from shmoo.results.comparison import comparisons
from shmoo.results.locating import RECORDING
from shmoo.results.store import read
from shmoo.tuning.runner import Runner
from shmoo.workload import Workload


class StoredBest:
    """A problem's best schedule on the same card in `db`; else the shipped recording's, if it is legal."""

    def __init__(self, db: Path) -> None:
        self._own, self._shipped = _best(db), {key: params for (_, key), params in _best(RECORDING).items()}

    def __call__(self, runner: Runner, workload: Workload) -> Iterator[ReductionParams]:
        if params := self._own.get((runner.environment.card, workload.key)) or self._shipped.get(
            workload.key
        ):
            with suppress(ValueError):
                check(workload.problem(), runner.device, params)
                yield params


def _best(path: Path) -> dict[tuple[str, str], ReductionParams]:
    found = comparisons(*read(path)) if path.exists() else []
    return {
        (c.environment.card, result.workload.key): result.best
        for c in reversed(found)
        for result in c.problems
        if not result.unrivalled
    }
