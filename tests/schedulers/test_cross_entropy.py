"""Cross-entropy against torch's in float64."""

import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from schedulers import functional
from tests.conftest import DEVICE, HAS_GPU
from tests.schedulers.support import assert_close, pinning, randn
from tests.schedulers.test_operators import Recorded, autocast


def batch(*shape, dtype=torch.float32):
    """Logits, targets of which the second is ignored, and class weights."""
    classes, rows = (shape[1], (shape[0], *shape[2:])) if len(shape) > 1 else (shape[0], ())
    target = torch.randint(classes, rows, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    target.view(-1)[1:2] = -100
    return randn(*shape, dtype=dtype) * 3, target, randn(classes, seed=1).abs()


def step(op, x, *arguments, **options):
    x = x.detach().requires_grad_()
    loss = op(x, *arguments, **options)
    dy = randn(*loss.shape, dtype=torch.bfloat16, seed=2).to(loss.dtype)
    return loss.detach(), *torch.autograd.grad(loss, x, dy)


def check(x, target, weight=None, op=functional.cross_entropy, **options):
    results = step(op, x, target, weight, **options)
    weight = None if weight is None else weight.double()
    expected = step(F.cross_entropy, x.double().contiguous(), target.long(), weight, **options)
    for result, reference in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (reference.shape, x.dtype)
        assert_close(result, reference)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("shape", [(7,), (5, 11), (3, 1), (1, 4), (2, 5, 3, 4)], ids=str)
def test_every_option(shape, reduction):
    x, target, weights = batch(*shape)
    for weight, smoothing in [(None, 0.0), (weights, 0.0), (None, 0.1), (weights, 0.3)]:
        check(x, target, weight, reduction=reduction, label_smoothing=smoothing)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_types_and_strides(dtype):
    x, target, weight = batch(4, 6, 10, dtype=dtype)
    for view in (x.transpose(1, 2).contiguous().transpose(1, 2), x[:1].expand_as(x)):
        check(view[..., 1::2], target[:, 1::2], weight.repeat(2)[::2], label_smoothing=0.2)
    check(x[..., 0], target[:, 0].byte(), ignore_index=int(target[0, 0]))


@pytest.mark.parametrize("pins", [{}, {"grid_splits": 2}, {"entrances": 2}], ids=str)
def test_long_rows_of_an_odd_width(pins):
    with pinning(**pins) as picked:
        check(*batch(9, 4099, dtype=torch.bfloat16)[:2], label_smoothing=0.1)
    assert [params.peeled for problem, params in picked if problem.op == "cross_entropy"] == [True]


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_large_and_masked_logits_lose_no_accuracy(smoothing):
    x, target = randn(8, 6), torch.zeros(8, dtype=torch.int64, device=DEVICE)
    x[0], x[1], x[2] = x[0] + 1e5, x[1] - 1e5, -1e9
    x[3, 0], x[4, 0], x[5, 1:], x[6, 2] = -1e9, -math.inf, -math.inf, math.inf
    x[7], x[7, 1] = -1e4, 0
    options = {"reduction": "none", "label_smoothing": smoothing}
    results = step(functional.cross_entropy, x, target, **options)
    expected = step(F.cross_entropy, x.double(), target, **options)
    torch.testing.assert_close(results, [e.float() for e in expected], rtol=1e-5, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_no_rows_or_only_ignored_ones(reduction):
    x, target, _ = batch(3, 5)
    check(x[:0], target[:0], reduction=reduction)
    check(x, torch.full_like(target, -100), reduction=reduction)


@pytest.mark.parametrize("smoothing", [0.1, 1.0])
@pytest.mark.parametrize("weights", [[0, 0, 1, 2], [1, -1, 1, 2], [-1, 1, 1, 2]], ids=str)
def test_a_smoothed_mean_of_targets_whose_weights_add_up_to_zero(weights, smoothing):
    x, target, weight = randn(2, 4), torch.arange(2, device=DEVICE), randn(4).new_tensor(weights)
    loss = functional.cross_entropy(x, target, weight, label_smoothing=smoothing)
    expected = F.cross_entropy(x, target, weight, label_smoothing=smoothing)
    torch.testing.assert_close(loss, expected, equal_nan=True)


def test_it_copies_no_logits_and_saves_one_number_a_row():
    (x, target, weight), saved = batch(6, 40, dtype=torch.bfloat16), []
    saving = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with saving, Recorded() as mode:
        functional.cross_entropy(x.requires_grad_(), target, weight, label_smoothing=0.1)
    assert {op.namespace for op, _ in mode.calls if not op.is_view} == {"schedulers"}
    given = {t.data_ptr() for t in (x, target, weight)}
    assert [t.numel() for t in saved if t.data_ptr() not in given] == [6, 1]


@pytest.mark.skipif(HAS_GPU, reason="a device-side assert ends the CUDA context")
@pytest.mark.parametrize("place", [-1, 5, 2**32 + 1])
def test_a_target_out_of_range_is_an_index_error(place):
    x, target, weight = batch(3, 5)
    target[2] = place
    with pytest.raises(IndexError, match="out of bounds"):
        functional.cross_entropy(x, target, weight)


@pytest.mark.gpu
@pytest.mark.parametrize("place", [-1, 2**40])
def test_a_target_out_of_range_is_a_device_side_assert(place):
    script = f"""
import torch
from schedulers import functional
x = torch.randn(2, 5, device="cuda")
for last in (4, {place}):
    print("finite:", functional.cross_entropy(x, torch.tensor([0, last], device="cuda")).isfinite().item())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert (result.stdout.count("finite:"), result.stdout.count("finite: True")) == (1, 1)
    assert "device-side assert" in result.stderr
    assert "index out of bounds" in result.stdout + result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2048, 50_257), (256, 151_936), (65_536, 10), (8, 21, 129, 129)], ids=str)
def test_sizes_of_real_models(shape):
    x, target, weight = batch(*shape, dtype=torch.bfloat16)
    check(x, target, reduction="none")
    check(x, target, reduction="sum")
    check(x.float(), target, weight, label_smoothing=0.1)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda x, t: {"target": t.float()}, RuntimeError, "target has type torch.float32"),
        (lambda x, t: {"target": t[:2]}, ValueError, r"target of shape \(3,\)"),
        (lambda x, t: {"target": t[:, None]}, RuntimeError, r"target of shape \(3,\)"),
        (lambda x, t: {"input": x.long()}, RuntimeError, "int64"),
        (lambda x, t: {"input": x[:, :0]}, IndexError, "no classes"),
        (lambda x, t: {"weight": x[0, :4]}, RuntimeError, "one for each class"),
        (lambda x, t: {"weight": x[0].requires_grad_()}, RuntimeError, "not differentiable"),
        (lambda x, t: {"reduction": "batchmean"}, ValueError, "reduction"),
        (lambda x, t: {"label_smoothing": 1.5}, RuntimeError, "between 0.0 and 1.0"),
        (lambda x, t: {"ignore_index": None}, TypeError, "ignore_index"),
    ],
)
def test_bad_input_names_its_cause(change, error, cause):
    x, target, _ = batch(3, 5)
    with pytest.raises(error, match=cause):
        functional.cross_entropy(**{"input": x, "target": target} | change(x, target))


@pytest.mark.parametrize("options", [{"reduce": False}, {"size_average": False}], ids=str)
def test_the_older_spelling_of_a_reduction(options):
    with pytest.warns(UserWarning, match="deprecated"):
        check(*batch(3, 5), **options)


def test_autocast_gives_fp32_with_no_cast():
    with FakeTensorMode():
        x, target = torch.empty(3, 5, device="cuda").half(), torch.empty(3, device="cuda").long()
        with autocast(), Recorded() as mode:
            assert functional.cross_entropy(x, target).dtype == torch.float32
    assert [op.namespace for op, _ in mode.calls if op.namespace != "prim"] == ["schedulers"]


def smoothed(op):
    return lambda x, target, weight: op(x, target, weight, ignore_index=-100, label_smoothing=0.1)


def test_one_graph_serves_every_size():
    torch.compiler.reset()
    backend = "inductor" if HAS_GPU else "aot_eager"
    compiled = torch.compile(functional.cross_entropy, fullgraph=True, dynamic=True, backend=backend)
    for shape in ((3, 5), (4, 7)):
        with torch._dynamo.config.patch(error_on_recompile=shape != (3, 5)):
            check(*batch(*shape), op=compiled, label_smoothing=0.1, ignore_index=-100)


def test_an_exported_program_runs_on_other_sizes():
    class Loss(torch.nn.Module):
        def forward(self, x, target, weight):
            return smoothed(functional.cross_entropy)(x, target, weight)

    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(Loss(), batch(3, 5), dynamic_shapes=(rows, rows, None))
    assert torch.ops.schedulers.cross_entropy.default in [node.target for node in program.graph.nodes]
    assert_close(program.module()(*batch(6, 5)), smoothed(F.cross_entropy)(*batch(6, 5)))


def test_higher_derivatives_forward_mode_and_vmap():
    x, target, weight = batch(2, 4, 3, dtype=torch.float64)

    def derivatives(op):
        def loss(x, target=target):
            return smoothed(op)(x, target, weight.double())

        leaf = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(loss(leaf) ** 2, leaf, create_graph=True)
        (second,) = torch.autograd.grad(first.square().sum(), leaf)
        return second, torch.func.jvp(loss, (x,), (x.cos(),))

    torch.testing.assert_close(derivatives(functional.cross_entropy), derivatives(F.cross_entropy))
    ours, torchs = (
        torch.func.grad_and_value(smoothed(op)) for op in (functional.cross_entropy, F.cross_entropy)
    )
    x, weight = x.transpose(1, 2), weight.double()
    each = [torchs(*sample, weight) for sample in zip(x, target, strict=True)]
    mapped = torch.vmap(ours, (0, 0, None))(x, target, weight)
    torch.testing.assert_close(list(mapped), [torch.stack(part) for part in zip(*each, strict=True)])
