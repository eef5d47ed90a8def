"""Takes a benchmark's entries through workers. They compile side by side, and are measured one at a time."""

import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from math import inf
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from shmoo.backend_bench.results import Result
from shmoo.pool import Launcher, Task, WorkerStartError
from shmoo.pool.devices import discover_devices
from shmoo.pool.parallel import in_background
from shmoo.pool.worker import Worker

Found = TypeVar("Found", bound=Result)

DEFAULT_BUDGET_SECONDS = 3600.0
# In stages, what is not compiled by then is given up, so that the rest is still measured.
COMPILING_SHARE = 0.75
# The longest that one measuring task may then take, so that a kernel that hangs costs only its own entry.
MEASURING_SECONDS = 90.0
# Compiling leaves memory behind in a process, and a new one costs about as much as one entry.
ENTRIES_PER_PROCESS = 50


class Failed(Exception):
    """A task failed. The first line is the cause, and `status` is that of its `Outcome`."""

    def __init__(self, message: str, status: str = "error") -> None:
        super().__init__(message)
        self.status = status


class Crowded(Exception):
    """The entry may have failed only because others ran beside it. It is compiled again at the end, alone."""


class Unfinished(Exception):
    """The budget left no time for the entry. It has no result, so that a later run takes it up."""


class Entry(ABC, Generic[Found]):
    """One model, region or slice. A benchmark says what happens to it in each step, and the runner when."""

    worker: Worker
    """The runner sets it, if it was given workers."""
    alone = False
    """Whether no other entry is at work."""

    def __init__(self, runner: "Runner", name: str, result: Found) -> None:
        self.runner, self.name, self.result = runner, name, result

    @abstractmethod
    def compile(self) -> bool:
        """Returns whether there is something to measure."""

    @abstractmethod
    def measure(self) -> bool:
        """Returns whether to profile. A failure keeps the figures that came before it."""

    @abstractmethod
    def profile(self) -> None:
        """A failure is only noted, since some hosts allow no profiler."""

    def close(self) -> None:
        """Comes last, whatever failed."""

    def call(self, what: str, function: str, **arguments: Any) -> Any:
        try:
            return self.runner.call(self.worker, what, function, **arguments)
        except Failed as failure:
            if failure.status == "out_of_memory" and not self.alone:
                raise Crowded from failure
            raise

    def fail(self, failure: Failed) -> None:
        if self.result.failure is None:
            self.result.failure = str(failure)
            self.runner.say(f"{self.name} failed in {failure}")

    def note(self, text: str) -> None:
        self.runner.say(f"{self.name}: {text}")


