"""A sweep from start to end. The calling thread only watches the clock and the signals."""

import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from heuristics import Device
from schedulers import Plan
from shmoo.pool import Launcher, Pool, PoolClosed, open_local_pool, open_ray_pool
from shmoo.pool.cores import ranks_on_host, usable_cores
from shmoo.results.comparison import comparisons
from shmoo.results.locating import remember_gpu_sweep
from shmoo.results.row import Environment
from shmoo.results.store import Store
from shmoo.settings import Settings
from shmoo.sizes.size import Size
from shmoo.tuning import measurer
from shmoo.tuning.backlog import MOST_OPEN_FINALS, MOST_OPEN_JOBS, Backlog
from shmoo.tuning.device_loop import POLL_SECONDS, DeviceLoop
from shmoo.tuning.dumps import check_dump_directory
from shmoo.tuning.job import Context, Entrants
from shmoo.tuning.outcome import SweepInterrupted, SweepResult
from shmoo.tuning.progress import Progress, describe
from shmoo.tuning.stopping import Stop
from shmoo.workload import Workload, workloads

MOST_INTERPRETERS = 4  # each holds its own torch
# Once the workers are dead, a thread has at most a row to store.
LAST_WRITE_SECONDS = 0.5


def open_pool(settings: Settings, launcher: Launcher, problems: int) -> Pool:
    handshake = f"{measurer.TASKS}:handshake"
    if settings.ray is not None:
        return open_ray_pool(settings.ray, handshake, launcher=launcher)
    interpreters = max(1, min(usable_cores() // ranks_on_host(), MOST_INTERPRETERS, problems))
    return open_local_pool(handshake, cpu_workers=interpreters, launcher=launcher)


class Session:
    def __init__(
        self,
        sizes: Sequence[Size | Plan | Workload],
        db: Path,
        settings: Settings,
        *,
        shown: bool,
        entrants: Entrants | None = None,
        budget_with_no_gpu: float | None = None,
        refusal_with_no_gpu: str | None = None,
    ) -> None:
        self.db, self.settings = db, settings
        self.sizes = [size for size in sizes if isinstance(size, Size)]
        self.workloads = workloads(sizes, settings.directions, settings.dtype)
        self.stop, self.progress = Stop(settings.budget), Progress(shown)
        self._entrants, self._budget_with_no_gpu = entrants, budget_with_no_gpu
        self._refusal_with_no_gpu = refusal_with_no_gpu
        self._devices: dict[Environment, Device] = {}
        self._launcher = Launcher()
        self._pool: Pool | None = None
        self._backlogs: dict[Environment, Backlog] = {}
        self._threads: list[threading.Thread] = []

    def run(self) -> SweepResult:
        """Raises SweepInterrupted after a SIGINT, and SystemExit(143) after a SIGTERM."""
        if self.settings.dump is not None:
            check_dump_directory(self.settings.dump)
        with closing(Store(self.db)) as store:
            store.add_sizes(self.sizes)
            context = Context(store, self.stop, self.progress, self._entrants)
            with self.stop.catching_signals(), self.progress:
                try:
                    self._spawn(lambda: self._start(context))
                    self._watch()
                finally:
                    self._shut_down()
        if signal.SIGTERM in self.stop.signals:
            raise SystemExit(128 + signal.SIGTERM)
        if self.stop.signals:
            self._say_best_so_far()
            raise SweepInterrupted(self._result())
        if self.stop.error:
            raise self.stop.error
        return self._result()

    def _spawn(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except PoolClosed:
                pass
            except BaseException as error:
                if not self.stop.forced:  # or it only follows from the shutting down
                    self.stop.error = error

        thread = threading.Thread(target=guarded, name="shmoo", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _start(self, context: Context) -> None:
        self._pool = open_pool(self.settings, self._launcher, len(self.workloads))
        # Times from different models never compare, so each model measures every problem.
        models = defaultdict(list)
        for station in self._pool.stations:
            device = measurer.Measurer(station, self.settings)
            models[device.environment].append(device)
            self._devices[device.environment] = device.device
        if any(devices[0].timed for devices in models.values()):
            remember_gpu_sweep(self.db)
        elif self._refusal_with_no_gpu:
            raise ValueError(self._refusal_with_no_gpu)
        elif self._budget_with_no_gpu and self.settings.budget is None:
            self.stop.deadline = self.stop.started + self._budget_with_no_gpu
        most = MOST_OPEN_FINALS if self._entrants else MOST_OPEN_JOBS
        self._backlogs = {model: Backlog(self.workloads, len(each), most) for model, each in models.items()}
        self.progress.expect(len(self.workloads) * len(models))
        for model, devices in models.items():
            self.progress.say(f"{len(self.workloads)} problems on {len(devices)} x {model}")
            for device in devices:
                self._spawn(DeviceLoop(context, device, self._backlogs[model]).run)

    def _watch(self) -> None:
        told = False
        while not self.stop.forced and (alive := [thread for thread in self._threads if thread.is_alive()]):
            if self.stop.requested and self._pool is None:
                return  # nothing is in flight yet
            if self.stop.signals and not told:
                self.progress.say("Finishing the measurements in flight. Interrupt again to stop at once.")
                told = True
            alive[0].join(POLL_SECONDS)

    def _shut_down(self) -> None:
        self.stop.deadline = float("-inf")
        self._launcher.close()
        deadline = time.monotonic() + LAST_WRITE_SECONDS
        for thread in self._threads:
            if self._pool is not None:
                self._pool.close()
            thread.join(max(0, deadline - time.monotonic()))

    def _say_best_so_far(self) -> None:
        for backlog in self._backlogs.values():
            for workload, (_, rows) in list(backlog.starts.items()):
                if rows and workload in backlog.unfinished:
                    self.progress.say(f"Best so far for {workload}: {describe(rows)}")

    def _result(self) -> SweepResult:
        backlogs = self._backlogs.values()
        rows = [row for backlog in backlogs for start in list(backlog.starts.values()) for row in start.rows]
        left = {w for backlog in backlogs for w in backlog.unfinished.copy()}
        return SweepResult(
            db=self.db,
            devices=self._devices,
            comparisons=comparisons(rows, self.sizes),
            new_rows=self.progress.new_rows,
            skipped={str(w): reason for backlog in backlogs for w, reason in backlog.skipped.items()},
            unfinished=[str(w) for w in self.workloads if w in left or not backlogs],
            seconds=time.monotonic() - self.stop.started,
            failed=not any(row.params and row.status == "ok" for row in rows)
            and (bool(rows) or (bool(backlogs) and not left)),
        )
