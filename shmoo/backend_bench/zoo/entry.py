"""The steps that one slice goes through, as the parent sees them. Each is a task in the slice's worker."""

import time
from dataclasses import asdict, dataclass
from typing import Any

from heuristics import Device
from shmoo.backend_bench.crew import NOT_THE_TASKS_FAULT, Crew, Failed
from shmoo.backend_bench.runner import Crowded
from shmoo.backend_bench.sides import FUSED, SIDES, STOCK
from shmoo.backend_bench.zoo import results
from shmoo.backend_bench.zoo.accuracy import MOST_ERROR_RATIO
from shmoo.backend_bench.zoo.drawing import Draw
from shmoo.backend_bench.zoo.results import Fitted, Side, SliceResult
from shmoo.pool.worker import Worker


@dataclass(frozen=True)
class Method:
    """How every slice of a run is tried."""

    card: Device | None = None
    """The card to compile for. With none, slices run on `device`."""
    device: str = "cuda"
    force: bool = False
    only_cut: bool = False
    """Whether to stop once the slice is known."""


class Trial:
    def __init__(self, method: Method, crew: Crew, draw: Draw, worker: Worker, alone: bool) -> None:
        self._method, self._crew, self._worker, self._alone = method, crew, worker, alone
        self._result, self._draw = SliceResult(draw), asdict(draw)
        self._failure = ""
        self._sides: dict[str, Side] = {STOCK: self._result.stock, FUSED: self._result.fused}

    def run(self) -> SliceResult:
        start, result = time.monotonic(), self._result
        if (found := self._call("slicing", "tasks:describe", draw=self._draw)) is None:
            result.status, result.failure = results.NOT_SLICED, self._failure
        else:
            vars(result).update(found)
            if not self._method.only_cut:
                self._plan(self._method.card) if self._method.card else self._compare()
                result.status = _status(result)
        result.seconds = time.monotonic() - start
        return result

    def _call(self, what: str, task: str, **arguments: Any) -> Any:
        """None if it fails, and then `_failure` says why."""
        self._failure = ""
        try:
            return self._crew.call(self._worker, what, f"shmoo.backend_bench.zoo.{task}", **arguments)
        except Failed as failure:
            if failure.status in NOT_THE_TASKS_FAULT:
                self._worker.stop()  # it may hold a slice on the GPU
                raise
            if failure.status == "out_of_memory" and not self._alone:
                raise Crowded from failure
            self._failure = str(failure)
            return None

    def _plan(self, card: Device) -> None:
        result = self._result
        result.card = card.name
        how = {"draw": self._draw, "card": card.to_dict(), "force": self._method.force}
        if (decisions := self._call("tracing", "tracing_tasks:trace", side=FUSED, **how)) is None:
            result.failure = self._failure
            if self._call("tracing", "tracing_tasks:trace", side=STOCK, **how) is None:
                result.stock_failure = self._failure
            return
        result.decisions = decisions
        if (plans := self._call("compiling kernels", "tracing_tasks:compile_plans")) is None:
            result.failure = self._failure
        else:
            result.plans = [Fitted(**plan) for plan in plans]

    def _compare(self) -> None:
        if self._build_both():
            with self._crew.turn:
                is_timed = self._check() and self._method.device == "cuda" and self._time()
            if is_timed:
                self._profile()
        if self._failure:  # it may have left a capture open, or memory in use
            self._worker.stop()
        else:
            self._call("ending", "gpu_tasks:end")

    def _begin(self) -> bool:
        how = {"device": self._method.device, "force": self._method.force, "gpu_lock": self._crew.gpu_lock}
        card = self._call("making the weights", "gpu_tasks:begin", draw=self._draw, **how)
        self._result.card = card or self._result.card
        return card is not None

    def _build(self, side: str) -> bool:
        if found := self._call("compiling and running", "gpu_tasks:build", side=side):
            self._sides[side].compile_seconds = found["compile_seconds"]
            self._result.decisions += found["decisions"]
        return found is not None

    def _build_both(self) -> bool:
        """Ours goes first, so that whatever a process keeps from one compile to the next helps stock."""
        result = self._result
        is_built = self._begin() and self._build(FUSED)
        if not is_built:
            result.failure = self._failure
        if not ((is_built or self._begin()) and self._build(STOCK)):
            result.stock_failure = self._failure
        return not (result.failure or result.stock_failure)

    def _measured(self, what: str, task: str, **arguments: Any) -> Any:
        """Both sides have run by now. A failure counts as ours, and keeps the figures that came before it."""
        found = self._call(what, f"gpu_tasks:{task}", **arguments)
        self._result.failure = self._failure or None
        return found

    def _check(self) -> bool:
        if (found := self._measured("checking", "check")) is None:
            return False
        for side in SIDES:
            self._sides[side].errors = found["errors"][side]
        if self._result.worst is None:
            self._result.notes.append(f"not checked, since {found['note'] or 'no result is finite in stock'}")
        return True

    def _time(self) -> bool:
        if (found := self._measured("measuring memory", "survey")) is None:
            return False
        for side in SIDES:
            self._sides[side].peak_bytes = found["peak_bytes"][side]
        if found["can_capture"]:
            self._call("capturing stock's CUDA graph", "gpu_tasks:capture", side=STOCK)
            if self._failure:
                self._note_failure("not timed")
                return False
            self._measured("capturing our CUDA graph", "capture", side=FUSED)
        else:
            self._result.notes.append("timed without CUDA graphs, since it waits for the GPU")
        if self._failure or (rounds := self._measured("timing", "rounds_us")) is None:
            return False
        for side in SIDES:
            self._sides[side].rounds_us = rounds[side]
        return True

    def _profile(self) -> None:
        if (kernels := self._call("profiling", "gpu_tasks:kernels_us")) is None:
            self._note_failure("no profile")  # some hosts allow no profiler
            return
        for side in SIDES:
            self._sides[side].kernels_us = kernels[side]

    def _note_failure(self, consequence: str) -> None:
        self._result.notes.append(f"{consequence}, after a failure in {self._failure.splitlines()[0]}")


def _status(result: SliceResult) -> str:
    if result.failure:
        return results.BOTH_FAIL if result.stock_failure else results.FAILED
    if result.stock_failure:
        return results.STOCK_FAILS
    return results.INACCURATE if (result.error_ratio or 0) > MOST_ERROR_RATIO else results.OK