class Runner:
    """With no `timeout`, it works in stages: all entries compile, and then each has the GPU to itself.

    A `timeout` is for more entries than can be kept. It bounds each task, and each entry is measured as soon
    as it is compiled, while others compile.
    """

    def __init__(
        self,
        launcher: Launcher,
        folder: Path,
        device: str,
        say: Callable[[str], None],
        budget: float,
        timeout: float | None,
    ) -> None:
        self._start, self._budget, self._in_stages = time.monotonic(), budget, timeout is None
        self._deadline = self._start + budget * (COMPILING_SHARE if self._in_stages else 1)
        self._launcher, self._say, self._longest = launcher, say, timeout or budget
        self.folder = folder
        """For files that last as long as the run."""
        self.gpu_lock = str(folder / "gpu.lock")
        # Held for an entry while it is measured, so that only one at a time has all that memory.
        self._turn = threading.Lock()
        self._variables = {
            "CUDA_VISIBLE_DEVICES": device,
            "TRITON_INTERPRET": None if device else "1",
            "OMP_NUM_THREADS": "1",
        }

    def worker(self, compile_threads: int = 1, **variables: str | None) -> Worker:
        """By default Inductor would start a process for every core in each worker."""
        threads = {"TORCHINDUCTOR_COMPILE_THREADS": str(compile_threads)}
        return Worker(self._launcher, self._variables | threads | variables)

    def say(self, text: str) -> None:
        self._say(f"{time.monotonic() - self._start:4.0f} s  {text.splitlines()[0]}")

    def call(self, worker: Worker, what: str, function: str, **arguments: Any) -> Any:
        """Runs "module:name" in the worker, within the budget. A failure's message opens with `what`."""
        seconds = min(self._deadline - time.monotonic(), self._longest)
        no_time = Failed if self._in_stages else Unfinished
        if seconds <= 0:
            raise no_time(f"{what}: the budget ran out")
        try:
            outcome = worker.run(Task(function, arguments, seconds))
        except WorkerStartError as error:
            # Hundreds of entries would each be blamed for it.
            raise (Failed if self._in_stages else WorkerStartError)(f"{what}: {error}") from error
        if outcome.status == "timeout" and seconds < self._longest:
            raise no_time(f"{what}: {outcome.message}")
        if outcome.status != "ok":
            raise Failed(f"{what}: {outcome.message}", outcome.status)
        return outcome.value

    def run(self, entries: Sequence[Entry[Found]], workers: Sequence[Worker] = ()) -> Iterator[Found]:
        """Yields each result as soon as it is known. With no `workers`, all entries compile at once."""
        if not self._in_stages:
            yield from (entry.result for entry in self._side_by_side(entries, workers, self._whole))
            return
        ready = set(self._side_by_side(entries, workers, lambda entry: _succeeds(entry, entry.compile)))
        self.say("measuring")
        self._deadline, self._longest = self._start + self._budget, MEASURING_SECONDS
        for entry in entries:
            entry.alone = True
            self._finish(entry, entry in ready)
            yield entry.result
        self.say("done")

    def _finish(self, entry: Entry[Found], is_ready: bool) -> None:
        wants_profile = False
        if is_ready:
            with self._turn:
                wants_profile = _succeeds(entry, entry.measure)
        if wants_profile:
            try:
                entry.profile()
            except Failed as failure:
                entry.note(f"no profile, after a failure in {failure}")
        entry.close()

    def _whole(self, entry: Entry[Found]) -> bool:
        try:
            self._finish(entry, _succeeds(entry, entry.compile))
        except Unfinished:
            entry.worker.stop()  # it may hold the entry on the GPU
            return False
        return True

    def _side_by_side(
        self, entries: Sequence[Entry[Found]], workers: Sequence[Worker], work: Callable[[Entry[Found]], bool]
    ) -> Iterator[Entry[Found]]:
        """Yields the entries for which `work` returns true, as they finish."""
        waiting, crowded = deque(entries), list[Entry[Found]]()
        events: SimpleQueue[Entry[Found] | Future[None]] = SimpleQueue()
        lanes: Sequence[Worker | None] = workers[: len(entries)] or [None] * len(entries)

        def attempt(entry: Entry[Found], worker: Worker | None, alone: bool) -> bool:
            entry.alone = alone
            if worker:
                entry.worker = worker
            try:
                return work(entry)
            except Crowded:
                crowded.append(entry)
                return False

        def serve(worker: Worker | None) -> None:
            # In stages, a worker keeps what it compiled.
            renewed = None if self._in_stages else worker
            for count, entry in enumerate(_taken_from(waiting), 1):
                if attempt(entry, worker, alone=len(lanes) == 1):
                    events.put(entry)
                if renewed and count % ENTRIES_PER_PROCESS == 0:
                    renewed.stop()
            if renewed:
                renewed.stop()

        for lane in lanes:
            in_background(serve, lane).add_done_callback(events.put)
        for _ in lanes:
            while not isinstance(event := events.get(), Future):
                yield event
            event.result()
        yield from (entry for entry in list(crowded) if attempt(entry, lanes[0], alone=True))


def _succeeds(entry: Entry[Found], step: Callable[[], bool]) -> bool:
    try:
        return step()
    except Failed as failure:
        entry.fail(failure)
        return False


def _taken_from(waiting: deque[Entry[Found]]) -> Iterator[Entry[Found]]:
    with suppress(IndexError):  # another thread may take the last one at any moment
        while True:
            yield waiting.popleft()


@contextmanager
def open_runner(
    on_gpu: bool, say: Callable[[str], None], budget: float | None = None, timeout: float | None = None
) -> Iterator[Runner]:
    """`say` gets the progress. Leaving the block ends every worker."""
    for name, seconds in (("budget", budget), ("timeout", timeout)):
        if seconds is not None and not 0 < seconds < inf:
            raise ValueError(f"{name} must be a positive number, not {seconds}")
    folder = tempfile.TemporaryDirectory(prefix="shmoo-", ignore_cleanup_errors=True)
    with folder, closing(Launcher()) as launcher:
        devices = discover_devices(launcher) if on_gpu else [""]
        if not devices:
            raise ValueError("a benchmark needs a GPU, and none is visible")
        yield Runner(launcher, Path(folder.name), devices[0], say, budget or DEFAULT_BUDGET_SECONDS, timeout)
