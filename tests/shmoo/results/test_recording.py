"""The recording that ships in the package."""

import shmoo
from heuristics import Device, predicted_us
from shmoo.results.locating import RECORDING, locate
from shmoo.results.row import peers_of


def test_it_covers_every_timm_size_both_ways_with_no_failure():
    (comparison,) = shmoo.compare(RECORDING)
    assert comparison.environment.card.split()[-1] in locate(RECORDING).description
    assert all(comparison.environment)
    assert set(comparison.statuses) == {"ok"}
    for direction in ("forward", "backward"):
        results = comparison.select(direction)
        assert len(results) == 132
        assert {size for result in results for size in result.sizes} == set(shmoo.shapes(suite="timm"))
        assert all(
            r.interleaved and r.regret and r.limit_us and list(r.peers_us) == peers_of(r.workload, True)
            for r in results
        )
    assert RECORDING.stat().st_size < 1 << 20


def test_the_predicted_time_of_the_recorded_picks_is_as_close_as_the_manual_says():
    (comparison,) = shmoo.compare(RECORDING)
    h200 = Device.named("h200")
    ratios = [predicted_us(r.workload.problem(), h200, r.pick) / r.heuristic_us for r in comparison.problems]
    assert 0.65 <= min(ratios) <= max(ratios) <= 1.35
