"""The environments of the two kinds of worker."""

from collections.abc import Sequence

from shmoo.pool.launcher import Launcher
from shmoo.pool.worker import Worker

# A measuring worker wins a contested core three to one, yet compiles still progress on a busy host.
COMPILE_NICENESS = 5
# There is already a process for each core.
_ONE_CORE = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


def station_worker(launcher: Launcher, handshake: str, device: str | None) -> Worker:
    """A worker that sees one GPU or, with no device, uses Triton's interpreter."""
    variables = {
        "CUDA_VISIBLE_DEVICES": device or "",
        "TRITON_INTERPRET": None if device else "1",
        **_ONE_CORE,
    }
    return Worker(launcher, variables, handshake)


def compile_worker(launcher: Launcher, devices: Sequence[str]) -> Worker:
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(devices), "TRITON_INTERPRET": None, **_ONE_CORE}
    return Worker(launcher, variables, niceness=COMPILE_NICENESS)
