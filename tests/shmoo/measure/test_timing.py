import pytest

from heuristics import schedule
from shmoo.measure import timing
from shmoo.pool import Launcher
from shmoo.results.row import LIMIT, PEERS
from shmoo.settings import CHOICES, Settings
from shmoo.tuning.runner import Runner
from shmoo.tuning.session import open_pool
from shmoo.workload import OPS, Workload
from tests.schedulers.support import CARD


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
@pytest.mark.parametrize("op", OPS.values())
def test_the_peers_compute_the_same_thing(station, op):
    for peer in PEERS:
        assert Runner(station, Settings()).check(Workload(op, "float16", 8, 24, 7, 7), peer).status == "ok"
