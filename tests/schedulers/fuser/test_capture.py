"""`capture` gives the plans that the backend runs, and their winners reach the compiled model."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch._inductor.async_compile import AsyncCompile
from typer.testing import CliRunner

import schedulers
import shmoo
from schedulers.planning import preferences
from schedulers.runtime.dispatch import Scheduled
from shmoo.cli import app
from shmoo.results.store import Store, read
from shmoo.sizes.plans import read_plans
from shmoo.workload import Workload
from tests.conftest import DEVICE
from tests.schedulers.fuser.support import randn, real, step
from tests.schedulers.fuser.test_models import llama
from tests.schedulers.fuser.test_training import bottleneck
from tests.shmoo.results.support import CARD, row


def resnet():
    """ResNet-50's stem, first block and head."""
    stem = (
        nn.Conv2d(3, 8, 7, 2, 3, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
    )
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    model = nn.Sequential(*stem, bottleneck(downsample=True), *head)
    return model.to(memory_format=torch.channels_last), randn(2, 3, 16, 16, grad=False)


def timed(plans, db):
    """Stores a sweep in which each plan has a winner that is not its pick, and returns those."""
    store, winners = Store(db), {}
    for plan in plans:
        better = replace(plan.params, flip_grid=not plan.params.flip_grid)
        where = {"workload": Workload.of_plan(plan), "environment": CARD._replace(card=plan.device.name)}
        store.add([row(plan.params, 2.0, is_pick=True, **where), row(better, 1.0, **where)], final=True)
        winners[repr(plan.subject.to_data())] = better
    store.close()
    return winners


def assert_winners_are_used(model, inputs, folder, monkeypatch):
    """Returns how many plans there are, and how many kernels ran."""
    monkeypatch.setattr(preferences, "_current", preferences.Preferences())
    plans = schedulers.capture(model, *inputs, force=True)
    winners = timed(plans, folder / "db")
    shmoo.save_winners(folder / "db", folder / "winners.json")
    schedulers.load_winners(folder / "winners.json")
    ran = []

    def note(kernel, tensors, numbers):
        ran.append((repr(kernel._subject.to_data()), kernel.params))

    # Inductor's own code allocates and calls, but no kernel of its or ours runs.
    monkeypatch.setattr(Scheduled, "run", note)
    monkeypatch.setattr(AsyncCompile, "cpp_pybinding", lambda *_: lambda *_: None)
    step(torch.compile(model, **real()), *inputs)
    assert plans
    assert set(ran) == set(winners.items())
    return len(plans), len(ran)


@pytest.mark.parametrize("make", [resnet, llama])
def test_every_kernel_is_captured_and_takes_its_winner(make, tmp_path, monkeypatch):
    model, *inputs = make()
    assert_winners_are_used(model.to(DEVICE), inputs, tmp_path, monkeypatch)


def test_capture_changes_nothing_and_takes_meta_tensors():
    model, x = torch.nn.BatchNorm2d(8), torch.randn(4, 8, 5, 5, requires_grad=True)
    plans = schedulers.capture(model, x, force=True)
    assert [plan.fusion.name for plan in plans] == ["fused_batch_norm", "fused_batch_norm_backward"]
    assert (model.num_batches_tracked, model.running_mean.any(), model.weight.grad) == (0, False, None)
    again = schedulers.capture(model.to("meta"), x.to("meta"), force=True)
    assert [plan.subject.to_data() for plan in again] == [plan.subject.to_data() for plan in plans]


def test_capture_follows_graph_breaks():
    def function(x):
        y = x.softmax(1)
        torch._dynamo.graph_break()
        return y.sum(0)

    with torch.no_grad():
        plans = schedulers.capture(function, torch.empty(4, 6), force=True)
    assert [plan.fusion.name for plan in plans] == ["fused_softmax", "fused_sum"]


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


PLANS = """
import torch, schedulers

plans = schedulers.capture(torch.nn.LayerNorm(24), torch.empty(6, 24, requires_grad=True), force=True)
"""


def test_captured_plans_are_swept_compared_and_reported(tmp_path):
    (tmp_path / "model.py").write_text(PLANS)
    db = tmp_path / "db"
    run("sweep", "--plans", tmp_path / "model.py", "--db", db, "--no-peers")
    rows = read(db).rows
    assert ({r.status for r in rows}, len({r.workload.key for r in rows})) == ({"ok"}, 2)
    timed(read_plans(tmp_path / "model.py"), timings := tmp_path / "timings")  # the interpreter gives none
    page = tmp_path / "report.html"
    printed = run("compare", timings, "--json")
    run("report", timings, "--output", page)
    assert all("fused_layer_norm_backward" in text for text in (printed, page.read_text("utf-8")))


def test_it_starts_from_the_options_of_the_compile_or_of_enable():
    model, x = nn.Sequential(nn.Softmax(1)), randn(4, 6, grad=False)
    schedulers.enable(force=True, exclude=["0"])
    try:
        assert not schedulers.capture(model, x)
        assert len(schedulers.capture(model, x, exclude=[])) == 1
        assert len(schedulers.capture(torch.compile(model, **real()), x)) == 1
    finally:
        schedulers.disable()
