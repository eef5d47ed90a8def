"""Sharing one GPU with the other workers."""

import faulthandler
import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from schedulers import torch_internals
from schedulers.torch_internals.steady_tuning import tune_steadily
from shmoo.measure.building import keep_triton_settings

# A worker that holds the GPU this long has a kernel that hangs. It exits before the others run out of time.
LONGEST_HOLD_SECONDS, STANDARD_ERROR = 60, 2


class GpuLock:
    """Held by one worker at a time, while it times kernels."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "a")  # noqa: SIM115 - it lasts as long as the process
        self._depth, self._stopped_seconds = 0, 0.0

    def clock(self) -> float:
        """In seconds. It stands still in `clock_stopped`, as while this worker waits for another."""
        return time.monotonic() - self._stopped_seconds

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        stopped = self.clock()
        try:
            yield
        finally:
            self._stopped_seconds += self.clock() - stopped

    def __enter__(self) -> None:
        if not self._depth:  # else Inductor is timing a kernel within a step that is being measured
            self._acquire()
        self._depth += 1

    def _acquire(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()  # an earlier kernel that hangs must not hold up the other workers
        with self.clock_stopped():
            fcntl.flock(self._file, fcntl.LOCK_EX)
        faulthandler.dump_traceback_later(LONGEST_HOLD_SECONDS, exit=True, file=STANDARD_ERROR)

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            faulthandler.cancel_dump_traceback_later()
            fcntl.flock(self._file, fcntl.LOCK_UN)


@cache
def join(gpu_lock: str) -> GpuLock:
    """Sets this process up to compile beside others. Inductor times variants of a kernel in its first run."""
    keep_triton_settings()
    tune_steadily()
    torch_internals.tune_while_holding(lock := GpuLock(gpu_lock))
    # Otherwise the side that compiles first would pay for both.
    torch_internals.set_up_cpp_inside(lock.clock_stopped())
    return lock


def release(device: str) -> None:
    """Leaves the GPU's memory to other workers."""
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
