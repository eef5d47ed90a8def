"""The recording that ships in the package, and the heuristic replayed on it."""

import statistics

import pytest

import shmoo
from heuristics import Device, ReductionParams, predicted_us, schedule
from shmoo.results.locating import RECORDING, locate
from shmoo.results.row import peers_of

TIMM = "channels-last batch norm"
# What today's heuristic scores: regret's geometric mean and 95th percentile.
# Lower these when it improves. A pick that is new to the recording needs a new sweep.
SCORES = {
    TIMM: (1.0115, 1.070),
    "contiguous batch norm": (1.0170, 1.058),
    "channels-last group norm": (1.0175, 1.076),
    "layer norm, RMS norm and softmax": (1.0095, 1.044),
    "plain reductions": (1.0195, 1.087),
}


@pytest.fixture(scope="module")
def frame():
    return shmoo.load(RECORDING)


@pytest.fixture(scope="module")
def comparison():
    (only,) = shmoo.compare(RECORDING)
    return only


def setbacks(frame, heuristic):
    found = []
    for (_, family), score in shmoo.replay(frame, heuristic).summary.iterrows():
        mean, p95 = SCORES[family]
        if score.missing:
            found.append(f"{family}: missing coverage, for {score.missing:.0f} picks")
        if score.geomean_regret > mean or score.p95_regret > p95 or score.failed or score.refused:
            found.append(
                f"{family}: regret {score.geomean_regret:.4f}, 95th percentile {score.p95_regret:.3f}"
            )
    return found


def test_it_covers_every_timm_size_both_ways_and_no_schedule_failed(comparison, frame):
    assert all(comparison.environment)
    assert locate(RECORDING).description.split()[1] in comparison.environment.card
    assert set(frame[frame.status != "ok"].contender) <= {"aten"}
    for direction in ("forward", "backward"):
        results = comparison.by_family()[TIMM].select(direction)
        assert len(results) == 132
        assert {size for result in results for size in result.sizes} == set(shmoo.shapes(suite="timm"))
        assert all(r.interleaved and r.heuristic_us and r.limit_us for r in results)
        assert all(list(r.peers_us) == peers_of(r.workload, True) for r in results)
    assert RECORDING.stat().st_size < 1 << 20


def test_the_heuristics_regret_has_not_grown(frame):
    assert set(frame.family) == set(SCORES)
    assert setbacks(frame, schedule) == []


def test_a_worse_heuristic_and_an_unrecorded_one_are_told_apart(frame):
    def narrow(problem, device):
        return schedule(problem, device, vectorize_factor=max(1, problem.max_vectorize_factor() // 2))

    def unheard_of(problem, device):
        return ReductionParams(fastest_dim=problem.fastest_dim, register_limit=99)

    rows = frame[frame.family == "layer norm, RMS norm and softmax"]
    assert any(": regret" in setback for setback in setbacks(rows, narrow))
    assert setbacks(rows, unheard_of) == ["layer norm, RMS norm and softmax: missing coverage, for 40 picks"]


def test_the_predicted_time_of_the_recorded_picks_is_as_close_as_the_manual_says(comparison):
    h100 = Device.named("h100")
    for name, family in comparison.by_family().items():
        ratios = [predicted_us(r.workload.problem(), h100, r.pick) / r.heuristic_us for r in family.problems]
        most, usual = (2.1, 0.12) if name == "plain reductions" else (1.5, 0.08)
        assert 0.69 <= min(ratios) <= max(ratios) <= most
        assert statistics.median(abs(ratio - 1) for ratio in ratios) <= usual
