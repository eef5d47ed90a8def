"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import schedulers
from heuristics import Device
from shmoo.backend_bench.training.recipe import BATCHES
from shmoo.results.locating import DEFAULT_RECORDING, RECORDINGS
from shmoo.settings import CHOICES
from shmoo.sizes.suites import SUITES


def device_named(name: str) -> Device:
    """A built-in card, a profile's file, or "live"."""
    if name != "live":
        return Device.load(name) if Path(name).suffix or Path(name).is_file() else Device.named(name)
    try:
        return schedulers.probe_device()
    except RuntimeError as error:
        raise ValueError(str(error)) from None


def _choice(name: str, help: str) -> Any:
    return Option(metavar="|".join(CHOICES[name]), help=help)


Suite = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help=f"Built-in sizes, with commas between several: {', '.join(SUITES)}. "
        "random:SEED:COUNT draws problems, 150 if no count is given. "
        "For bench and sweep also regions, or some of them, as in regions:adaln,losses.",
    ),
]
ShapesFile = Annotated[
    Path | None, Option("--shapes", metavar="FILE", help="CSV, TSV or JSON with N, C, H, W.")
]
Model = Annotated[
    str | None, Option(metavar="NAME", help="The normalizations of timm models, with commas between several.")
]
Models = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Time a training step of these, with commas between several: timm's names, "
        f"{', '.join(BATCHES)}, a FILE.py of your own, or the groups standard and language.",
    ),
]
Layers = Annotated[bool, Option("--layers", help="Time the models' normalizations, each by itself, instead.")]
Force = Annotated[bool, Option("--force", help="Have the backend take all that it can run.")]
Profile = Annotated[
    bool, Option("--profile", help="Also list the time of each kernel in a step or a region.")
]
Plans = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="A Python file that makes plans, or the FILE.jsonl of shmoo zoo --card. "
        "A random suite draws a third of its problems from them.",
    ),
]
Batch = Annotated[int | None, Option(help="The model's batch size; 128 by default for timm's.")]
Tokens = Annotated[int | None, Option(help="A language model's tokens in a sequence; by default its own.")]
Check = Annotated[bool, Option(help="Compare a training step's errors and losses with fp32's.")]
ImageSize = Annotated[int | None, Option(help="The model's image size; by default its own.")]

Source = Annotated[
    Path | None,
    Argument(
        metavar="[DB]",
        help=f"A database, or a shipped recording: {', '.join(RECORDINGS)}. "
        f"By default the last GPU sweep, or else {DEFAULT_RECORDING}.",
    ),
]
Database = Annotated[
    Path | None, Option(metavar="FILE", help="The results database; by default one in your home.")
]
Json = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]

Budget = Annotated[float | None, Option(metavar="SECONDS", help="A bound on the whole run.")]
Search = Annotated[str, _choice("search", "Walk from the heuristic's pick, or try every candidate.")]
Timer = Annotated[
    str,
    _choice(
        "timer",
        "A CUDA graph with a tiny kernel before each call, or with none; CUDA events; or kernel time.",
    ),
]
L2 = Annotated[str, _choice("l2", "Rotate over input sets, reuse one, or flush the cache before each call.")]
TimingMs = Annotated[float, Option(help="Milliseconds of warm-up and repeats for one measurement.")]
Timeout = Annotated[float, Option(metavar="SECONDS", help="After this long a candidate counts as hung.")]
Direction = Annotated[str, _choice("direction", "Which kernels to measure.")]
Dtype = Annotated[
    str | None,
    _choice("dtype", "By default a size's own; else float16 for batch norm, bfloat16 for the rest."),
]
Dump = Annotated[
    Path | None, Option(metavar="DIR", help="Write each candidate's params, source and PTX here.")
]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Run on a Ray cluster: host:port, or auto.")]
