"""The commands that run kernels."""

import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

import shmoo
from schedulers import Plan
from shmoo.backend_bench.printing import print_results, say
from shmoo.backend_bench.regions import benchmark as regions
from shmoo.backend_bench.regions import printing as regions_printing
from shmoo.backend_bench.training import benchmark as training
from shmoo.backend_bench.training import printing as training_printing
from shmoo.backend_bench.training.recipe import recipes
from shmoo.cli import options, tables
from shmoo.results.locating import RECORDING
from shmoo.results.row import INTERPRETER, short_name
from shmoo.settings import Settings
from shmoo.sizes.plans import chosen_plans
from shmoo.sizes.selection import means_regions
from shmoo.sizes.size import Size
from shmoo.tuning.outcome import SweepInterrupted, SweepResult

Result = TypeVar("Result")

# The suites whose sizes the default recording holds. Its figures say nothing about any others.
RECORDED_SUITES = ("sample", "timm")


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
        if suite in RECORDED_SUITES:
            print("\nFor comparison, the H200 recording that ships in the package (see `shmoo compare`):")
            tables.print_comparisons(shmoo.compare(RECORDING), by_size=False)
        print("\nNothing was timed on a GPU in this run.")
    _check_something_worked(result)


def bench(
    suite: options.Suite = None,
    file: options.ShapesFile = None,
    model: options.Models = None,
    layers: options.Layers = False,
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
    force: options.Force = False,
    profile: options.Profile = False,
    as_json: options.Json = False,
    tokens: options.Tokens = None,
    check: options.Check = True,
) -> None:
    """Time kernels against their peers, by default on all TIMM sizes; or regions, or a training step."""
    chosen = {"timer": timer, "l2": l2, "timing_ms": timing_ms, "direction": direction}
    for_kernels: dict[str, object] = {"shapes": file, "plans": plans, "db": db}
    for_kernels |= {name: value for name, value in chosen.items() if value != getattr(Settings, name)}
    if model is not None and not layers:
        _refuse("a training step, which --model times without --layers", suite=suite, **for_kernels)
        step = {"image_size": image_size, "tokens": tokens, "force": force, "check": check}
        models = training.run(recipes(model, batch, dtype, **step), say, budget)
        print_results(models, training_printing.output(profile), as_json)
        return
    if tokens is not None or not check:
        raise ValueError(
            "--tokens and --no-check apply only to a training step: give --model without --layers"
        )
    if layers and model is None:
        raise ValueError("--layers needs --model")
    if suite is not None and means_regions(suite):
        for_models = {"model": model, "batch": batch, "image_size": image_size, "dtype": dtype}
        _refuse("the suite regions", **for_models, **for_kernels)
        from shmoo.backend_bench.regions.choosing import case_names  # it imports torch, which takes seconds

        names = case_names(suite)
        cases = regions.run(names, say, budget, force=force, profile=profile)
        print_results(cases, regions_printing.output(names, profile), as_json)
        return
    if force or profile:
        raise ValueError(
            "--force and --profile apply only to a training step or to regions: "
            "give --model without --layers, or --suite regions"
        )
    sizes = _chosen(plans, suite=suite, file=file, model=model, batch=batch, image_size=image_size)
    how = {"timer": timer, "l2": l2, "timing_ms": timing_ms, "budget": budget}
    result = _until_interrupted(
        lambda: shmoo.bench(sizes, db=db, progress=True, direction=direction, dtype=dtype, **how)
    )
    if as_json:
        tables.print_json(result.comparisons, str(result.db))
    else:
        tables.print_sweep(result)
    _check_something_worked(result)


def _check_something_worked(result: SweepResult) -> None:
    if not result.failed:
        return
    if not result.comparisons and all(where.card == INTERPRETER for where in result.devices):
        raise ValueError(
            "no GPU is visible, and every problem is too large for the interpreter. "
            "Run the same command on a machine with a GPU"
        )
    raise ValueError("no schedule worked, for the reasons above. The same command tries them all again")


def _refuse(what: str, **options: object) -> None:
    if given := [name.replace("_", "-") for name, value in options.items() if value is not None]:
        raise ValueError(f"--{given[0]} does not apply to {what}")


def calibrate(
    db: options.Database = None,
    budget: Annotated[float | None, typer.Option(metavar="SECONDS", help="A bound on the sweep.")] = None,
    results: Annotated[
        Path | None, typer.Option(metavar="DB", help="Fit these stored results instead; needs no GPU.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="NAME|FILE", help="With --results: a card that is not built in.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="By default, where the ops look.")
    ] = None,
) -> None:
    """Sweep a few sizes, fit the cost model to them, score it on other sizes, and write a device profile."""
    card = None if device is None else options.device_named(device)
    where: dict[str, Any] = {"db": db, "results": results, "output": output}
    print(*_until_interrupted(lambda: shmoo.calibrate(**where, device=card, budget=budget)), sep="\n\n")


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
    if plans is None and means_regions(sources["suite"] or ""):
        from shmoo.backend_bench.regions import choosing  # it imports torch, which takes seconds

        suite = sources.pop("suite")
        _refuse("the suite regions", shapes=sources.pop("file"), **sources)
        return choosing.plans(suite)
    if plans is None:
        return shmoo.shapes(**sources)
    if any(source is not None for name, source in sources.items() if name != "suite"):
        raise ValueError("--plans takes the place of a shapes file or a model")
    return chosen_plans(plans, sources["suite"])


def _until_interrupted(run: Callable[[], Result]) -> Result:
    try:
        return run()
    except SweepInterrupted as interruption:
        print("Interrupted. The best so far:")
        tables.print_sweep(interruption.result, by_size=False)
        sys.exit(128 + signal.SIGINT)
