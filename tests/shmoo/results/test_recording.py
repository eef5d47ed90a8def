"""The recordings that ship in the package, and the heuristic replayed on them."""

import statistics
from pathlib import Path

import pytest

import shmoo
from heuristics import Device, ReductionParams, predicted_us, schedule
from shmoo.results.cards import device_of
from shmoo.results.locating import RECORDINGS, locate
from shmoo.results.row import peers_of
from shmoo.workload import DIRECTIONS, workloads

# What picks must satisfy. Regret is a pick's time over the best that was found. The thresholds were set on
# the TIMM sizes of `h200`, and not on the random problems of `h100`.
MEAN_REGRET = {"h200": 1.02, "h100": 1.04}
# A family may have only a few problems, so that one pick moves its mean far.
FAMILY_MEAN_REGRET = 1.07
NINETEEN_IN_TWENTY = {"h200": 1.15, "h100": 1.2}
WORST_REGRET = {"h200": 1.4, "h100": 1.45}
# A pick that was never timed has no regret. With more of those than this, a recording says too little.
UNTIMED_SHARE = 0.05
FEWEST_IN_A_FAMILY = 10
# The bounds of a predicted time over the measured one, and of the median error.
PREDICTIONS = {"h200": (0.69, 1.5, 0.0848), "h100": (0.6, 1.5, 0.08)}

# A third of the random problems are plans, which only the recording holds.
SUITES_AND_PLANS = {"h100": ("random:42:100", 50), "h200": ("timm", 0)}


@pytest.fixture(scope="module", params=RECORDINGS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def frame(name):
    return shmoo.load(RECORDINGS[name])


@pytest.fixture(scope="module")
def comparison(name):
    (only,) = shmoo.compare(RECORDINGS[name])
    return only


def setbacks(frame, heuristic, name):
    """What the heuristic's picks fail to satisfy."""
    score = shmoo.replay(frame, heuristic)
    outcomes, regret = score.problems.outcome, score.problems.regret.dropna()
    families = score.summary[score.summary.scored >= FEWEST_IN_A_FAMILY]
    figures = {
        "failed or refused": (outcomes.isin(["failed", "refused"]).sum(), 0),
        "untimed": ((outcomes != "scored").mean(), UNTIMED_SHARE),
        "mean": (statistics.geometric_mean(regret) if len(regret) else 0, MEAN_REGRET[name]),
        "a family's mean": (families.geomean_regret.max(), FAMILY_MEAN_REGRET),
        "95th percentile": (regret.quantile(0.95), NINETEEN_IN_TWENTY[name]),
        "worst": (regret.max(), WORST_REGRET[name]),
    }
    return {title: figure for title, (figure, bound) in figures.items() if figure > bound}


def test_every_problem_of_its_suite_was_searched_and_no_schedule_was_wrong(name, comparison, frame):
    assert all(comparison.environment)
    assert device_of(comparison.environment.card) == Device.named(name)
    assert locate(RECORDINGS[name]).description.split()[1] in comparison.environment.card
    assert set(frame[frame.contender != "aten"].status) == {"ok"}
    searched, (suite, plans) = (
        frame[frame.stage == "search"].groupby("problem").size(),
        SUITES_AND_PLANS[name],
    )
    wanted = {workload.key for workload in workloads(shmoo.shapes(suite=suite), DIRECTIONS, None)}
    assert wanted <= set(searched.index)
    assert len(searched) == len(wanted) + plans
    assert searched.min() >= 8
    assert RECORDINGS[name].stat().st_size < 1 << 20


def test_every_timm_size_was_timed_beside_its_peers_both_ways():
    (comparison,) = shmoo.compare(RECORDINGS["h200"])
    for direction in DIRECTIONS:
        results = comparison.select(direction)
        assert len(results) == 132
        assert {size for result in results for size in result.sizes} == set(shmoo.shapes(suite="timm"))
        assert all(r.interleaved and r.heuristic_us and r.limit_us for r in results)
        assert all(list(r.peers_us) == peers_of(r.workload, True) for r in results)


def test_a_recordings_name_stands_for_it_unless_a_file_has_it(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert locate(name).path == locate(Path(name.upper())).path == RECORDINGS[name]
    assert locate(tmp_path / name).path == tmp_path / name
    Path(name).touch()
    assert locate(name) == (Path(name), name)


def test_picks_are_near_the_best_that_was_found(name, frame):
    assert setbacks(frame, schedule, name) == {}


def test_a_worse_heuristic_and_an_unrecorded_one_are_told_apart():
    def narrow(problem, device):
        return schedule(problem, device, vectorize_factor=max(1, problem.max_vectorize_factor() // 2))

    def unheard_of(problem, device):
        return ReductionParams(fastest_dim=problem.fastest_dim, register_limit=99)

    frame, family = shmoo.load(RECORDINGS["h100"]), "layer norm, RMS norm and softmax"
    rows = frame[frame.family == family]
    assert "mean" in setbacks(rows, narrow, "h100")
    assert setbacks(rows, unheard_of, "h100") == {"untimed": 1}


def test_the_predicted_time_of_the_recorded_picks_is_close(name, comparison):
    device = device_of(comparison.environment.card)
    ratios = [
        predicted_us(r.workload.problem(), device, r.pick) / r.heuristic_us for r in comparison.problems
    ]
    least, most, usual = PREDICTIONS[name]
    assert least <= min(ratios) <= max(ratios) <= most
    assert statistics.median(abs(ratio - 1) for ratio in ratios) <= usual
    assert statistics.mean(abs(ratio - 1) < 0.25 for ratio in ratios) > 0.9
