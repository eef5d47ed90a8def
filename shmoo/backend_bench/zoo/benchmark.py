"""List the families, choose among them, and take each through a worker."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Any

from shmoo.backend_bench.runner import Failed, Runner, Unfinished, open_runner
from shmoo.backend_bench.zoo import drawing
from shmoo.backend_bench.zoo.drawing import LIBRARIES, Draw
from shmoo.backend_bench.zoo.entry import Method, SliceEntry
from shmoo.backend_bench.zoo.results import SliceResult
from shmoo.pool.cores import compile_process_count, usable_cores
from shmoo.pool.parallel import map_in_parallel

# The whole zoo takes hours on a few cores, so by default its budget is as good as none.
DEFAULT_BUDGET_SECONDS = 30 * 24 * 3600.0
DEFAULT_TIMEOUT_SECONDS = 300.0
# With more, their contexts and slices would not fit on an 80 GB card.
MOST_WORKERS_ON_A_GPU = 16
OFFLINE = {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error", "DIFFUSERS_VERBOSITY": "error"}


@dataclass(frozen=True)
class Selection:
    seed: int = 0
    libraries: Sequence[str] = ()
    """By default, all that are installed."""
    only: Sequence[str] = ()
    sample: int | None = None
    part: str = "1/1"
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Settings of a `Draw` that are not left to the seed."""

    def __post_init__(self) -> None:
        drawing.check_fixed(self.fixed)
        drawing.read_part(self.part)
        if self.sample is not None and self.sample < 1:
            raise ValueError(f"a sample needs at least 1 slice, not {self.sample}")
        if {"model", "block"} & self.fixed.keys() and len(self.only) != 1:
            raise ValueError("--model and --block are for one family: name it with --only")
        for library in (*self.libraries, *(name.partition("/")[0] for name in self.only if "/" in name)):
            if library not in LIBRARIES:
                raise ValueError(f"there is no library {library!r}: choose among {', '.join(LIBRARIES)}")
            if not find_spec(library):
                raise ValueError(_missing(library))


def _missing(library: str) -> str:
    return f"{library} is not installed: run pip install '.[{library}]' in the reduction-schedulers checkout"


class Zoo:
    def __init__(self, runner: Runner, method: Method, workers: int) -> None:
        self._runner, self._method = runner, method
        # With no GPU the interpreter is on by default, and in it no kernel compiles.
        variables = OFFLINE | ({"TRITON_INTERPRET": None} if method.card else {})
        self._workers = [runner.worker(1, **variables) for _ in range(workers)]

    def draws(self, selection: Selection) -> list[Draw]:
        names = self._families(selection)
        if selection.only:
            names = list(dict.fromkeys(name for given in selection.only for name in _meant(given, names)))
        names = drawing.in_drawn_order(names, selection.seed)[: selection.sample]
        return [
            drawing.draw(n, selection.seed, selection.fixed) for n in names[drawing.read_part(selection.part)]
        ]

    def _families(self, selection: Selection) -> list[str]:
        libraries = list(selection.libraries or LIBRARIES)
        if selection.only and all("/" in name for name in selection.only):
            libraries = [
                library for library in libraries if any(n.startswith(f"{library}/") for n in selection.only)
            ]
        for library in [library for library in libraries if not find_spec(library)]:
            self._runner.say(f"Left out, since {_missing(library)}")
            libraries.remove(library)
        if not libraries:
            raise ValueError("there is no library to take these models from")
        count = len(self._workers)

        def listed(number: int) -> list[str]:
            call, worker = self._runner.call, self._workers[number]
            return [
                name
                for library in libraries[number::count]
                for name in call(
                    worker, f"listing {library}", "shmoo.backend_bench.zoo.tasks:families", library=library
                )
            ]

        try:
            return [name for names in map_in_parallel(listed, range(count)) for name in names]
        except (Failed, Unfinished) as failure:
            raise ValueError(str(failure).splitlines()[0]) from None

    def run(self, draws: Sequence[Draw]) -> Iterator[SliceResult]:
        """Yields each result as soon as it is known."""
        entries = [SliceEntry(self._runner, self._method, draw) for draw in draws]
        return self._runner.run(entries, self._workers)


def _meant(given: str, names: Sequence[str]) -> list[str]:
    """The library may be left out."""
    if found := [name for name in names if given in (name, name.partition("/")[2])]:
        return found
    families = {name.partition("/")[2]: name for name in names}
    near = [families[family] for family in get_close_matches(given.rpartition("/")[2], families)]
    hint = f"did you mean {' or '.join(near)}?" if near else "`shmoo zoo --list` shows them all"
    raise ValueError(f"there is no family {given!r}: {hint}")


@contextmanager
def open_zoo(
    method: Method,
    say: Callable[[str], None],
    workers: int | None = None,
    budget: float | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
) -> Iterator[Zoo]:
    """`timeout` bounds each step of a slice. Leaving the block ends every worker."""
    if workers is not None and workers < 1:
        raise ValueError(f"there must be at least 1 worker, not {workers}")
    on_gpu = not (method.card or method.only_cut) and method.device == "cuda"
    cores = compile_process_count(0, usable_cores())
    with open_runner(on_gpu, say, DEFAULT_BUDGET_SECONDS if budget is None else budget, timeout) as runner:
        yield Zoo(runner, method, workers or (min(cores, MOST_WORKERS_ON_A_GPU) if on_gpu else cores))
