"""Measure one stored row again."""

from dataclasses import replace
from pathlib import Path

from heuristics import check
from shmoo.pool import Launcher
from shmoo.results.row import INPUTS, Row
from shmoo.settings import Settings
from shmoo.tuning.dumps import check_dump_directory
from shmoo.tuning.measurer import Measurer
from shmoo.tuning.search import interpretable
from shmoo.tuning.session import open_pool


def measure_again(row: Row, *, dump: Path | None, timeout: float, ray: str | None) -> Row:
    """With the row's timer, and on its model of card if there is one."""
    stored, workload = row.environment, row.workload
    timer, l2 = stored.timer or Settings.timer, stored.l2 or Settings.l2
    settings = Settings(timer=timer, l2=l2, dump=dump, timeout=timeout, ray=ray)
    if settings.dump is not None:
        check_dump_directory(settings.dump)
    with open_pool(settings, Launcher(), problems=1) as pool:
        measurer = Measurer(
            min(pool.stations, key=lambda station: station.info["card"] != stored.card), settings
        )
        if row.params:
            check(workload.problem(), measurer.device, row.params)
        if (
            not measurer.timed
            and row.contender != INPUTS
            and not (row.params and interpretable(workload.problem(), row.params))
        ):
            raise ValueError(f"row {row.id} needs a GPU, and none is visible")
        if failure := measurer.prepare(workload):
            return failure
        if row.contender == INPUTS:
            return Row(environment=measurer.environment, workload=workload, contender=INPUTS, status="ok")
        built = measurer.build(workload, row.params).result() if row.params else None
        return replace(measurer.measure(workload, row.contender, built), is_pick=row.is_pick)
