"""The parent's side: order, failures and output."""

import json

import pytest
from typer.testing import CliRunner

from shmoo.backend_bench import runner, sides
from shmoo.backend_bench.training import benchmark
from shmoo.backend_bench.training.recipe import Recipe, recipes
from shmoo.cli import app


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark, "TASKS", "tests.shmoo.backend_bench.training.fake_tasks")
    monkeypatch.setattr(runner, "discover_devices", lambda _: ["0"])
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
    assert (fast["fused"]["kernels_ms"], even["fused"]["kernels_ms"]) == (
        {"a_kernel": 1.5, "triton_poi_0": 0.5},
        {},
    )
    assert fast["fused"]["shares"] == {"ours": 0.75, "inductor": 0.25, "libraries": 0}
    assert (fast["speedup_without_graphs"], fast["compile_ratio"], fast["failure"]) == (2, 1.25, None)
    assert crashing["failure"].startswith("fused, build: the process exited with code 3")
    for line in (
        "on a fake card: 4.000× stock",
        "losses were at most 0.2500 apart",
        "2 taken: batch_norm + relu",
        "mean of 2 of 3 models: 2.000×",
        "1.414× stock torch.compile without CUDA graphs, and 1.000× at worst",
        "4.000     2.000     1.020     1.250     1.500",
    ):
        assert " ".join(line.split()) in " ".join(result.stderr.split())

    lines = log.read_text().splitlines()
    assert set(lines[1::2]) == {"end"}  # so no two overlapped
    turns = ["stock", "fused", "fused", "stock"] * benchmark.MORE_ROUNDS
    usual, more = turns[: 2 * sides.ROUNDS], turns[: 2 * benchmark.MORE_ROUNDS]
    order = {"fast": usual + usual, "even": usual + more + usual}  # only the second's time drifts
    timed = [f"start time {model} {side}" for model, own in order.items() for side in own]
    assert lines[::2] == timed


def test_a_step_that_cannot_be_captured_keeps_its_time_without_graphs(log):
    result = CliRunner().invoke(app, ["bench", "--model", "syncing", "--no-check", "--json"])
    assert result.exit_code == 1
    (model,) = json.loads(result.stdout)["models"]
    assert (model["speedup"], model["speedup_without_graphs"], model["reference_losses"]) == (None, 1.5, [])
    assert "syncing failed in stock, capture: RuntimeError: operation not permitted" in result.stderr


def test_each_model_has_its_own_batch_and_type_unless_they_are_given():
    chosen = recipes("llama,standard,own.py", None, None)
    assert len(chosen) == 13
    assert [(r.model, r.batch, r.dtype) for r in (chosen[0], chosen[1], chosen[-1])] == [
        ("llama", 8, "bfloat16"),
        ("resnet50", 128, "float16"),
        ("own.py", 128, "bfloat16"),
    ]
    assert {(r.batch, r.dtype) for r in recipes("standard", 2, "float16")} == {(2, "float16")}


@pytest.mark.parametrize(
    ("kernel", "owner"),
    [
        ("batch_norm_backward_kernel", "ours"),
        ("triton_poi_fused_my_kernel", "inductor"),
        ("sm90_xmma_fprop_implicit_gemm_execute_kernel", "libraries"),
        ("void at::native::reduce_kernel<512, 1>(at::native::ReduceOp<float>)", "libraries"),
        ("Memset (Device)", "libraries"),
    ],
)
def test_a_kernel_is_known_by_its_name(kernel, owner):
    assert sides.owner(kernel) == owner


def test_a_compile_that_hangs_ends_within_the_budget(log, monkeypatch):
    monkeypatch.setattr(runner, "COMPILING_SHARE", 0.002)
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
        ("--model llama --tokens 0", "tokens must be at least 1"),
        ("--suite regions --no-check", "only to a training step"),
        ("--layers", "needs --model"),
        ("--layers --model resnet50 --suite timm", "only one of"),
        ("--profile", "only to a training step"),
    ],
)
def test_bad_input_is_named(arguments, cause, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(ValueError, match=cause):
        CliRunner().invoke(app, ["bench", *arguments.split()], catch_exceptions=False)
