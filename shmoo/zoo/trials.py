"""The steps that one slice goes through, as the parent sees them. Each is a task in the slice's worker."""

import time
from dataclasses import asdict, dataclass
from typing import Any

from heuristics import Device
from shmoo.contest.crew import NOT_THE_TASKS_FAULT, Crew, Failed
from shmoo.contest.runner import Crowded
from shmoo.contest.sides import FUSED, STOCK
from shmoo.pool.worker import Worker
from shmoo.zoo import results
from shmoo.zoo.accuracy import MOST_ERROR_RATIO
from shmoo.zoo.drawing import Draw
from shmoo.zoo.results import Fitted, SliceResult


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
        try:
            return self._crew.call(self._worker, what, f"shmoo.zoo.{task}", **arguments)
        except Failed as failure:
            if failure.status in NOT_THE_TASKS_FAULT:
                raise
            if failure.status == "out_of_memory" and not self._alone:
                raise Crowded from failure
            self._failure = str(failure)
            return None

    def _plan(self, card: Device) -> None:
        result = self._result
        result.card = card.name
        how = {"draw": self._draw, "card": card.to_dict(), "force": self._method.force}
        if (decisions := self._call("tracing", "planning:trace", side=FUSED, **how)) is None:
            result.failure = self._failure
            if self._call("tracing", "planning:trace", side=STOCK, **how) is None:
                result.stock_failure = self._failure
            return
        result.decisions = decisions
        if (plans := self._call("compiling kernels", "planning:compile_plans")) is None:
            result.failure = self._failure
        else:
            result.plans = [Fitted(**plan) for plan in plans]

    def _compare(self) -> None:
        raise NotImplementedError


def _status(result: SliceResult) -> str:
    if result.failure:
        return results.BOTH_FAIL if result.stock_failure else results.FAILED
    if result.stock_failure:
        return results.STOCK_FAILS
    return results.INACCURATE if (result.error_ratio or 0) > MOST_ERROR_RATIO else results.OK
