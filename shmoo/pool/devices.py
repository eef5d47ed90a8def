"""Find the GPUs without initializing CUDA in this process."""

import ctypes
import os
from functools import partial
from itertools import takewhile

from shmoo.pool.interface import Task, WorkerStartError
from shmoo.pool.launcher import Launcher
from shmoo.pool.parallel import map_in_parallel
from shmoo.pool.worker import Worker

# Without persistence mode, the driver takes a few seconds to wake each card.
PROBE_SECONDS = 60.0
# CUDA_ERROR_STUB_LIBRARY, _NO_DEVICE and _INVALID_DEVICE. Any other error is a broken driver, which
# should not quietly turn a night's sweep into an interpreter run.
NO_GPU_CODES = (34, 100, 101)


def discover_devices(launcher: Launcher) -> list[str]:
    """A CUDA_VISIBLE_DEVICES token for each usable GPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return [str(index) for index in range(_probe(launcher, None))]
    # As in CUDA, the list ends at the first token that names no GPU.
    listed = (token.strip() for token in visible.split(","))
    tokens = list(dict.fromkeys(takewhile(lambda token: token and not token.startswith("-"), listed)))
    # One probe a token, because a process is shown only one MIG instance however many are listed.
    counts = map_in_parallel(partial(_probe, launcher), tokens)
    return tokens[: [*counts, 0].index(0)]


def count_devices() -> int:
    """Ask the driver. This runs in a child."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    code = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if code and code not in NO_GPU_CODES:
        raise RuntimeError(f"the CUDA driver failed with error {code}")
    return count.value


def _probe(launcher: Launcher, token: str | None) -> int:
    worker = Worker(launcher, {"CUDA_VISIBLE_DEVICES": token})
    outcome = worker.run(Task(f"{__name__}:count_devices", {}, PROBE_SECONDS))
    worker.stop()
    if outcome.status != "ok":
        raise WorkerStartError(
            f'cannot count the GPUs (set CUDA_VISIBLE_DEVICES="" to do without): {outcome.message}'
        )
    return int(outcome.value)
