"""The pool on this machine."""

from collections.abc import Sequence
from concurrent.futures import Future

from shmoo.pool.compile_queue import CompileQueue
from shmoo.pool.cores import compile_process_count, usable_cores
from shmoo.pool.devices import discover_devices
from shmoo.pool.interface import Outcome, Pool, PoolClosed, Task
from shmoo.pool.launcher import Launcher
from shmoo.pool.parallel import map_in_parallel
from shmoo.pool.roles import compile_worker, station_worker
from shmoo.pool.worker import Worker


class LocalStation:
    def __init__(self, name: str, worker: Worker, queue: CompileQueue, compile_processes: int) -> None:
        self.name = name
        self.info = worker.info
        self.compile_processes = compile_processes
        self._worker = worker
        self._queue = queue

    def run(self, task: Task) -> Outcome:
        outcome = self._worker.run(task)
        self.info = self._worker.info
        return outcome

    def compile(self, task: Task, urgent: bool = False) -> Future[Outcome]:
        return self._queue.submit(task, urgent)


def open_local_pool(
    handshake: str,
    *,
    devices: Sequence[str] | None = None,
    cpu_workers: int = 1,
    compile_processes: int | None = None,
    launcher: Launcher | None = None,
) -> Pool:
    """Start a station for each GPU or, if there is none, `cpu_workers` interpreter stations.

    Each new worker calls `handshake` ("module:name"), whose result is its station's `info`.
    `devices` are CUDA_VISIBLE_DEVICES tokens; by default, those of every visible GPU.
    Closing `launcher`, from any thread, ends the pool even while it is opening.
    """
    if cpu_workers < 1 or (compile_processes is not None and compile_processes < 1):
        raise ValueError("cpu_workers and compile_processes must be at least 1")
    if isinstance(devices, str) or not all(devices or ()):
        raise ValueError(f"devices must be a list of non-empty tokens, not {devices!r}")
    launcher = launcher or Launcher()
    try:
        tokens = discover_devices(launcher) if devices is None else list(devices)
        seats: Sequence[str | None] = tokens or [None] * cpu_workers
        workers = [station_worker(launcher, handshake, device) for device in seats]
        map_in_parallel(Worker.start, workers)
        count = compile_processes or compile_process_count(len(workers), usable_cores())
        queue = CompileQueue([compile_worker(launcher, tokens).run for _ in range(count)])

        def close() -> None:
            launcher.close()
            queue.close(PoolClosed("the pool is closed"))

        return Pool([LocalStation(str(i), worker, queue, count) for i, worker in enumerate(workers)], close)
    except BaseException:
        launcher.close()
        raise
