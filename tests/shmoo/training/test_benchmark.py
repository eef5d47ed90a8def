"""The parent's side: order, failures and output."""

import json

import pytest
from typer.testing import CliRunner

from shmoo.cli import app
from shmoo.training import benchmark
from shmoo.training.recipe import Recipe


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark, "TASKS", "tests.shmoo.training.fake_tasks")
    monkeypatch.setattr(benchmark, "discover_devices", lambda _: ["0"])
    monkeypatch.setenv("TRAINING_LOG", str(tmp_path / "log"))
    return tmp_path / "log"


def test_models_are_timed_in_turns_once_all_are_ready_and_a_crash_loses_only_its_own(log):
    result = CliRunner().invoke(app, ["bench", "--model", "fast,crashing, even", "--json", "--profile"])
    assert result.exit_code == 1
    document = json.loads(result.stdout)
    fast, crashing, even = document["models"]
    assert document["geomean_speedup"] == pytest.approx(2)
    assert (fast["speedup"], fast["memory_ratio"], fast["batch"]) == (4, 1.02, 128)
    assert (fast["stock"]["loss_gap"], fast["fused"]["loss_gap"], even["fused"]["loss_gap"]) == (
        0.25,
        0.5,
        None,
    )
    assert (fast["fused"]["kernels_ms"], even["fused"]["kernels_ms"]) == ({"a_kernel": 1.5}, {})
    assert crashing["failure"].startswith("fused, build: the process exited with code 3")
    for line in (
        "on a fake card: 4.000× stock",
        "2 taken: batch_norm + relu",
        "mean of 2 of 3 models: 2.000×",
    ):
        assert line in result.stderr

    lines = log.read_text().splitlines()
    assert set(lines[1::2]) == {"end"}  # so no two overlapped
    turns = ["stock", "fused", "fused", "stock"] * benchmark.ROUNDS
    timed = [
        f"start time {model} {side}" for model in ("fast", "even") for side in turns[: 2 * benchmark.ROUNDS]
    ]
    assert lines[::2][-len(timed) :] == timed


def test_a_compile_that_hangs_ends_within_the_budget(log, monkeypatch):
    monkeypatch.setattr(benchmark, "COMPILING_SHARE", 0.002)
    (result,) = benchmark.run([Recipe("hanging", 2)], print, budget=1000)
    assert "no answer within" in result.failure or "budget ran out" in result.failure
    assert result.speedup is None


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--model resnet50", "needs a GPU"),
        ("--model resnet50 --suite timm", "--suite does not apply"),
        ("--model resnet50 --direction forward", "--direction does not apply"),
        ("--model resnet50 --dtype float32", "autocast to float16 or bfloat16"),
        ("--model resnet50 --batch 0", "batch must be at least 1"),
        ("--model resnet50 --image-size 0", "image size must be at least 1"),
        ("--model resnet50 --budget 0", "budget must be a positive"),
        ("--model resnet50,", "name is empty"),
        ("--layers", "needs --model"),
        ("--layers --model resnet50 --suite timm", "only one of"),
        ("--profile", "only to a training step"),
    ],
)
def test_bad_input_is_named(arguments, cause, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(ValueError, match=cause):
        CliRunner().invoke(app, ["bench", *arguments.split()], catch_exceptions=False)
