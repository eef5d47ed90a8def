"""The tuned schedules that a benchmark enters beside the heuristic's pick."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from heuristics import ReductionParams, check
from shmoo.results.comparison import comparisons
from shmoo.results.locating import RECORDINGS
from shmoo.results.store import read
from shmoo.tuning.measurer import Measurer
from shmoo.workload import Workload


class StoredBest:
    """A problem's best schedule on the same card, in `db` or a recording; else another's, if it is legal."""

    def __init__(self, db: Path) -> None:
        shipped = {where: params for path in RECORDINGS.values() for where, params in _best(path).items()}
        self._same_card = shipped | _best(db)
        self._any_card = {key: params for (_, key), params in shipped.items()}

    def __call__(self, measurer: Measurer, workload: Workload) -> Iterator[ReductionParams]:
        key = workload.key
        if params := self._same_card.get((measurer.environment.card, key)) or self._any_card.get(key):
            with suppress(ValueError):
                check(workload.problem(), measurer.device, params)
                yield params


def _best(path: Path) -> dict[tuple[str, str], ReductionParams]:
    found = comparisons(*read(path)) if path.exists() else []
    return {
        (c.environment.card, result.workload.key): result.best
        for c in reversed(found)
        for result in c.problems
        if not result.unrivalled
    }
