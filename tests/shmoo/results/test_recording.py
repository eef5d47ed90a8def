"""The recordings that ship in the package, and the heuristic replayed on them."""

import statistics
from dataclasses import replace
from pathlib import Path

import pytest

import shmoo
from heuristics import Device, ReductionParams, predicted_us, schedule
from heuristics.model.resources import loads_ahead
from heuristics.pick.residency import MOST_CACHED, TILE_COUNTS
from shmoo.results.cards import device_of
from shmoo.results.locating import RECORDINGS, locate
from shmoo.results.row import peers_of
from shmoo.workload import DIRECTIONS, workloads

# What picks must satisfy on every recording. Regret is a pick's time over the best that was found.
MEAN_REGRET = 1.03
# The registers and the arithmetic of a whole region are harder to estimate than a named op's.
REGIONS_MEAN_REGRET = 1.04
# A family may have only a few problems, so that one pick moves its mean far.
FAMILY_MEAN_REGRET = 1.07
NINETEEN_IN_TWENTY = 1.15
WORST_REGRET = 1.4
# A pick that was never timed has no regret. With more of those than this, a recording says too little.
UNTIMED_SHARE = 0.25
FEWEST_IN_A_FAMILY = 10

SUITES = {
    "h100": "timm",
    "h200": "timm",
    "h200-ops": "nchw,diffusion,transformer,inner,outer",
    "h200-held-out": "held-out",
}


@pytest.fixture(scope="module", params=SUITES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def frame(name):
    return shmoo.load(RECORDINGS[name])


@pytest.fixture(scope="module")
def comparison(name):
    (only,) = shmoo.compare(RECORDINGS[name])
    return only


def setbacks(frame, heuristic, mean=MEAN_REGRET):
    """What the heuristic's picks fail to satisfy."""
    score = shmoo.replay(frame, heuristic)
    outcomes, regret = score.problems.outcome, score.problems.regret.dropna()
    families = score.summary[score.summary.scored >= FEWEST_IN_A_FAMILY]
    figures = {
        "failed or refused": (outcomes.isin(["failed", "refused"]).sum(), 0),
        "untimed": ((outcomes != "scored").mean(), UNTIMED_SHARE),
        "mean": (statistics.geometric_mean(regret) if len(regret) else 0, mean),
        "a family's mean": (families.geomean_regret.max(), FAMILY_MEAN_REGRET),
        "95th percentile": (regret.quantile(0.95), NINETEEN_IN_TWENTY),
        "worst": (regret.max(), WORST_REGRET),
    }
    return {name: figure for name, (figure, bound) in figures.items() if figure > bound}


def test_every_size_of_its_suites_was_searched_and_no_schedule_failed(name, comparison, frame):
    assert all(comparison.environment)
    assert device_of(comparison.environment.card) == Device.named(name.partition("-")[0])
    assert locate(RECORDINGS[name]).description.split()[1].partition("-")[0] in comparison.environment.card
    assert set(frame[frame.status != "ok"].contender) <= {"aten"}
    searched = frame[frame.stage == "search"].groupby("problem").size()
    wanted = workloads(shmoo.shapes(suite=SUITES[name]), DIRECTIONS, None)
    assert set(searched.index) == {workload.key for workload in wanted}
    assert searched.min() >= 8
    assert RECORDINGS[name].stat().st_size < 1 << 20


@pytest.mark.parametrize("card", ["h100", "h200"])
def test_every_timm_size_was_timed_beside_its_peers_both_ways(card):
    (comparison,) = shmoo.compare(RECORDINGS[card])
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


def release_form(problem, device):
    """The H100's recordings are of a release with fewer forms of kernel, so they judge only the rest."""
    pins = {"peeled": False, "shared_tiles": 0, "clustered": False, "staged": False}
    pick = schedule(problem, device, **pins)
    if pick.cached_tiles == MOST_CACHED:
        return replace(pick, cached_tiles=TILE_COUNTS[-1])
    return schedule(problem, device, **pins, num_stages=1) if loads_ahead(pick) else pick


def test_picks_are_near_the_best_that_was_found(name, frame):
    assert setbacks(frame, release_form if name.startswith("h100") else schedule) == {}


def test_picks_for_the_regions_are_near_the_best_that_was_found():
    assert set(RECORDINGS) == {*SUITES, "h200-regions"}
    frame = shmoo.load(RECORDINGS["h200-regions"])
    assert set(frame.status) == {"ok"}
    assert setbacks(frame, schedule, REGIONS_MEAN_REGRET) == {}


def test_a_worse_heuristic_and_an_unrecorded_one_are_told_apart():
    def narrow(problem, device):
        return schedule(problem, device, vectorize_factor=max(1, problem.max_vectorize_factor() // 2))

    def unheard_of(problem, device):
        return ReductionParams(fastest_dim=problem.fastest_dim, register_limit=99)

    frame, family = shmoo.load(RECORDINGS["h200-ops"]), "layer norm, RMS norm and softmax"
    rows = frame[frame.family == family]
    assert "mean" in setbacks(rows, narrow)
    assert setbacks(rows, unheard_of) == {"untimed": 1}


def test_the_predicted_time_of_the_recorded_picks_is_close(name, comparison):
    device = device_of(comparison.environment.card)
    # The costs were fitted on an H100, with no spacer between calls. The H200's need wider bounds.
    wider = {"h200": (0.69, 1.06), "h200-ops": (0.6, 1.95), "h200-held-out": (0.6, 1.36)}
    least, slack = wider.get(name, (0.69, 1))
    for family, results in comparison.by_family().items():
        ratios = [
            predicted_us(r.workload.problem(), device, r.pick) / r.heuristic_us for r in results.problems
        ]
        most, usual = (2.1, 0.12) if family == "plain reductions" else (1.5, 0.08)
        assert least <= min(ratios) <= max(ratios) <= most
        assert statistics.median(abs(ratio - 1) for ratio in ratios) <= slack * usual
