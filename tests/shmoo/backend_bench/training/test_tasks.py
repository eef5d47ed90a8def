"""The workers' side, on a tiny model."""

import json
from dataclasses import asdict

import pytest
import torch
from typer.testing import CliRunner

from schedulers import fuser, torch_internals
from shmoo.backend_bench.training import fine_tuning, models, tasks, trainer
from shmoo.backend_bench.training.recipe import BATCHES, FINE_TUNED, Recipe
from shmoo.backend_bench.worker import sharing
from shmoo.cli import app

MODEL_FILE = """
import torch
from torch import nn

def make_model():
    norm = nn.BatchNorm2d(8)
    nn.init.zeros_(norm.weight)
    return nn.Sequential(nn.Conv2d(3, 8, 1), norm, nn.SiLU(), nn.Dropout(0.5), nn.Conv2d(8, 4, 4))

def make_inputs(batch):
    return torch.randn(batch, 3, 4, 4)
"""


def recipe_of(folder, text):
    (folder / "own.py").write_text(text)
    return Recipe(str(folder / "own.py"), 4, force=True, steps=6, device="cpu")


@pytest.fixture
def runs(monkeypatch, tmp_path):
    """Eager torch stands in for both compilers, and notes whose graph runs."""
    ran = []

    def noting(name):
        return lambda module, _, **options: lambda *inputs: ran.append((name, options)) or module(*inputs)

    monkeypatch.setattr(torch_internals, "inductor", lambda *_: noting("stock"))
    monkeypatch.setattr(fuser, "backend", noting("fused"))
    monkeypatch.setattr(sharing, "join", lambda _: sharing.GpuLock(tmp_path / "lock"))
    yield ran
    torch.compiler.reset()


@pytest.mark.parametrize("side", ["stock", "fused"])
def test_a_side_follows_the_reference(side, runs, tmp_path):
    path, recipe = str(tmp_path / "reference.pt"), asdict(recipe_of(tmp_path, MODEL_FILE))
    losses = tasks.reference(recipe, path)
    assert torch.load(path)["gradients"][:24].all()  # which the zero gain would have hidden

    tasks.build(recipe, side, "")
    assert not runs
    found = json.loads(json.dumps(tasks.warm_up(alone=False)))
    assert runs == [(side, {"options": {"schedulers.force": True}} if side == "fused" else {})] * 7
    assert found["losses"] == pytest.approx(losses, rel=0.01)
    assert losses[trainer.BATCHES] < 0.97 * losses[0]

    errors = tasks.errors(path)
    assert list(errors) == ["gradients", "statistics"]
    assert all(0 < error < 0.01 for error in errors.values())
    assert (tasks.capture(), tasks.step_ms(), tasks.kernel_ms()) == (None, None, {})


def test_a_lack_of_memory_fails_only_a_side_that_runs_alone(runs, tmp_path):
    text = MODEL_FILE + "def loss(outputs):\n    return outputs.sum()"
    tasks.build(asdict(recipe_of(tmp_path, text)), "stock", "")

    def crowded(*_):
        raise torch.OutOfMemoryError

    tasks._side.trainer.forward = crowded
    assert tasks.warm_up(alone=False) is None
    with pytest.raises(torch.OutOfMemoryError):
        tasks.warm_up(alone=True)


