"""One device's loop: keep several jobs open, and work on the oldest whose kernels are ready."""

import time
from concurrent.futures import FIRST_COMPLETED, wait

from shmoo.pool import StationLost, WorkerStartError
from shmoo.terminal import log
from shmoo.tuning.backlog import Backlog
from shmoo.tuning.job import Context, Job, Skipped
from shmoo.tuning.measurer import Measurer
from shmoo.tuning.resuming import resume
from shmoo.workload import Workload

POLL_SECONDS = 0.05


class DeviceLoop:
    def __init__(self, context: Context, measurer: Measurer, backlog: Backlog) -> None:
        self.context, self.measurer, self.backlog = context, measurer, backlog
        self.jobs: dict[Workload, Job | None] = {}

    def run(self) -> None:
        """Stays until every problem is finished, since another device may be lost with some."""
        try:
            while self.backlog.unfinished and not self.context.stop.requested:
                self._step()
        except StationLost as loss:
            if not self.backlog.lose_device(list(self.jobs)):
                raise WorkerStartError(
                    f"every {self.measurer.environment.card} device is lost: {loss}"
                ) from None
            log.warning(
                "Device %s is lost, and its work is queued again: %s", self.measurer.station.name, loss
            )

    def _step(self) -> None:
        # A new job comes first, so that its kernels compile while the others are measured.
        if taken := self.backlog.take(len(self.jobs)):
            self.jobs[taken] = None
            self._advance(taken)
            return
        pending = []
        for workload, job in self.jobs.items():
            waiting = [future for future in job.waiting_for if not future.done()] if job else []
            if not waiting:
                self._advance(workload)
                return
            pending += waiting
        if pending:
            wait(pending, POLL_SECONDS, FIRST_COMPLETED)
        else:
            time.sleep(POLL_SECONDS)

    def _advance(self, workload: Workload) -> None:
        context, backlog, cut_short = self.context, self.backlog, False
        try:
            job = self.jobs[workload] = self.jobs[workload] or self._open(workload)
            job.advance(hurried=backlog.is_behind(context.stop.deadline))
            if not job.done:
                return
            cut_short = job.cut_short
            context.progress.finished(workload, job.rows, cut_short)
        except Skipped as reason:
            backlog.skipped[workload] = str(reason)
            context.progress.skipped(workload, str(reason))
        del self.jobs[workload]
        backlog.finish(workload, cut_short)

    def _open(self, workload: Workload) -> Job:
        starts = self.backlog.starts
        if workload not in starts:  # or a lost device began it
            starts[workload] = resume(self.context.store, self.measurer, workload)
        return Job(self.context, self.measurer, workload, starts[workload])
