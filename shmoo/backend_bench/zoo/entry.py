"""The steps that one slice goes through, as the parent sees them. Each is a task in the slice's worker."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from heuristics import Device
from shmoo.backend_bench.runner import Entry, Failed, Runner
from shmoo.backend_bench.sides import FUSED, STOCK
from shmoo.backend_bench.zoo import results
from shmoo.backend_bench.zoo.accuracy import MOST_ERROR_RATIO
from shmoo.backend_bench.zoo.drawing import Draw
from shmoo.backend_bench.zoo.results import Fitted, SliceResult, Timed

TASKS = "shmoo.backend_bench.zoo"


@dataclass(frozen=True)
class Method:
    """How every slice of a run is tried."""

    card: Device | None = None
    """The card to compile for. With none, slices run on `device`."""
    device: str = "cuda"
    force: bool = False
    only_cut: bool = False
    """Whether to stop once the slice is known."""


class SliceEntry(Entry[SliceResult]):
    def __init__(self, runner: Runner, method: Method, draw: Draw) -> None:
        super().__init__(runner, draw.name, SliceResult(draw))
        self._method, self._draw = method, asdict(draw)
        self._has_begun = self._last_task_failed = False

    def _task(self, what: str, task: str, **arguments: Any) -> Any:
        self._last_task_failed = True
        found = self.call(what, f"{TASKS}.{task}", **arguments)
        self._last_task_failed = False
        return found

    def compile(self) -> bool:
        self._start = time.monotonic()
        result = self.result = SliceResult(self.result.draw)  # a crowded slice starts anew
        try:
            vars(result).update(self._task("slicing", "tasks:describe", draw=self._draw))
        except Failed:
            result.status = results.NOT_SLICED
            raise
        if self._method.only_cut:
            return False
        if self._method.card:
            self._plan(self._method.card)
            return False
        # Ours goes first, so that whatever a process keeps from one compile to the next helps stock.
        result.failure = _failure_of(self._build, FUSED)
        result.stock_failure = _failure_of(self._build, STOCK)
        return not (result.failure or result.stock_failure)

    def _plan(self, card: Device) -> None:
        def trace(side: str) -> None:
            how = {"draw": self._draw, "card": card.to_dict(), "force": self._method.force}
            result.decisions += self._task("tracing", "tracing_tasks:trace", side=side, **how)

        result = self.result
        result.card = card.name
        if failure := _failure_of(trace, FUSED):
            result.failure, result.stock_failure = failure, _failure_of(trace, STOCK)
        else:
            plans = self._task("compiling kernels", "tracing_tasks:compile_plans")
            result.plans = [Fitted(**plan) for plan in plans]

    def _build(self, side: str) -> None:
        result, self._has_begun = self.result, True
        if side == FUSED or result.failure:
            how = {
                "device": self._method.device,
                "force": self._method.force,
                "gpu_lock": self.runner.gpu_lock,
            }
            result.card = self._task("making the weights", "gpu_tasks:begin", draw=self._draw, **how)
        found = self._task("compiling and running", "gpu_tasks:build", side=side)
        getattr(result, side).compile_seconds = found["compile_seconds"]
        result.decisions += found["decisions"]

    def measure(self) -> bool:
        """Both sides have run by now, so a failure counts as ours."""
        result, checked = self.result, self._task("checking", "gpu_tasks:check")
        result.store("errors", checked["errors"])
        if result.worst is None:
            self.note(f"not checked, since {checked['note'] or 'no result is finite in stock'}")
        if self._method.device != "cuda":
            return False
        survey = self._task("measuring memory", "gpu_tasks:survey")
        result.store("peak_bytes", survey["peak_bytes"])
        if survey["can_capture"]:
            try:
                self._task("capturing stock's CUDA graph", "gpu_tasks:capture", side=STOCK)
            except Failed as failure:
                self.note(f"not timed, after a failure in {failure}")
                return False
            self._task("capturing our CUDA graph", "gpu_tasks:capture", side=FUSED)
        else:
            self.note("timed without CUDA graphs, since it waits for the GPU")
        result.store("rounds_us", self._task("timing", "gpu_tasks:rounds_us"))
        return True

    def profile(self) -> None:
        self.result.store("kernels_us", self._task("profiling", "gpu_tasks:kernels_us"))
        self.result.timed = [Timed(**each) for each in self._task("timing each plan", "gpu_tasks:plans_us")]

    def close(self) -> None:
        if self._has_begun and self._last_task_failed:  # it may have left a capture open, or memory in use
            self.worker.stop()
        elif self._has_begun:
            with suppress(Failed):
                self._task("ending", "gpu_tasks:end")
        if self.result.status != results.NOT_SLICED:
            self.result.status = _status(self.result)
        self.result.seconds = time.monotonic() - self._start

    # A slice's own line tells of both, a moment later.
    def fail(self, failure: Failed) -> None:
        self.result.failure = str(failure)

    def note(self, text: str) -> None:
        self.result.notes.append(text.splitlines()[0])


def _failure_of(step: Callable[[str], None], side: str) -> str | None:
    try:
        step(side)
    except Failed as failure:
        return str(failure)
    return None


def _status(result: SliceResult) -> str:
    if result.failure:
        return results.BOTH_FAIL if result.stock_failure else results.FAILED
    if result.stock_failure:
        return results.STOCK_FAILS
    return results.INACCURATE if (result.error_ratio or 0) > MOST_ERROR_RATIO else results.OK
