"""The timers that a sweep may choose, and the state of the L2 from which they start."""

from collections.abc import Callable, Sequence
from functools import cache

import torch

from schedulers.measuring.timers import Call, GraphTimer, Timer, between_events, repeat, spacer_on
from shmoo.measure.case import Case
from shmoo.measure.footprint import L2_MULTIPLE

# Inputs up to this share of the L2 stay in it, beside their outputs.
RESIDENT_SHARE = 0.5


class EventTimer(Timer):
    """CUDA events around eager calls. Where the host is the slower, this is the host's launch time."""

    def rounds(self, count: int) -> list[float]:
        if not self.before:
            return [total / len(self.calls) for total in between_events([self._round] * count)]
        return between_events([step for _ in range(count) for step in (self.before, self.calls[0])])[1::2]


class ProfilerTimer(Timer):
    """The time inside kernels, which leaves out launches and the gaps between them."""

    def __init__(self, calls: Sequence[Call], before: Call | None) -> None:
        super().__init__(calls, before)
        self._skipped = len(self._durations(before)) if before else 0

    @staticmethod
    def _durations(body: Call) -> list[float]:
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            body()
            torch.cuda.synchronize()
        kernels = [event for event in profile.events() if event.device_type.name == "CUDA"]
        return [event.time_range.elapsed_us() for event in sorted(kernels, key=lambda e: e.time_range.start)]

    def rounds(self, count: int) -> list[float]:
        durations = self._durations(lambda: repeat(self._round, count))
        each, uneven = divmod(len(durations), count)
        if uneven or each <= self._skipped:
            raise RuntimeError(
                f"the profiler saw {len(durations)} kernels in {count} rounds: try another timer"
            )
        starts = range(0, len(durations), each)
        return [sum(durations[start + self._skipped : start + each]) / len(self.calls) for start in starts]


def _l2_bytes() -> int:
    return int(torch.cuda.get_device_properties().L2_cache_size)


@cache
def _flush() -> Call:
    """Reads, since a write would leave dirty lines for the timed kernel to write back."""
    return torch.zeros(L2_MULTIPLE * _l2_bytes() // 4, device="cuda").amax


def _spacer() -> Call:
    return spacer_on(torch.cuda.current_device())


def settle(case: Case, l2: str) -> None:
    """Leaves the L2 the same whatever ran before. A short kernel's time depends on it, by up to a tenth."""
    if l2 == "rotate":
        _flush()()
    inputs = len(case.sets) * case.workload.problem().input_bytes
    if l2 == "warm" or (l2 == "rotate" and inputs <= RESIDENT_SHARE * _l2_bytes()):
        case.rewrite_inputs()


def timer_factory(kind: str, l2: str) -> Callable[[Sequence[Call]], Timer]:
    """Graphs from one factory share their memory, so they must all live until the last is captured."""
    flush = _flush() if l2 == "cold" else None
    if kind in ("spaced", "graph"):
        before = flush or (_spacer() if kind == "spaced" else None)  # a flush is a foreign kernel already
        pool = torch.cuda.graph_pool_handle()
        return lambda calls: GraphTimer(calls, before, pool)
    return lambda calls: (EventTimer if kind == "events" else ProfilerTimer)(calls, flush)
