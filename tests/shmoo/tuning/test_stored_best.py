"""Where a benchmark's best schedule comes from."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

import shmoo
from heuristics import Device
from shmoo.results.locating import RECORDINGS
from shmoo.results.store import Store, read
from shmoo.tuning.stored_best import StoredBest


@pytest.fixture(scope="module")
def recorded():
    return {card: shmoo.compare(RECORDINGS[card])[0] for card in ("h100", "h200")}


def entered(db, environment, device, workload):
    measurer = SimpleNamespace(environment=environment, device=Device.named(device))
    return list(StoredBest(db)(measurer, workload))


def test_a_card_gets_its_own_best_before_a_recording_of_another(recorded, tmp_path):
    result = next(each for each in recorded["h200"].problems if each.best != each.pick)
    rows = (row for row in read(RECORDINGS["h200"]).rows if row.workload == result.workload and row.final)
    h100, db = recorded["h100"].environment, tmp_path / "own.sqlite"
    with closing(Store(db)) as store:  # on this card, the pick wins
        store.add([replace(row, environment=h100, time_us=2.0 - row.is_pick) for row in rows], final=True)
    assert entered(db, h100, "h100", result.workload) == [result.pick]
    assert entered(db, recorded["h200"].environment, "h200", result.workload) == [result.best]


def test_a_problem_that_its_recording_lacks_gets_another_cards_best(recorded, tmp_path):
    result = recorded["h200"].problems[0]
    assert entered(tmp_path / "none", recorded["h100"].environment, "h100", result.workload) == [result.best]
