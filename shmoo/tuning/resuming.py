"""Which of a problem's stored rows a sweep goes on from."""

from itertools import takewhile
from typing import NamedTuple

from heuristics import ReductionParams, schedule
from shmoo.results.fingerprint import digest
from shmoo.results.row import Row
from shmoo.results.store import Store
from shmoo.tuning.measurer import Measurer
from shmoo.workload import Workload


class Start(NamedTuple):
    revision: str
    rows: list[Row]
    """Those that count as measured."""


def resume(store: Store, measurer: Measurer, workload: Workload) -> Start:
    """The latest revision, if each of its schedules still gives the kernel that was timed. Else a new one.

    A new one is named after its code, so that sweeps which run side by side agree on it.
    """
    rows = store.rows(measurer.environment, workload)
    timed = dict.fromkeys((row.params, row.kernel) for row in rows if row.params)
    changed = [now for params, then in timed if (now := _kernel(measurer, workload, params)) != then]
    if changed or not rows:
        pick = _kernel(measurer, workload, schedule(workload.problem(), measurer.device))
        return Start(digest(rows[-1].revision if rows else "", pick, *changed), [])
    return Start(rows[-1].revision, [] if measurer.settings.fresh else _without_false_start(rows))


def _kernel(measurer: Measurer, workload: Workload, params: ReductionParams) -> str:
    try:
        return measurer.kernel(workload, params)
    except ValueError:  # it is no longer legal
        return ""


def _without_false_start(rows: list[Row]) -> list[Row]:
    """Where schedule after schedule failed before any worked, the machine is the likelier cause."""
    failed = list(takewhile(lambda row: not (row.params and row.status == "ok"), rows))
    alone = len(failed) < len(rows) and sum(row.params is not None for row in failed) <= 1
    return rows if alone else rows[len(failed) :]
