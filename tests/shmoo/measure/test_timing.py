import pytest

from heuristics import schedule
from shmoo.measure import tasks, timing
from shmoo.results.row import LIMIT, PEERS
from shmoo.settings import CHOICES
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


@pytest.mark.gpu
@pytest.mark.parametrize("timer", CHOICES["timer"])
@pytest.mark.parametrize("l2", CHOICES["l2"])
def test_every_timer_gives_a_time_and_a_spread(timer, l2):
    workload = Workload("batch_norm", "float16", 64, 72, 28, 28)
    pick = schedule(workload.problem(), CARD).to_dict()
    results = [
        tasks.measure(workload, pick, timer, l2, 1, None),
        *tasks.final(workload, [pick, LIMIT], timer, l2, 1),
    ]
    assert all(r["status"] == "ok" and r["time_us"] > 0 and r["spread_us"] >= 0 for r in results)


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS.values())
def test_the_peers_compute_the_same_thing(op):
    for peer in PEERS:
        assert tasks.check(Workload(op, "float16", 8, 24, 7, 7), peer, "warm")["status"] == "ok"
