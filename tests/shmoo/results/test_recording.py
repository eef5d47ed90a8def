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

TIMM = "channels-last batch norm"
# What today's heuristic scores: regret's geometric mean and 95th percentile.
# Lower these when it improves. A pick that is new to the recording needs a new sweep.
SCORES = {
    "h100": {TIMM: (1.0143, 1.078)},
    "h100-ops": {
        "contiguous batch norm": (1.0122, 1.046),
        "channels-last group norm": (1.0158, 1.057),
        "layer norm, RMS norm and softmax": (1.0074, 1.033),
        "plain reductions": (1.0128, 1.052),
    },
    "h100-held-out": {
        TIMM: (1.0216, 1.075),
        "contiguous batch norm": (1.0075, 1.029),
        "channels-last group norm": (1.0357, 1.081),
        "layer norm, RMS norm and softmax": (1.0240, 1.105),
        "plain reductions": (1.0149, 1.071),
    },
    "h200": {TIMM: (1.0134, 1.053)},
    "h200-ops": {
        "contiguous batch norm": (1.0201, 1.076),
        "channels-last group norm": (1.0217, 1.067),
        "layer norm, RMS norm and softmax": (1.0194, 1.052),
        "plain reductions": (1.0192, 1.090),
    },
    "h200-held-out": {
        TIMM: (1.0221, 1.095),
        "contiguous batch norm": (1.0207, 1.083),
        "channels-last group norm": (1.0576, 1.213),
        "layer norm, RMS norm and softmax": (1.0263, 1.071),
        "plain reductions": (1.0197, 1.066),
    },
}
# The problems whose pick no recording has timed, and which no score counts. A new sweep empties its entry.
UNTIMED = {
    "h100-ops": {
        "batch_norm-float16-32x512x14x14-contiguous",
        "batch_norm-float16-32x1024x14x14-contiguous",
        "group_norm-bfloat16-16x1280x16x16-channels_last-groups-32",
        "logsumexp-bfloat16-4096x4096-dims-1",
        "var-bfloat16-4096x4096-dims-1",
    },
    "h100-held-out": {
        "batch_norm-float16-1176x1392",
        "logsumexp-bfloat16-6500x2800-dims-1",
        "var-bfloat16-6500x2800-dims-1",
    },
}
SUITES = {
    "h100": "timm",
    "h100-ops": "nchw,diffusion,transformer,inner,outer",
    "h100-held-out": "held-out",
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


def setbacks(name, frame, heuristic):
    found, timed = [], frame[~frame.problem.isin(UNTIMED.get(name, ()))]
    for (_, family), score in shmoo.replay(timed, heuristic).summary.iterrows():
        mean, p95 = SCORES[name][family]
        if score.missing:
            found.append(f"{family}: missing coverage, for {score.missing:.0f} picks")
        if score.geomean_regret > mean or score.p95_regret > p95 or score.failed or score.refused:
            found.append(
                f"{family}: regret {score.geomean_regret:.4f}, 95th percentile {score.p95_regret:.3f}"
            )
    return found


def test_every_size_of_its_suites_was_searched_and_no_schedule_failed(name, comparison, frame):
    assert all(comparison.environment)
    assert device_of(comparison.environment.card) == Device.named(name.partition("-")[0])
    assert locate(RECORDINGS[name]).description.split()[1].partition("-")[0] in comparison.environment.card
    assert set(frame[frame.status != "ok"].contender) <= {"aten"}
    searched = frame[frame.stage == "search"].groupby("problem").size()
    wanted = workloads(shmoo.shapes(suite=SUITES[name]), DIRECTIONS, None)
    assert set(searched.index) == {workload.key for workload in wanted}
    assert searched.min() >= (7 if name == "h100-ops" else 8)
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


def test_the_heuristics_regret_has_not_grown(name, frame):
    assert set(frame.family) == set(SCORES[name])
    assert setbacks(name, frame, release_form if name.startswith("h100") else schedule) == []


@pytest.mark.parametrize("recording", UNTIMED)
def test_exactly_the_listed_picks_are_untimed(recording):
    problems = shmoo.replay(shmoo.load(RECORDINGS[recording]), release_form).problems
    unscored = problems[problems.outcome != "scored"]
    assert set(unscored.problem) == UNTIMED[recording]
    assert set(unscored.outcome) == {"missing"}


def test_any_other_pick_that_was_not_recorded_has_a_form_that_the_release_lacked(name, frame):
    problems = shmoo.replay(frame[~frame.problem.isin(UNTIMED.get(name, ()))]).problems
    for problem in problems[problems.outcome != "scored"].itertuples():
        params = problem.params
        assert problem.outcome == "missing"
        copies = params.shared_tiles or params.staged or loads_ahead(params)
        assert params.peeled or params.clustered or copies or params.cached_tiles == MOST_CACHED


def test_the_heuristics_regret_on_the_regions_has_not_grown():
    """Each region is a family of its own, so they are scored together."""
    assert set(RECORDINGS) == {*SUITES, "h200-regions"}
    frame = shmoo.load(RECORDINGS["h200-regions"])
    problems = shmoo.replay(frame).problems
    assert set(frame.status) == {"ok"}
    assert list(problems.outcome) == ["scored"] * 66
    assert statistics.geometric_mean(problems.regret) <= 1.0323


def test_a_worse_heuristic_and_an_unrecorded_one_are_told_apart():
    def narrow(problem, device):
        return schedule(problem, device, vectorize_factor=max(1, problem.max_vectorize_factor() // 2))

    def unheard_of(problem, device):
        return ReductionParams(fastest_dim=problem.fastest_dim, register_limit=99)

    frame, family = shmoo.load(RECORDINGS["h100-ops"]), "layer norm, RMS norm and softmax"
    rows = frame[frame.family == family]
    assert any(": regret" in setback for setback in setbacks("h100-ops", rows, narrow))
    assert setbacks("h100-ops", rows, unheard_of) == [f"{family}: missing coverage, for 40 picks"]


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
