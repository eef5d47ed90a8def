import pytest

from heuristics import schedule
from shmoo.measure import timing
from shmoo.pool import Launcher
from shmoo.results.row import LIMIT, peers_of
from shmoo.settings import CHOICES, Settings
from shmoo.tuning.runner import Runner
from shmoo.tuning.session import open_pool
from shmoo.workload import DIRECTIONS, Workload, workloads
from tests.schedulers.support import CARD
from tests.shmoo.measure.test_case import ONE_OF_EACH, case_of


class Scripted(timing.Timer):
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
    assert timing.summarize([1, 2, 3, 4, 500]) == (3, 2)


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


@pytest.fixture(scope="module")
def station():
    """The timers run in a worker, as they do in a sweep: after graphs, the profiler can abort at exit."""
    with open_pool(Settings(), Launcher(), problems=1) as pool:
        yield pool.stations[0]


@pytest.mark.gpu
@pytest.mark.parametrize("timer", CHOICES["timer"])
@pytest.mark.parametrize("l2", CHOICES["l2"])
def test_every_timer_gives_a_time_and_a_spread(station, timer, l2):
    runner = Runner(station, Settings(timer=timer, l2=l2, timing_ms=1))
    workload = Workload("batch_norm", "float16", 64, 72, 14, 14)
    pick = schedule(workload.problem(), CARD)
    rows = [runner.measure(workload, pick, None), *runner.final(workload, [pick, LIMIT])]
    assert all(row.status == "ok" and row.time_us > 0 and row.spread_us >= 0 for row in rows)


@pytest.mark.gpu
@pytest.mark.parametrize("workload", workloads(ONE_OF_EACH, DIRECTIONS, None), ids=str)
def test_each_peer_gives_the_reference_and_can_be_timed(station, workload):
    runner = Runner(station, Settings())
    for peer in (*peers_of(workload, station.info["liger"]), LIMIT):
        row = runner.measure(workload, peer, None)
        assert row.time, (peer, row.message)
