"""Run functions in subprocesses that may hang, crash or poison a GPU, here or on a Ray cluster."""

from shmoo.pool.interface import Outcome, Pool, PoolClosed, Station, StationLost, Task, WorkerStartError
from shmoo.pool.launcher import Launcher
from shmoo.pool.local import open_local_pool
from shmoo.pool.ray_pool import open_ray_pool

__all__ = [
    "Launcher",
    "Outcome",
    "Pool",
    "PoolClosed",
    "Station",
    "StationLost",
    "Task",
    "WorkerStartError",
    "open_local_pool",
    "open_ray_pool",
]
