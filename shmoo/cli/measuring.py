"""The commands that run kernels."""

import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import shmoo
from schedulers import Plan
from shmoo.cli import options, tables
from shmoo.results.locating import RECORDING
from shmoo.results.row import short_name
from shmoo.settings import Settings
from shmoo.sizes.plans import read_plans
from shmoo.sizes.size import Size
from shmoo.tuning.outcome import SweepInterrupted, SweepResult


def sweep(
    suite: options.Suite = None,
    file: options.ShapesFile = None,
    model: options.Model = None,
    plans: options.Plans = None,
    batch: options.Batch = None,
    image_size: options.ImageSize = None,
    db: options.Database = None,
    budget: options.Budget = None,
    search: options.Search = Settings.search,
    timer: options.Timer = Settings.timer,
    l2: options.L2 = Settings.l2,
    timing_ms: options.TimingMs = Settings.timing_ms,
    timeout: options.Timeout = Settings.timeout,
    direction: options.Direction = Settings.direction,
    dtype: options.Dtype = Settings.dtype,
    peers: Annotated[bool, typer.Option(help="Also time the peers and the limit.")] = True,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Ignore stored rows, without deleting them.")
    ] = False,
    dump: options.Dump = None,
    ray: options.Ray = None,
) -> None:
    """Tune each size; by default a sample of TIMM batch norms. The same command resumes."""
    suite = "sample" if (suite, file, model, plans) == (None,) * 4 else suite
    sizes = _chosen(plans, suite=suite, file=file, model=model, batch=batch, image_size=image_size)
    what = {"search": search, "direction": direction, "dtype": dtype, "peers": peers, "fresh": fresh}
    how = {"timer": timer, "l2": l2, "timing_ms": timing_ms, "timeout": timeout, "budget": budget}
    result = _until_interrupted(
        lambda: shmoo.sweep(sizes, db=db, progress=True, dump=dump, ray=ray, **what, **how)
    )
    tables.print_sweep(result)
    if not result.timed:
        print("\nFor comparison, the recording that ships in the package (see `shmoo compare`):")
        tables.print_comparisons(shmoo.compare(RECORDING), by_size=False)
        print("\nNothing was timed on a GPU in this run.")


def bench(
    suite: options.Suite = None,
    file: options.ShapesFile = None,
    model: options.Model = None,
    plans: options.Plans = None,
    batch: options.Batch = None,
    image_size: options.ImageSize = None,
    db: options.Database = None,
    budget: options.Budget = None,
    timer: options.Timer = Settings.timer,
    l2: options.L2 = Settings.l2,
    timing_ms: options.TimingMs = Settings.timing_ms,
    direction: options.Direction = Settings.direction,
    dtype: options.Dtype = Settings.dtype,
    as_json: options.Json = False,
) -> None:
    """Time the heuristic, the best stored schedule and the peers in one run. By default on all TIMM sizes."""
    sizes = _chosen(plans, suite=suite, file=file, model=model, batch=batch, image_size=image_size)
    how = {"timer": timer, "l2": l2, "timing_ms": timing_ms, "budget": budget}
    result = _until_interrupted(
        lambda: shmoo.bench(sizes, db=db, progress=True, direction=direction, dtype=dtype, **how)
    )
    if as_json:
        tables.print_json(result.comparisons, str(result.db))
    else:
        tables.print_sweep(result)


def rerun(
    row: Annotated[int, typer.Argument(help="The row's id, as `export` and warnings give it.")],
    db: options.Database = None,
    timeout: options.Timeout = Settings.timeout,
    dump: options.Dump = None,
    ray: options.Ray = None,
) -> None:
    """Measure one stored row again, and store nothing. Exits with 1 if it fails."""
    result = shmoo.rerun(row, db, dump=dump, timeout=timeout, ray=ray)
    time = f"{result.time_us:.2f} us, spread {result.spread_us:.2f}" if result.time else "not timed"
    print(
        f"{result.workload}, {short_name(result.contender)} on {result.environment}: {result.status}, {time}"
    )
    if result.status != "ok":
        print(result.message)
        sys.exit(1)


def _chosen(plans: Path | None, **sources: Any) -> Sequence[Size | Plan]:
    if plans is None:
        return shmoo.shapes(**sources)
    if any(source is not None for source in sources.values()):
        raise ValueError("--plans takes the place of a suite, a shapes file or a model")
    return read_plans(plans)


def _until_interrupted(run: Callable[[], SweepResult]) -> SweepResult:
    try:
        return run()
    except SweepInterrupted as interruption:
        print("Interrupted. The best so far:")
        tables.print_sweep(interruption.result, by_size=False)
        sys.exit(128 + signal.SIGINT)
