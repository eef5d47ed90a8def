"""Calibration on times from a real card, judged by replay."""

import statistics
from dataclasses import replace

import pytest

import shmoo
from heuristics import Costs, Device

EXCHANGES = ("poll_us", "relay_us", "grid_barrier_us", "arrival_us", "partial_us", "crowding_us")


def overpriced(names, card):
    return replace(Device.named(card), costs=Costs(**{name: 10 * getattr(Costs(), name) for name in names}))


def changed_regrets(recording, before, after):
    """The mean regret under each device, of the picks that differ and that the recording has both of."""
    frame = shmoo.load(recording)
    old, new = (shmoo.replay(frame, device=device).problems for device in (before, after))
    judged = (old.params != new.params) & old.regret.notna() & new.regret.notna()
    assert judged.sum() >= 4
    return [statistics.geometric_mean(problems.regret[judged]) for problems in (old, new)]


@pytest.mark.parametrize(
    ("wrong", "fitted_on", "judged_on"),
    [(["relay_us"], "h200", "h200"), (EXCHANGES, "h200", "h100")],
)
def test_wrong_costs_are_mended_and_picks_get_better(wrong, fitted_on, judged_on, tmp_path):
    shmoo.calibrate(results=fitted_on, device=overpriced(wrong, fitted_on), output=tmp_path / "card.json")
    start = overpriced(wrong, judged_on)
    before, after = changed_regrets(
        judged_on, start, replace(start, costs=Device.load(tmp_path / "card.json").costs)
    )
    assert after < 0.97 * before


def test_costs_that_pick_well_are_kept_though_the_fit_predicts_truer_times(tmp_path):
    (result,) = shmoo.calibrate(results="h200", output=tmp_path / "card.json")
    assert result.after.model_error < result.before.model_error
    assert Device.load(tmp_path / "card.json").costs == Costs()
