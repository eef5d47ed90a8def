"""Where a benchmark's best schedule comes from."""

from types import SimpleNamespace

import pytest

import shmoo
from heuristics import Device
from shmoo.results.locating import RECORDINGS
from shmoo.tuning.stored_best import StoredBest


@pytest.fixture(scope="module")
def recorded():
    return {card: shmoo.compare(RECORDINGS[card])[0] for card in ("h100", "h200")}


@pytest.fixture(scope="module")
def entered(tmp_path_factory):
    best = StoredBest(tmp_path_factory.mktemp("empty") / "results.sqlite")

    def on(environment, device, workload):
        return list(best(SimpleNamespace(environment=environment, device=Device.named(device)), workload))

    return on


def test_each_card_gets_the_best_of_its_own_recording(recorded, entered):
    found = [{r.workload: r.best for r in c.problems if not r.unrivalled} for c in recorded.values()]
    disputed = [workload for workload, best in found[1].items() if found[0].get(workload, best) != best]
    assert disputed
    for (card, comparison), bests in zip(recorded.items(), found, strict=True):
        assert all(entered(comparison.environment, card, each) == [bests[each]] for each in disputed)


def test_a_problem_that_its_recording_lacks_gets_another_cards_best(recorded, entered):
    result = shmoo.compare(RECORDINGS["h200-regions"])[0].problems[0]
    assert entered(recorded["h100"].environment, "h100", result.workload) == [result.best]
