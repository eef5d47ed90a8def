import gc
import weakref
from itertools import cycle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from heuristics import schedule
from schedulers.measuring import timers
from shmoo.measure import timing
from shmoo.pool import Launcher, Task
from shmoo.results.row import LIMIT, peers_of
from shmoo.settings import CHOICES, Settings
from shmoo.tuning.measurer import Measurer
from shmoo.tuning.session import open_pool
from shmoo.workload import DIRECTIONS, Workload, workloads
from tests.schedulers.support import CARD
from tests.shmoo.measure.test_case import ONE_OF_EACH, case_of


class Scripted(timers.Timer):
    def __init__(self, round_us):
        self.round_us, self.counts = round_us, []

    def round_seconds(self):
        return self.round_us / 1e6

    def rounds(self, count):
        self.counts.append(count)
        return [self.round_us] * count


@pytest.mark.parametrize(
    ("round_us", "hopeless_us", "counts"),
    [(99, None, [20, 80]), (990, None, [2, 8]), (50_000, None, [2, 3]), (99, 98, [20]), (99, 100, [20, 80])],
)
def test_a_time_budget_sets_the_warm_up_and_the_repeats(round_us, hopeless_us, counts):
    timer = Scripted(round_us)
    timer.sample(10, hopeless_us)
    assert timer.counts == counts


def test_an_outlier_moves_neither_the_time_nor_the_spread():
    assert timers.summarize([1, 2, 3, 4, 500]) == (3, 2)


@pytest.mark.parametrize(
    ("l2", "l2_bytes", "steps"),
    [
        ("rotate", 2**20, ["flush", "rewrite"]),
        ("rotate", 2**10, ["flush"]),
        ("warm", 2**10, ["rewrite"]),
        ("cold", 2**20, []),
    ],
)
def test_a_measurement_starts_from_a_known_l2(monkeypatch, l2, l2_bytes, steps):
    case, taken = case_of(Workload("batch_norm", "float16", 2, 8, 5, 5)), []
    monkeypatch.setattr(timing, "_l2_bytes", lambda: l2_bytes)
    monkeypatch.setattr(timing, "_flush", lambda: lambda: taken.append("flush"))
    monkeypatch.setattr(case, "rewrite_inputs", lambda: taken.append("rewrite"))
    timing.settle(case, l2)
    assert taken == steps


class PaperCard:
    """CUDA graphs on paper. A kernel of ours saves OVERLAP_US when it follows another of ours."""

    COSTS_US = (("ours", 2.0), ("peer", 2.0), ("long", 500.0), ("spacer", 1.1), ("flush", 70.0))
    OVERLAP_US = 0.4

    def __init__(self, monkeypatch):
        self.now, self.captured, self.graphs = 0.0, [], []
        self.interruptions_us = iter(())  # of each replay that has only spacers
        monkeypatch.setattr(timers, "_capture", self.capture)
        monkeypatch.setattr(timing, "_spacer", lambda: self.kernel("spacer"))
        monkeypatch.setattr(timing, "_flush", lambda: self.kernel("flush"))
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
        monkeypatch.setattr(torch.cuda, "Event", self.event)

    def kernel(self, name):
        return lambda: self.captured.append(name)

    def capture(self, body, pool):
        kernels = self.captured = []
        body()
        self.graphs.append(kernels)

        def replay():
            self.now += next(self.interruptions_us, 0) if set(kernels) == {"spacer"} else 0
            for last, name in zip([kernels[-1], *kernels], kernels, strict=False):
                self.now += dict(self.COSTS_US)[name] - self.OVERLAP_US * (last == name == "ours")

        return SimpleNamespace(replay=replay, pool=lambda: pool)

    def event(self, enable_timing):
        event = SimpleNamespace(synchronize=lambda: None, elapsed_time=lambda end: (end.at - event.at) / 1e3)
        event.record = lambda: setattr(event, "at", self.now)
        return event


@pytest.mark.parametrize("sets", [1, 5, 48])
@pytest.mark.parametrize(
    ("kind", "l2", "expected"),
    [
        (Settings.timer, "rotate", {"ours": 2, "peer": 2, "long": 500}),
        (Settings.timer, "warm", {"ours": 2, "peer": 2}),
        (Settings.timer, "cold", {"ours": 2, "peer": 2}),
        ("graph", "rotate", {"ours": 1.6, "peer": 2, "long": 500}),
    ],
)
def test_the_default_timer_counts_neither_an_overlap_nor_its_own_kernel(
    monkeypatch, kind, l2, sets, expected
):
    card = PaperCard(monkeypatch)
    for name, time_us in expected.items():
        samples = timing.timer_factory(kind, l2)([card.kernel(name)] * sets).sample(1)
        assert timers.summarize(samples) == pytest.approx((time_us, 0), abs=1e-6)


