"""Times calls on the GPU. A round is one call on each input set; times are µs per call."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from heuristics.arithmetic import clamp
from schedulers.measuring.garbage import collector_paused

Call = Callable[[], object]

WARM_UP_SHARE = 0.2
FEWEST_ROUNDS = 3  # for a median
MOST_ROUNDS = 2000
MOST_TRIES = 20  # at getting rounds that no other process has spoiled
# Launching a graph leaves a gap of a few µs, so a graph must run much longer than that.
SHORTEST_GRAPH_US = 100
MOST_CALLS_A_GRAPH = 48  # enough of the shortest kernels to take that long


class Disturbed(RuntimeError):
    """Another process has spoiled every timing."""


class Timing(NamedTuple):
    time_us: float
    spread_us: float
    """The interquartile range."""


def summarize(samples: Sequence[float]) -> Timing:
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return Timing(median, high - low)


class Timer:
    def __init__(self, calls: Sequence[Call], before: Call | None) -> None:
        """`before` runs ahead of each call, and its time does not count."""
        self.calls, self.before = calls, before

    def rounds(self, count: int) -> list[float]:
        raise NotImplementedError

    def round_seconds(self) -> float:
        """What one round adds to the wait."""
        start = time.perf_counter()
        self._round()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def _round(self) -> list[object]:
        """Outputs stay alive, so that each input set has outputs of its own."""
        outputs = []
        for call in self.calls:
            if self.before:
                self.before()
            outputs.append(call())
        return outputs

    def sample(self, budget_ms: float, hopeless_us: float | None = None) -> list[float]:
        """Warm up and repeat within the budget. Stops after a warm-up that is slower than `hopeless_us`."""
        affordable = budget_ms / 1e3 / self.round_seconds()
        warm_up = self.rounds(clamp(int(affordable * WARM_UP_SHARE), 2, MOST_ROUNDS))
        if hopeless_us is not None and min(warm_up) > hopeless_us:
            return warm_up
        return self.rounds(clamp(int(affordable * (1 - WARM_UP_SHARE)), FEWEST_ROUNDS, MOST_ROUNDS))


def repeat(step: Call, count: int) -> None:
    """Drops each result at once. A peer's next round then gets the same buffers back, as ours does."""
    for _ in range(count):
        step()


def between_events(steps: Sequence[Call]) -> list[float]:
    events: list[Any] = [torch.cuda.Event(enable_timing=True) for _ in range(len(steps) + 1)]
    events[0].record()
    for step, event in zip(steps, events[1:], strict=True):
        step()
        event.record()
    events[-1].synchronize()
    return [1e3 * start.elapsed_time(end) for start, end in pairwise(events)]


@cache
def _capture_stream(device: int) -> Any:
    return torch.cuda.Stream(device)


def _capture(body: Call, pool: Any) -> torch.cuda.CUDAGraph:
    # torch.cuda.graph would empty the allocator's cache, which costs more than timing.
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with collector_paused(), torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
        graph.capture_begin(pool, capture_error_mode="thread_local")  # a data loader may be at work
        try:
            body()
        finally:
            graph.capture_end()
    graph.replay()  # the first replay uploads it
    return graph


class GraphTimer(Timer):
    """Replays of a CUDA graph, with no host in between. A second graph times what runs `before` each call."""

    def __init__(self, calls: Sequence[Call], before: Call | None, pool: Any = None) -> None:
        super().__init__(calls, before)
        self._graphs = [_capture(self._round, pool)]
        pool, repeats = self._graphs[0].pool(), 1
        if (once_us := self._replay_us()) < SHORTEST_GRAPH_US:
            repeats = clamp(MOST_CALLS_A_GRAPH // len(calls), 1, int(SHORTEST_GRAPH_US / once_us) + 1)
        if repeats > 1:
            self._graphs = [_capture(lambda: repeat(self._round, repeats), pool)]
        self._calls_a_graph = repeats * len(calls)
        if before:
            self._graphs.append(_capture(lambda: repeat(before, self._calls_a_graph), pool))
        self._round_us = self._replay_us()

    def _replay_us(self) -> float:
        return sum(self._replays(1))

    def _replays(self, count: int) -> list[float]:
        # The first replay finds the GPU idle, so its time includes the host's launch.
        return between_events([graph.replay for graph in (self._graphs[0], *self._graphs * count)])[1:]

    def round_seconds(self) -> float:
        return self._round_us / 1e6

    def rounds(self, count: int) -> list[float]:
        found: list[float] = []
        for _ in range(MOST_TRIES):
            times = self._replays(count)
            if self.before:
                times = [both - before for both, before in zip(times[::2], times[1::2], strict=True)]
            # If another process interrupts the second graph, the difference is negative, and would win.
            found += [total / self._calls_a_graph for total in times if total > 0]
            if len(found) >= min(count, FEWEST_ROUNDS):
                return found
        raise Disturbed("another process keeps interrupting the timer: use a GPU that is otherwise idle")


@cache
def spacer_on(device: int) -> Call:
    """A kernel of torch's on one element, which stands for a model's previous layer.

    One of our kernels can start while another of ours ends. In a model that is rare, so it must not count.
    """
    spacer = torch.zeros(1, dtype=torch.int32, device=device).bitwise_not_
    spacer()  # its code is loaded now, and not in a capture
    return spacer


def in_turns(
    make: Callable[[], Sequence[Timer]], turns: int, budget_ms: float, settle: Call = lambda: None
) -> list[Timing]:
    """Contenders take turns, so that a drift of the clocks or the heat is the same for all.

    Their timers are made anew for each turn: where the workspace and flags fall moves a short kernel's time
    by a few percent. `settle` runs before each sample.
    """
    samples: dict[int, list[float]] = {}
    for turn in range(turns):
        timers = make()
        for position in range(len(timers)):
            index = (position + turn) % len(timers)
            settle()
            samples.setdefault(index, []).extend(timers[index].sample(budget_ms))
        del timers
    return list(map(summarize, samples.values()))
