"""All that the command line does, as functions."""

import csv
import os
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from heuristics import Device
from schedulers import Plan
from schedulers.files import write_atomically
from schedulers.planning.tuned import Key, Winners
from shmoo.results import flat_records, store
from shmoo.results.comparison import Comparison, comparisons
from shmoo.results.locating import PathLike, default_database, locate
from shmoo.results.row import Row
from shmoo.settings import Settings
from shmoo.sizes.labels import text_cell
from shmoo.sizes.selection import shapes
from shmoo.sizes.size import Size
from shmoo.tuning.outcome import SweepResult
from shmoo.tuning.rerunning import measure_again
from shmoo.tuning.session import Session
from shmoo.tuning.stored_best import StoredBest

if TYPE_CHECKING:
    import pandas as pd

    from shmoo.calibration.scoring import Calibration

# With start-up and the comparison, the default sweep then ends within a minute on any machine.
DEFAULT_SECONDS_WITH_NO_GPU = 45

Sizes = Iterable[Size | Plan | Sequence[int]]


def sweep(
    sizes: Sizes | None = None, *, db: PathLike | None = None, progress: bool = True, **settings: Any
) -> SweepResult:
    """Tune each `Size`, `schedulers.Plan`, or (N, C, H, W) of a batch norm. By default, the sample suite.

    `settings` are the command's options: budget, search, timer, l2, timing_ms, timeout, direction, dtype,
    peers, fresh, dump and ray. Rows that `db` already has are not measured again.
    """
    sample = shapes(suite="sample")
    chosen = sample if sizes is None else _checked_sizes(sizes)
    bound = DEFAULT_SECONDS_WITH_NO_GPU if chosen == sample else None
    return Session(chosen, _database(db), _settings(settings), shown=progress, budget_with_no_gpu=bound).run()


def bench(
    sizes: Sizes | None = None, *, db: PathLike | None = None, progress: bool = True, **settings: Any
) -> SweepResult:
    """Time the heuristic's pick, the best stored schedule, the peers and the limit, all in this run.

    By default, on all TIMM sizes. It takes the settings of `sweep`, and adds its rows to `db`.
    """
    chosen, path = shapes() if sizes is None else _checked_sizes(sizes), _database(db)
    checked = _settings(settings | {"fresh": True})
    refusal = "a benchmark needs a GPU, and none is visible. `shmoo compare` shows a recorded one"
    return Session(
        chosen, path, checked, shown=progress, entrants=StoredBest(path), refusal_with_no_gpu=refusal
    ).run()


def calibrate(
    *,
    db: PathLike | None = None,
    results: PathLike | None = None,
    output: PathLike | None = None,
    device: Device | None = None,
    budget: float | None = None,
    progress: bool = True,
) -> "list[Calibration]":
    """Fit the cost model to each model of card, and write its profile where the ops look, or to `output`.

    It sweeps the calibration suite into `db`. With `results`, it fits that database and needs no GPU;
    `device` then describes a card that is not built in.
    """
    from shmoo.calibration import calibrating  # scipy and pandas are slow to import

    target = None if output is None else Path(output)
    if target:
        calibrating.check_output(target)
    if results is not None:
        if db is not None or budget is not None:
            raise ValueError("fitting stored results sweeps nothing, so it takes no db and no budget")
        return calibrating.from_results(locate(results).path, target, device)
    if device is not None:
        raise ValueError("a device applies only to stored results: a sweep asks the card itself")
    return calibrating.from_new_sweep(_database(db), target, Settings(peers=False, budget=budget), progress)


def compare(db: PathLike | None = None) -> list[Comparison]:
    """One comparison for each card, set of versions and timer in `db`, the latest first.

    With no `db`, this and the functions below read the last local GPU sweep, or else the H200 recording.
    A recording that ships is read by its name: "h100" or "h200".
    """
    return comparisons(*store.read(locate(db).path))


def load(db: PathLike | None = None) -> "pd.DataFrame":
    """A row for each measurement, with the columns of `export`."""
    from shmoo.results.frame import to_frame  # pandas is slow to import, and few commands need it

    path = locate(db).path
    return to_frame(store.read(path), path)


def save_report(db: PathLike | None, output: PathLike, *, baseline: PathLike | None = None) -> None:
    """Write one self-contained HTML page. With a `baseline` database, it also shows what changed since."""
    from shmoo.report.page import render
    from shmoo.report.target import check_target

    source, before = locate(db), None if baseline is None else locate(baseline)
    check_target(Path(output))
    page = render(load(source.path), source.description, before and load(before.path))
    write_atomically(Path(output), page)


def export(db: PathLike | None, output: TextIO) -> None:
    """Write a row for each measurement as CSV."""
    path = locate(db).path
    contents, writer = store.read(path), csv.writer(output)
    writer.writerow(flat_records.COLUMNS)
    for record in flat_records.records(contents, path):
        writer.writerow(text_cell(value) if isinstance(value, str) else value for value in record.values())


def save_winners(db: PathLike | None, output: PathLike) -> int:
    """Add each problem's best schedule to a file for `schedulers.load_winners`. Returns their number."""
    winners = Winners(
        (Key.of(comparison.environment.card, subject.fusion, subject.problem), result.best)
        for comparison in reversed(compare(db))
        for result in comparison.problems
        for subject in [result.workload.subject()]
    )
    if not winners.entries:
        raise ValueError(f"{locate(db).description} has no times from a GPU, and so no winners")
    winners.save(Path(output))
    return len(winners.entries)


def rerun(
    row_id: int,
    db: PathLike | None = None,
    *,
    dump: PathLike | None = None,
    timeout: float = Settings.timeout,
    ray: str | None = None,
) -> Row:
    """Measure one row again. The new row is returned, and not stored."""
    source = locate(db)
    row = next((row for row in store.read(source.path).rows if row.id == row_id), None)
    if row is None:
        raise ValueError(f"{source.description} has no row with id {row_id}")
    return measure_again(row, dump=None if dump is None else Path(dump), timeout=timeout, ray=ray)


def pack(db: PathLike | None, output: PathLike) -> None:
    """Write a compressed, read-only copy, which every function here can read. Its name must end in .xz."""
    store.pack(locate(db).path, Path(output))


def _database(db: PathLike | None) -> Path:
    return default_database() if db is None else Path(db)


def _settings(given: dict[str, Any]) -> Settings:
    known = [field.name for field in fields(Settings)]
    if unknown := [name for name in given if name not in known]:
        raise TypeError(f"no setting named {unknown[0]!r}: choose from {', '.join(known)}")
    return Settings(**given)


def _checked_sizes(sizes: Sizes) -> list[Size | Plan]:
    if isinstance(sizes, str | os.PathLike):
        raise TypeError(f"sizes must be a list, such as shapes(suite=...) or shapes(file=...), not {sizes!r}")
    checked: list[Size | Plan] = []
    for size in [sizes] if isinstance(sizes, Size | Plan) else sizes:
        if not isinstance(size, Size | Plan):
            if not isinstance(size, Sequence) or len(size) != 4:
                raise ValueError(f"a size is (N, C, H, W), not {size!r}")
            size = Size(size[0], size[1], size[2], size[3])
        checked.append(size)
    if not checked:
        raise ValueError("there are no sizes to measure")
    return checked
