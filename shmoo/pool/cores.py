"""How many compile processes a host can afford."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Each one holds its own torch and Triton, so on a host with hundreds of cores memory runs out first.
MAX_COMPILE_PROCESSES = 32
RANKS_ON_HOST = (
    "LOCAL_WORLD_SIZE",  # torchrun
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",  # MPICH, Intel MPI
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",  # such as "8(x2),4"
    "SLURM_NTASKS_PER_NODE",
)


def compile_process_count(stations: int, cores: int) -> int:
    """The cores that the workers leave, shared with the other ranks on this host."""
    return max(1, min((cores - stations) // ranks_on_host(), MAX_COMPILE_PROCESSES))


def ranks_on_host() -> int:
    for name in RANKS_ON_HOST:
        if count := re.match(r"[1-9]\d*", os.environ.get(name, "")):
            return int(count[0])
    return 1


def usable_cores(root: Path = Path("/")) -> int:
    """A container sees all of the host's cores, though its quota may be a few."""
    return min([len(os.sched_getaffinity(0)), *_quotas(root)])


def _quotas(root: Path) -> Iterator[int]:
    """The CPU quota of this process's control group and of each above it, in version 1 or 2."""
    groups = {Path()}
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(path.lstrip("/"))
                groups |= {group, *group.parents}
    layouts = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
    for group in groups:
        for mount, names in layouts.items():
            with suppress(OSError, ValueError):  # no such file, or a quota of "max"
                folder = root / "sys/fs/cgroup" / mount / group
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield math.ceil(quota / period)
