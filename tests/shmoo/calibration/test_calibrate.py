import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

import shmoo
from heuristics import Costs, Device
from schedulers.files import profile_path
from schedulers.runtime import probe
from shmoo.calibration import calibrating
from shmoo.calibration.scoring import Calibration, Score, left_out
from shmoo.cli import app
from shmoo.sizes.suites import SUITES
from shmoo.workload import DIRECTIONS, workloads
from tests.shmoo.results.varied import varied

SLOW_EXCHANGES = {"arrival_us": 6.0, "poll_us": 5.0, "dram_efficiency": 0.7}
SUMS = [shmoo.Size(n, 12_288 * k, op="sum", dims=(1,)) for n in (4, 24) for k in (1, 2, 3, 4, 6, 8)]


def command(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).stdout


@pytest.fixture
def sums_only(fake, monkeypatch):
    monkeypatch.setitem(SUITES, "calibration", lambda: SUMS)
    fake.script(costs=SLOW_EXCHANGES)
    return fake


def test_a_card_with_slow_exchanges_gets_better_picks_and_a_profile(sums_only):
    (result,) = shmoo.calibrate(db=sums_only.db, progress=False)
    assert (result.fitted_problems, result.scored_problems, result.missing_problems) == (8, 4, 0)
    assert result.before.geomean_regret > 1.2 > 1.1 > result.after.geomean_regret
    assert result.after.model_error < 0.03 < result.before.model_error
    assert result.path == profile_path("Made-up card")
    assert Device.load(result.path) == result.fitted
    assert result.fitted.costs.arrival_us == pytest.approx(SLOW_EXCHANGES["arrival_us"], rel=0.1)

    question = ("explain", "sum", "4,98304", "--dims", "1", "--device")
    assert "grid_splits = 1 " in command(*question, result.path)
    assert "grid_splits = 1 " not in command(*question, "h100")


def test_a_fit_that_picks_worse_is_not_kept(sums_only, monkeypatch, tmp_path):
    sums_only.script(costs=vars(Costs()))
    monkeypatch.setattr(calibrating, "fit", lambda _, device: replace(device, costs=Costs(arrival_us=50)))
    printed = command("calibrate", "--db", sums_only.db, "--output", tmp_path / "card.json")
    assert "keeps the costs from before" in printed
    assert Device.load(tmp_path / "card.json").costs == Costs()


@pytest.mark.parametrize(
    ("regret", "old_error", "error", "kept"),
    [
        (1.01, 0.07, 0.09, True),
        (1.026, 0.5, 0.05, True),
        (1.024, 0.07, 0.01, False),
        (1.023, 0.5, 0.4, False),
        (1.04, 0.5, 0.01, False),
    ],
)
def test_a_fit_must_pick_better_or_as_well_and_mend_a_wrong_model(regret, old_error, error, kept, tmp_path):
    start = Device.named("h200")
    fitted = replace(start, costs=Costs(arrival_us=50))
    found = Calibration(
        start, fitted, 26, 14, 0, Score(1.024, 1.1, old_error), Score(regret, 1.1, error), tmp_path
    )
    assert found.device == (fitted if kept else start)


def test_stored_results_are_fitted_with_no_gpu(sums_only, tmp_path):
    sums_only.sweep(SUMS, peers=False)
    with pytest.raises(ValueError, match="no built-in device matches"):
        shmoo.calibrate(results=sums_only.db)
    tasks = len(sums_only.log())
    command("calibrate", "--results", sums_only.db, "--device", "h100", "--output", tmp_path / "card.json")
    assert Device.load(tmp_path / "card.json").costs.arrival_us > 3 * Costs().arrival_us
    assert len(sums_only.log()) == tasks


def test_whole_widths_are_left_out_of_each_family():
    everything = workloads(SUITES["calibration"](), DIRECTIONS, None)
    held = left_out(everything)
    widths = [{(w.family, w.c) for w in part} for part in (held, set(everything) - held)]
    assert not widths[0] & widths[1]
    assert {w.family for w in held} == {w.family for w in everything}


def test_bad_input_is_named_and_no_file_is_lost(tmp_path):
    varied(db := tmp_path / "results.sqlite")
    content, h100 = db.read_bytes(), Device.named("h100")
    for arguments, cause in [
        ({"results": db, "output": db}, "choose another output"),
        ({"results": db, "device": h100}, "are left to fit"),
        ({"results": db, "device": h100, "output": tmp_path / "one.json"}, "2 models of card"),
        ({"results": db, "budget": 5}, "no budget"),
        ({"device": h100}, "only to stored results"),
    ]:
        with pytest.raises(ValueError, match=cause):
            shmoo.calibrate(**arguments)
    assert db.read_bytes() == content


def test_a_sweep_with_no_gpu_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(ValueError, match="calibrating needs a GPU"):
        shmoo.calibrate(db=tmp_path / "db", progress=False)


def test_the_ops_device_takes_its_costs_from_its_profile(tmp_path, monkeypatch):
    card = SimpleNamespace(name="Made-up card", major=9, minor=0, multi_processor_count=100)
    vars(card).update(L2_cache_size=1 << 25, max_threads_per_multi_processor=2048, memory_clock_rate=0)
    vars(card).update(regs_per_multiprocessor=65_536, shared_memory_per_multiprocessor=1 << 17)
    card.memory_bus_width = 0
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setenv("REDUCTION_SCHEDULERS_HOME", str(tmp_path))
    live, path = probe._probe.__wrapped__, profile_path(card.name)
    assert live(0).costs == Costs()
    path.parent.mkdir()
    path.write_text(json.dumps(replace(Device.named("v100"), costs=Costs(**SLOW_EXCHANGES)).to_dict()))
    assert (live(0).costs, live(0).sm_count) == (Costs(**SLOW_EXCHANGES), 100)
    path.write_text("{")
    with pytest.raises(ValueError, match=f"cannot read the device profile {path}"):
        live(0)
