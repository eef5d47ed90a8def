"""The workers of a contest. They compile side by side, and are then timed one at a time on a quiet GPU."""

import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from shmoo.pool import Launcher, Task, WorkerStartError
from shmoo.pool.devices import discover_devices
from shmoo.pool.worker import Worker

DEFAULT_BUDGET_SECONDS = 3600.0
# What is not compiled by then is given up, so that the rest is still measured.
COMPILING_SHARE = 0.75
# The longest that one measuring task may take, so that a kernel that hangs costs only its own entry.
MEASURING_SECONDS = 90.0
NO_TIME, NO_WORKER = NOT_THE_TASKS_FAULT = ("no time", "no worker")


class Failed(Exception):
    """One entry cannot be measured. The first line is the cause."""

    def __init__(self, message: str, status: str = "error") -> None:
        """`status` is that of the task's `Outcome`, or one of `NOT_THE_TASKS_FAULT`."""
        super().__init__(message)
        self.status = status


class Crew:
    def __init__(
        self, launcher: Launcher, folder: Path, on_gpu: bool, budget: float, say: Callable[[str], None]
    ) -> None:
        self._start, self._budget = time.monotonic(), budget
        self._deadline, self._longest = self._start + COMPILING_SHARE * budget, budget
        self._launcher, self._say = launcher, say
        self.folder = folder
        """For files that last as long as the contest."""
        self.gpu_lock = str(folder / "gpu.lock")
        self.turn = threading.Lock()
        """Held for an entry while it is measured, so that only one at a time has all that memory."""
        devices = discover_devices(launcher) if on_gpu else [""]
        if not devices:
            raise ValueError("a benchmark needs a GPU, and none is visible")
        self._variables = {
            "CUDA_VISIBLE_DEVICES": devices[0],
            "TRITON_INTERPRET": None if on_gpu else "1",
            "OMP_NUM_THREADS": "1",
        }

    def worker(self, compile_threads: int = 1, **variables: str | None) -> Worker:
        """By default Inductor would start a process for every core in each worker."""
        threads = {"TORCHINDUCTOR_COMPILE_THREADS": str(compile_threads)}
        return Worker(self._launcher, self._variables | threads | variables)

    def start_measuring(self, longest: float = MEASURING_SECONDS) -> None:
        """From now on the whole budget may be used, and each task may take `longest` seconds."""
        self._deadline, self._longest = self._start + self._budget, longest

    def call(self, worker: Worker, what: str, function: str, **arguments: Any) -> Any:
        """Runs "module:name" in the worker, within the budget. A failure's message opens with `what`."""
        seconds = min(self._deadline - time.monotonic(), self._longest)
        if seconds <= 0:
            raise Failed(f"{what}: the budget ran out", NO_TIME)
        try:
            outcome = worker.run(Task(function, arguments, seconds))
        except WorkerStartError as error:
            raise Failed(f"{what}: {error}", NO_WORKER) from error
        if outcome.status != "ok":
            is_cut_short = outcome.status == "timeout" and seconds < self._longest
            raise Failed(f"{what}: {outcome.message}", NO_TIME if is_cut_short else outcome.status)
        return outcome.value

    def say(self, text: str) -> None:
        self._say(f"{time.monotonic() - self._start:4.0f} s  {text.splitlines()[0]}")


@contextmanager
def open_crew(on_gpu: bool, budget: float | None, say: Callable[[str], None]) -> Iterator[Crew]:
    """`say` gets the progress. Leaving the block ends every worker."""
    budget = DEFAULT_BUDGET_SECONDS if budget is None else budget
    if not 0 < budget < float("inf"):
        raise ValueError(f"budget must be a positive number, not {budget}")
    folder = tempfile.TemporaryDirectory(prefix="shmoo-", ignore_cleanup_errors=True)
    with folder, closing(Launcher()) as launcher:
        yield Crew(launcher, Path(folder.name), on_gpu, budget, say)
