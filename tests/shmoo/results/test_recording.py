"""The recordings that ship in the package, and the heuristic replayed on them."""

import statistics
from pathlib import Path

import pytest

import shmoo
from heuristics import Device, ReductionParams, predicted_us, schedule
from shmoo.results.locating import RECORDING, RECORDINGS, locate
from shmoo.results.row import peers_of

TIMM = "channels-last batch norm"
# What today's heuristic scores: regret's geometric mean and 95th percentile.
# Lower these when it improves. A pick that is new to the recording needs a new sweep.
SCORES = {
    "h100": {
        TIMM: (1.0115, 1.070),
        "contiguous batch norm": (1.0130, 1.047),
        "channels-last group norm": (1.0135, 1.043),
        "layer norm, RMS norm and softmax": (1.0090, 1.044),
        "plain reductions": (1.0135, 1.051),
    },
    "h200": {TIMM: (1.0245, 1.095)},
}


@pytest.fixture(scope="module", params=RECORDINGS)
def card(request):
    return request.param


@pytest.fixture(scope="module")
def frame(card):
    return shmoo.load(RECORDINGS[card])


@pytest.fixture(scope="module")
def comparison(card):
    (only,) = shmoo.compare(RECORDINGS[card])
    return only


def setbacks(card, frame, heuristic):
    found = []
    for (_, family), score in shmoo.replay(frame, heuristic).summary.iterrows():
        mean, p95 = SCORES[card][family]
        if score.missing:
            found.append(f"{family}: missing coverage, for {score.missing:.0f} picks")
        if score.geomean_regret > mean or score.p95_regret > p95 or score.failed or score.refused:
            found.append(
                f"{family}: regret {score.geomean_regret:.4f}, 95th percentile {score.p95_regret:.3f}"
            )
    return found


def test_it_covers_every_timm_size_both_ways_and_no_schedule_failed(card, comparison, frame):
    assert all(comparison.environment)
    assert locate(RECORDINGS[card]).description.split()[1] in comparison.environment.card
    assert set(frame[frame.status != "ok"].contender) <= {"aten"}
    for direction in ("forward", "backward"):
        results = comparison.by_family()[TIMM].select(direction)
        assert len(results) == 132
        assert {size for result in results for size in result.sizes} == set(shmoo.shapes(suite="timm"))
        assert all(r.interleaved and r.heuristic_us and r.limit_us for r in results)
        assert all(list(r.peers_us) == peers_of(r.workload, True) for r in results)
    assert RECORDINGS[card].stat().st_size < 1 << 20


def test_on_the_h200_every_timm_problem_was_searched():
    frame = shmoo.load(RECORDINGS["h200"])
    searched = frame[frame.stage == "search"].groupby("problem").size()
    assert len(searched) == 2 * 132
    assert searched.min() >= 8


def test_a_cards_name_stands_for_its_recording_unless_a_file_has_it(card, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert locate(card).path == locate(Path(card.upper())).path == RECORDINGS[card]
    assert locate(tmp_path / card).path == tmp_path / card
    Path(card).touch()
    assert locate(card) == (Path(card), card)


def test_the_heuristics_regret_has_not_grown(card, frame):
    assert set(frame.family) == set(SCORES[card])
    assert setbacks(card, frame, schedule) == []


def test_a_worse_heuristic_and_an_unrecorded_one_are_told_apart():
    def narrow(problem, device):
        return schedule(problem, device, vectorize_factor=max(1, problem.max_vectorize_factor() // 2))

    def unheard_of(problem, device):
        return ReductionParams(fastest_dim=problem.fastest_dim, register_limit=99)

    frame, family = shmoo.load(RECORDING), "layer norm, RMS norm and softmax"
    rows = frame[frame.family == family]
    assert any(": regret" in setback for setback in setbacks("h100", rows, narrow))
    assert setbacks("h100", rows, unheard_of) == [f"{family}: missing coverage, for 40 picks"]


def test_the_predicted_time_of_the_recorded_picks_is_as_close_as_the_manual_says(card, comparison):
    device = Device.named(card)
    for name, family in comparison.by_family().items():
        ratios = [
            predicted_us(r.workload.problem(), device, r.pick) / r.heuristic_us for r in family.problems
        ]
        most, usual = (2.1, 0.12) if name == "plain reductions" else (1.5, 0.08)
        assert 0.69 <= min(ratios) <= max(ratios) <= most
        assert statistics.median(abs(ratio - 1) for ratio in ratios) <= usual