def test_a_sample_has_the_same_elements_each_time_and_misses_no_nan(monkeypatch):
    monkeypatch.setattr(trainer, "MOST_CHECKED", 10)
    vector = torch.arange(1000.0)
    assert len(trainer._sample(vector)) == 10
    assert trainer._sample(-vector).equal(-trainer._sample(vector))
    assert trainer._sample(1 / vector).isnan().all()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("def make_model(:", "own.py failed with SyntaxError"),
        ("import sys; sys.exit(2)", "own.py failed with SystemExit"),
        ("model = 1", "defines no function make_model"),
        (MODEL_FILE + "del make_inputs", "defines no function make_inputs"),
        (MODEL_FILE + "make_model = lambda: 3", "must return a torch.nn.Module, not int"),
        (MODEL_FILE + "make_model = nn.ReLU", "no parameter to train"),
        (MODEL_FILE + "make_inputs = lambda: 3", "make_inputs in .* failed with TypeError"),
        (MODEL_FILE + "make_inputs = lambda batch: {}", "but its dict has none"),
        (MODEL_FILE + "make_labels = len", "needs loss.outputs, labels. too"),
        (MODEL_FILE + "make_labels = loss = len", "make_labels in .* but its int has none"),
        (MODEL_FILE + "make_labels = abs; loss = lambda outputs: 0", "loss in .* failed with TypeError"),
        (MODEL_FILE + "loss = lambda outputs: outputs", "a tensor of one element"),
    ],
)
def test_a_wrong_model_file_is_named(text, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        trainer.Trainer(recipe_of(tmp_path, text), mixed=False).step()


KEYWORDS_FILE = """
import torch
from torch import nn

class Model(nn.Linear):
    def forward(self, x, *, extra, power):
        return {"logits": super().forward(x + extra["shifts"][0]) ** power}

def make_model():
    return Model(3, 5)

def make_inputs(batch):
    return torch.randn(batch, 3), {"extra": {"shifts": [torch.randn(3)]}, "power": 2}

def make_labels(inputs):
    return inputs[0].argmax(-1)

def loss(outputs, labels):
    return nn.functional.cross_entropy(outputs["logits"], labels)
"""


def test_keywords_and_labels_reach_the_model_and_its_loss_in_one_graph(tmp_path):
    trainable, graphs = models.trainable_of(recipe_of(tmp_path, KEYWORDS_FILE)), []
    compiled = torch.compile(trainable.forward, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    for _ in range(2):
        x, shift, labels = trainable.data()
        logits = torch.nn.functional.linear(x + shift, *trainable.model.parameters()) ** 2
        expected = torch.nn.functional.cross_entropy(logits, x.argmax(-1))
        torch.testing.assert_close(compiled(x, shift, labels), expected)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("returned", "expected"),
    [("{'logits': y, 'loss': y.sum()}", 12), ("y.sum(), y", 12), ("[x.long(), y]", 9)],
)
def test_a_model_may_work_out_its_own_loss(returned, expected, tmp_path):
    text = f"""
import torch
class make_model(torch.nn.PReLU):
    def forward(self, x):
        y = super().forward(x)
        return {returned}
make_inputs = lambda batch: dict(x=torch.full((batch,), 3.0))
"""
    trainable = models.trainable_of(recipe_of(tmp_path, text))
    assert torch.compile(trainable.forward, backend="eager", fullgraph=True)(*trainable.data()) == expected


def test_batches_that_change_their_shape_are_refused(tmp_path):
    text = MODEL_FILE + "sizes = [1, 4]\nmake_inputs = lambda batch: torch.randn(sizes.pop(), 3, 4, 4)"
    with pytest.raises(ValueError, match="may differ only in their tensors' values"):
        trainer.Trainer(recipe_of(tmp_path, text), mixed=False).losses()


@pytest.mark.parametrize("name", FINE_TUNED)
def test_a_language_model_learns_with_clipped_gradients_and_starts_again(name, monkeypatch):
    pytest.importorskip("transformers")
    built = fine_tuning._built
    small = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
    monkeypatch.setattr(fine_tuning, "LAYERS", 1)
    monkeypatch.setattr(fine_tuning, "_built", lambda *what, **sizes: built(*what, **sizes | small))
    monkeypatch.setattr(trainer, "MAX_NORM", 0.001)
    own = trainer.Trainer(Recipe(name, 2, dtype="bfloat16", tokens=8, steps=5, device="cpu"), mixed=False)
    losses = own.losses()
    assert losses[trainer.BATCHES] < losses[0]
    assert own.first_step()["gradients"].norm() == pytest.approx(0.001, rel=1e-3)
    assert own.losses() == losses


def test_a_model_file_may_be_saved_by_windows(tmp_path):
    (tmp_path / "OWN.PY").write_text(MODEL_FILE, "utf-8-sig", newline="\r\n")
    assert models.trainable_of(Recipe(str(tmp_path / "OWN.PY"), 5)).data()[0].shape == (5, 3, 4, 4)


def test_a_missing_model_file_is_named():
    with pytest.raises(ValueError, match=r"from missing\.py: there is no such file"):
        models.trainable_of(Recipe("missing.py", 1))


@pytest.mark.parametrize("name", [name for name in BATCHES if name not in FINE_TUNED])
def test_an_architecture_takes_its_own_data(name, monkeypatch):
    is_language = name in ("gpt2", "llama", "bert")
    pytest.importorskip("transformers" if is_language else "diffusers")
    monkeypatch.setattr(models, "LAYERS", 1)
    with torch.device("cpu" if is_language else "meta"):  # a language model reads its mask's values
        trainable = models.trainable_of(Recipe(name, 2, image_size=32, tokens=5))
        outputs, loss = trainable.run(trainable.model, *trainable.data())
    expected = {"autoencoder": (2, 3), "unet": (2, 4), "dit": (2, 4)}.get(name, (2, 5))
    assert (outputs.shape[:2], loss.shape, loss.requires_grad) == (expected, (), True)


@pytest.mark.gpu
def test_a_small_model_from_end_to_end():
    arguments = "bench --model test_resnet --batch 32 --image-size 64 --profile --json"
    result = CliRunner().invoke(app, arguments.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    (model,) = json.loads(result.stdout)["models"]
    assert any(decision["taken"] for decision in model["decisions"])
    assert min(model["speedup"], model["speedup_without_graphs"], model["memory_ratio"]) > 0
    assert model["fused"]["shares"]["ours"] > 0 == model["stock"]["shares"]["ours"]
    for name, error in model["fused"]["errors"].items():
        assert error <= 2 * model["stock"]["errors"][name]