def test_an_interruption_by_another_process_never_gives_a_negative_time(monkeypatch):
    card = PaperCard(monkeypatch)
    timer = timing.timer_factory(Settings.timer, "warm")([card.kernel("ours")])
    card.interruptions_us = cycle([2000, 2000, 0])
    samples = timer.sample(1, hopeless_us=1)
    assert samples == pytest.approx([2] * len(samples))
    assert timers.summarize(timer.sample(1)) == pytest.approx((2, 0), abs=1e-6)

    card.interruptions_us = cycle([2000])
    with pytest.raises(RuntimeError, match="another process"):
        timer.sample(1)


@pytest.mark.parametrize("kind", [Settings.timer, "graph"])
@pytest.mark.parametrize("sets", [1, 3])
def test_a_peer_has_one_output_for_each_input_set_as_we_do(monkeypatch, kind, sets):
    card, outputs, alive = PaperCard(monkeypatch), [], []

    def peer():
        card.kernel("peer")()
        outputs.append(weakref.ref(output := torch.empty(1)))
        alive.append(sum(made() is not None for made in outputs))
        return output

    timing.timer_factory(kind, "warm")([peer] * sets)
    assert max(graph.count("peer") for graph in card.graphs) > 8 * sets
    assert max(alive) == sets


@pytest.fixture(scope="module")
def station():
    """The timers run in a worker, as they do in a sweep: after graphs, the profiler can abort at exit."""
    with open_pool(Settings(), Launcher(), problems=1) as pool:
        yield pool.stations[0]


@pytest.mark.gpu
@pytest.mark.parametrize("timer", CHOICES["timer"])
@pytest.mark.parametrize("l2", CHOICES["l2"])
def test_every_timer_gives_a_time_and_a_spread(station, timer, l2):
    measurer = Measurer(station, Settings(timer=timer, l2=l2, timing_ms=1))
    workload = Workload("batch_norm", "float16", 64, 72, 14, 14)
    pick = schedule(workload.problem(), CARD)
    rows = [measurer.measure(workload, pick, None), *measurer.final(workload, [pick, LIMIT])]
    assert all(row.status == "ok" and row.time_us > 0 and row.spread_us >= 0 for row in rows), rows


@pytest.mark.gpu
def test_a_peer_gets_the_same_buffer_on_each_repeat_of_a_graph(station):
    outcome = station.run(Task(f"{__name__}:captured_addresses", {}, 60))
    assert outcome.status == "ok", outcome.message
    assert len(outcome.value) > 2
    assert len(set(outcome.value[1:])) == 1  # the first is from the graph that sets the number of repeats


def captured_addresses():
    x, addresses = torch.zeros(1 << 16, device="cuda"), []
    x.neg()

    def peer():
        addresses.append((y := x.neg()).data_ptr())
        return y

    with mock.patch.object(timers, "SHORTEST_GRAPH_US", 1e9):  # so that it repeats on a busy GPU too
        timing.timer_factory(Settings.timer, "warm")([peer])
    return addresses


@pytest.mark.gpu
@pytest.mark.parametrize("workload", workloads(ONE_OF_EACH, DIRECTIONS, None), ids=str)
def test_each_peer_gives_the_reference_and_can_be_timed(station, workload):
    measurer = Measurer(station, Settings())
    for peer in (*peers_of(workload, station.info["liger"]), LIMIT):
        row = measurer.measure(workload, peer, None)
        assert row.time, (peer, row.message)


@pytest.mark.gpu
def test_a_graph_that_is_garbage_does_not_fail_the_next_capture():
    x = torch.zeros(8, device="cuda")
    old = [timers.GraphTimer([x.neg_], None)]

    def littering():
        if old and torch.cuda.is_current_stream_capturing():
            loop = [old.pop()]
            loop.append(loop)
            del loop
            # Enough new objects to set off a collection of every generation.
            assert [[] for _ in range(10**6)]
        return x.neg_()

    assert min(timers.GraphTimer([littering], None).rounds(3)) > 0
    assert not old
    assert gc.isenabled()
