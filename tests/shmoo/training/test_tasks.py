"""The workers' side, on a tiny model."""

import json
from dataclasses import asdict

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from schedulers import torch_internals
from schedulers.ops import operator
from shmoo.cli import app
from shmoo.training import tasks, trainer
from shmoo.training.recipe import Recipe
from tests.conftest import HAS_GPU

RECIPE = asdict(Recipe("resnet50", 4, force=True, steps=6, device="cpu"))
interpreted = pytest.mark.skipif(HAS_GPU, reason="it needs Triton's interpreter")


@pytest.fixture
def launches(monkeypatch):
    def tiny(*_):
        norm = nn.BatchNorm2d(8)
        nn.init.zeros_(norm.weight)
        model = nn.Sequential(nn.Conv2d(3, 8, 1), norm, nn.SiLU(), nn.Conv2d(8, 4, 4), nn.Flatten())
        model.num_classes = 4
        return model, (3, 4, 4)

    launched, launch = [], operator.Scheduled.run
    monkeypatch.setattr(trainer, "build_model", tiny)
    monkeypatch.setattr(torch_internals, "inductor", lambda *_: lambda module, _: module)
    monkeypatch.setattr(operator.Scheduled, "run", lambda *a: launched.append(1) or launch(*a))
    yield launched
    torch.compiler.reset()


@interpreted
@pytest.mark.parametrize("side", ["stock", "fused"])
def test_a_side_follows_the_reference(side, launches, tmp_path):
    path = str(tmp_path / "reference.pt")
    tasks.load(RECIPE)
    reference = tasks.reference(path)
    assert torch.load(path)["gradients"][:24].all()  # which the zero gain would have hidden

    decisions = json.loads(json.dumps(tasks.build(RECIPE, side)))
    assert [d["fused"] for d in decisions] == [["silu"]] * (side == "fused")
    assert not launches
    tasks.warm_up()
    assert len(launches) == 2 * (side == "fused")

    found = tasks.train(path)
    assert list(found["errors"]) == ["outputs", "gradients", "statistics"]
    assert all(0 < error < 0.01 for error in found["errors"].values())
    assert found["losses"] == pytest.approx(reference["losses"], abs=0.005)
    assert abs(found["losses"][trainer.BATCHES] - found["losses"][0]) > 0.005
    assert (found["peak_bytes"], tasks.step_ms(1), tasks.kernel_ms()) == (None, None, {})


@interpreted
@pytest.mark.parametrize("force", [True, False])
def test_kernels_are_built_ahead_only_if_some_are_taken(force, launches):
    tasks.build_kernels(RECIPE | {"force": force})
    assert len(launches) == 2 * force


@pytest.mark.gpu
def test_a_small_model_from_end_to_end():
    arguments = "bench --model test_resnet --batch 32 --image-size 64 --profile --json"
    result = CliRunner().invoke(app, arguments.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    (model,) = json.loads(result.stdout)["models"]
    assert all(decision["taken"] for decision in model["decisions"])
    assert min(model["speedup"], model["memory_ratio"]) > 0
    assert any("batch_norm_backward" in name for name in model["fused"]["kernels_ms"])
    for name, error in model["fused"]["errors"].items():
        assert error <= 2 * model["stock"]["errors"][name]
