"""The workers' side, at tiny sizes. Eager torch stands in for both compilers."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves
from typer.testing import CliRunner

from shmoo.backend_bench.regions import measuring, tasks
from shmoo.backend_bench.regions.language import losses
from shmoo.backend_bench.regions.reference import exactly, in_float64
from shmoo.backend_bench.regions.results import CaseResult, Side
from shmoo.backend_bench.regions.stepping import compiled_case
from shmoo.backend_bench.regions.suite import CASES, GROUPS, REGIONS
from shmoo.backend_bench.worker import sharing
from shmoo.cli import app

FIRST_CASES = [f"{name}/{next(iter(region.sizes))}" for name, region in REGIONS.items()]


@pytest.fixture
def measure(monkeypatch):
    def run(name, fused=lambda function: function):
        monkeypatch.setattr(torch, "compile", lambda f, backend=None, **_: fused(f) if backend else f)
        case = {"name": name, "device": "cpu", "force": False, "gpu_lock": ""}
        tasks.build(**case)
        assert tasks.warm_up(**case) == []
        found = json.loads(json.dumps(tasks.measure(**case)))
        sides = {side: Side(**figures) for side, figures in found["sides"].items()}
        return CaseResult(name, same_mask=found["same_mask"], **sides)

    monkeypatch.setattr(sharing, "join", lambda _: None)
    yield run
    compiled_case.cache_clear()


@pytest.mark.parametrize("name", FIRST_CASES)
def test_bf16_is_near_float64_in_every_output_and_gradient(name, measure):
    result = measure(name)
    gradients = [key for key in result.stock.errors if key.startswith("gradient")]
    assert len(gradients) == sum(tensor.requires_grad for tensor in CASES[name].inputs("meta"))
    assert all(error < 0.06 for error in result.stock.errors.values()), result.stock.errors
    assert all(result.stock.errors[key] > 0 for key in ("output 0", *gradients))
    assert result.fused.errors == result.stock.errors
    assert result.same_mask is (True if "dropout" in name else None)
    assert not result.warnings


@pytest.mark.parametrize("name", FIRST_CASES)
def test_the_reference_never_leaves_float64(name):
    inputs = in_float64(CASES[name].inputs("cpu", tiny=True))
    outputs = exactly(CASES[name].function, torch.ones(()))(*inputs)
    first = outputs[0] if isinstance(outputs, tuple) else outputs
    assert first.dtype == torch.float64
    assert first.equal(first.float().double()) == name.startswith("mx_")  # it scales by powers of two


def test_every_case_has_a_real_size_and_every_loss_an_odd_and_an_even_vocabulary():
    assert all(case.inputs("meta")[0].numel() >= 1 << 20 for case in CASES.values())
    assert all({size[-1] % 2 for size in loss.sizes.values()} == {0, 1} for loss in GROUPS["losses"].values())


def test_the_output_layer_in_pieces_is_the_whole(monkeypatch):
    monkeypatch.setattr(losses, "EXACT_ROWS", 5)
    case = CASES["output_layer/qwen3_8k"]
    inputs = in_float64(case.inputs("cpu", tiny=True))
    inputs[-1][3] = losses.IGNORED
    whole, pieces = (exactly(function, None)(*inputs) for function in (case.function, case.region.reference))
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, inputs[:2])] for loss in (whole, pieces)))


@pytest.mark.parametrize(
    ("name", "passes"),
    [
        ("kl_divergence/gpt2", [2, 3]),
        ("fp8_tiles/deepseek_v3", [1.5]),
        ("add_rms_norm/llama_1b", [4, 4]),
        ("clipping/gpt2", [3]),
    ],
)
def test_the_limit_moves_each_tensor_as_often_as_it_must(name, passes, measure):
    measure(name)
    compiled = compiled_case(name, "cpu", False)
    size = sum(tensor.nbytes for tensor in compiled.inputs()[: None if "clipping" in name else 1])
    moved = measuring.moved_bytes(compiled, compiled.tangents())
    assert [each / size for each in moved] == pytest.approx(passes, abs=0.15)


def test_another_mask_is_noted_and_is_no_error(measure):
    def reseeded(function):
        return lambda *inputs: torch.manual_seed(5) and function(*inputs)

    result = measure("bias_dropout_add_layer_norm/bert_base", reseeded)
    assert result.warnings == ["dropout's mask is not stock's"]


def test_a_wrong_gradient_and_statistics_that_stand_still_are_noted(measure):
    def wrong(function):
        return lambda x, weight, bias, mean, variance: function(
            x, weight, 2 * bias - bias.detach(), mean.clone(), variance
        )

    warnings = measure("batch_norm_relu_pool/resnet50", wrong).warnings
    assert [warning.partition(" is ")[0] for warning in warnings] == [
        "the error of the output in mean",
        "the error of the gradient of bias",
    ]


@pytest.mark.parametrize(("name", "calls_a_set"), [("adaln/dit_xl", 2), ("add_rms_norm_fp8/llama_1b", 1)])
def test_a_time_is_of_one_forward_and_backward_among_sets_that_overflow_the_l2(
    name, calls_a_set, measure, monkeypatch
):
    def timer(calls):
        results = [call() for call in calls]
        assert len(results) == 4 * calls_a_set
        assert not tree_leaves(results[-1])[-1].equal(tree_leaves(results[-2])[-1])
        return SimpleNamespace(sample=lambda _: [9.0, 10.0, 50.0], round_seconds=lambda: 1e-5)

    measure(name)
    compiled = compiled_case(name, "cpu", False)
    card = SimpleNamespace(L2_cache_size=sum(tensor.nbytes for tensor in compiled.inputs()))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: card)
    monkeypatch.setattr(measuring, "timer_factory", lambda *_: timer)
    rounds = measuring.rounds_us(compiled, compiled.tangents())
    assert rounds == {side: [10 * calls_a_set] * 7 for side in ("stock", "fused", "limit")}


@pytest.mark.gpu
def test_cases_from_end_to_end():
    suite = "regions:bias_dropout_add_layer_norm/bert_base,add_rms_norm_fp8/llama_1b"
    result = CliRunner().invoke(app, ["bench", "--suite", suite, "--profile", "--json"])
    assert result.exit_code == 0, result.stderr
    for case in json.loads(result.stdout)["cases"]:
        assert not case["warnings"]
        assert min(case["speedup"], case["memory_ratio"]) > 0
        assert any(name.startswith("triton_") for name in case["stock"]["kernels_us"])
