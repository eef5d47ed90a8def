"""Cross-entropy of class probabilities, and of a linear layer in slabs."""

import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from heuristics import Device, slabs
from schedulers import functional
from tests.conftest import DEVICE
from tests.schedulers.support import assert_close, pinning, randn


def with_gradients(function, tensors, dy=None):
    leaves = [t.detach().requires_grad_() for t in tensors]
    loss = function(*leaves)
    return [
        loss,
        *torch.autograd.grad(loss, leaves, randn(*loss.shape, seed=9).to(loss.dtype) if dy is None else dy),
    ]


def assert_like_torch(ours, torchs, *tensors, dtype=None):
    found, expected = with_gradients(ours, tensors), with_gradients(torchs, [t.double() for t in tensors])
    assert [t.dtype for t in found] == [tensors[0].dtype, *(t.dtype for t in tensors)]
    for own, right in zip(found, expected, strict=True):
        assert_close(own, right, dtype or own.dtype)


@pytest.mark.parametrize(
    ("shape", "weighted", "options"),
    [
        ((5, 37), False, {}),
        ((3, 7, 2), True, {"reduction": "none", "label_smoothing": 0.2}),
        ((9,), True, {"reduction": "sum"}),
    ],
)
def test_probabilities_and_their_gradient(shape, weighted, options):
    weight = randn(shape[min(1, len(shape) - 1)], seed=2).abs() if weighted else None
    assert_like_torch(
        lambda x, p: functional.cross_entropy(x, p, weight, **options),
        lambda x, p: F.cross_entropy(x, p, weight if weight is None else weight.double(), **options),
        randn(*shape) * 3 + 1e4,
        randn(*shape, seed=1).abs(),
    )


def test_probabilities_have_every_derivative_and_can_be_mapped():
    x, p = randn(2, 3, 4, dtype=torch.float64), randn(2, 3, 4, dtype=torch.float64, seed=1).abs()
    found, expected = (
        [
            torch.vmap(f)(x, p),
            torch.func.jacrev(torch.func.grad(f, (0, 1)))(x[0], p[0]),
            torch.func.jvp(f, (x, p), (p, x)),
        ]
        for f in (functional.cross_entropy, F.cross_entropy)
    )
    torch.testing.assert_close(found, expected)


def test_probabilities_with_masked_and_missing_logits():
    x = torch.tensor([[0, -math.inf], [0, -math.inf], [-math.inf] * 2, [math.inf, 0], [1, 2]], device=DEVICE)
    p = torch.tensor([[1, 0], [0.5, 0.5], [1, 0], [0, 1], [0, 0]], device=DEVICE)
    for rows, reduction in [(5, "none"), (0, "mean"), (0, "sum")]:
        losses = [
            f(x[:rows], p[:rows], reduction=reduction) for f in (functional.cross_entropy, F.cross_entropy)
        ]
        torch.testing.assert_close(*losses, equal_nan=True)
    with pytest.raises(RuntimeError, match="ignore_index is not supported"):
        functional.cross_entropy(x, p, ignore_index=1)


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "wanted_rows", lambda layer, card: 5)


def layer(dtype=torch.float32):
    target = torch.arange(14, device=DEVICE).view(2, 7)
    return (
        randn(2, 7, 4, dtype=dtype),
        randn(19, 4, dtype=dtype, seed=1),
        randn(19, dtype=dtype, seed=2),
        target,
    )


def unfused(x, matrix, target, linear_bias=None, **options):
    loss = F.cross_entropy(F.linear(x, matrix, linear_bias).flatten(0, 1), target.flatten(), **options)
    return loss.view(target.shape) if loss.dim() else loss


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_linear_layers_loss_sees_only_slabs(reduction, small_slabs):
    *tensors, target = layer()
    weight, options = (
        randn(19, seed=3).abs(),
        {"reduction": reduction, "ignore_index": 3, "label_smoothing": 0.1},
    )
    with pinning() as used:
        assert_like_torch(
            lambda x, w, b: functional.linear_cross_entropy(
                x, w, target, linear_bias=b, weight=weight, **options
            ),
            lambda x, w, b: unfused(x, w, target, b, weight=weight.double(), **options),
            *tensors,
        )
    assert max(problem.keep_size * problem.reduce_size for problem, _ in used) == 5 * 19


def test_a_scaled_fp16_loss_twice_with_a_frozen_weight(small_slabs):
    x, matrix, _, target = layer(torch.float16)
    loss = functional.linear_cross_entropy(x.requires_grad_(), matrix, target)
    (expected,) = torch.autograd.grad(unfused(x.double(), matrix.double(), target), x)
    for scale in (1024.0, 1.0):
        (found,) = torch.autograd.grad(loss * scale, x, retain_graph=True)
        torch.testing.assert_close(found / scale, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("way", ["slabs", "whole", "probabilities"])
def test_under_autocast_the_loss_is_fp32_and_takes_a_gradient_scalers_scale(small_slabs, way, dtype):
    x, matrix, target = (
        randn(32, 4),
        randn(19, 32 if way == "whole" else 4, seed=1) / 4,
        torch.arange(32) % 19,
    )
    x = x.repeat(1, matrix.shape[1] // 4) / 4
    target = randn(32, 19, seed=2).softmax(1).to(dtype) if way == "probabilities" else target.to(DEVICE)

    def ours(x, matrix):
        with torch.autocast(DEVICE, dtype):
            return functional.linear_cross_entropy(x, matrix, target)

    def exact(x, matrix):
        logits = F.linear(x.to(dtype), matrix.to(dtype)).double()
        return F.cross_entropy(logits, target.double() if way == "probabilities" else target)

    scale = torch.tensor(2.0**16, device=DEVICE)
    loss, *gradients = with_gradients(ours, [x, matrix], scale)
    right, *expected = with_gradients(exact, [x, matrix], scale.double())
    torch.testing.assert_close(loss, right.float(), rtol=2e-5, atol=0)
    for found, wanted in zip(gradients, expected, strict=True):
        torch.testing.assert_close(found / scale, wanted / scale, rtol=2e-2, atol=1e-3)


def test_a_linear_layers_loss_compiles_and_may_ignore_every_row(small_slabs):
    x, matrix, _, target = layer()
    compiled = torch.compile(functional.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    assert_like_torch(lambda x, w: compiled(x, w, target), lambda x, w: unfused(x, w, target), x, matrix)
    loss, *gradients = with_gradients(lambda x, w: compiled(x, w, target * 0 - 100), [x, matrix])
    assert loss.isnan()
    assert not any(gradient.any() for gradient in gradients)


def test_few_rows_and_probabilities_take_whole_logits():
    x, matrix, _, target = layer()
    for rows, targets in [(x[:1, :2], target[:1, :2]), (x, randn(2, 7, 19).softmax(-1))]:
        assert_like_torch(
            lambda x, w, targets=targets: functional.linear_cross_entropy(x, w, targets),
            lambda x, w, targets=targets: F.cross_entropy(
                F.linear(x, w).flatten(0, 1), targets.flatten(0, 1)
            ),
            rows,
            matrix,
        )


def test_probabilities_of_the_wrong_shape_are_told_the_right_one():
    x, matrix, _, _ = layer()
    with pytest.raises(RuntimeError, match=r"probabilities, which need the shape \(19, 4\), not \(19, 3\)"):
        functional.cross_entropy(matrix, randn(19, 3))
    with pytest.raises(RuntimeError, match=r"need the shape \(2, 7, 19\), not \(2, 7\)"):
        functional.linear_cross_entropy(x, matrix, randn(2, 7))


def test_a_linear_layers_types_may_differ_only_under_autocast():
    x, matrix, bias, target = layer(torch.float32)
    with pytest.raises(RuntimeError, match=r"input and linear_weight .* torch\.float32 and torch\.bfloat16"):
        functional.linear_cross_entropy(x, matrix.bfloat16(), target)
    with pytest.raises(RuntimeError, match="input and linear_bias must have the same type"):
        functional.linear_cross_entropy(x, matrix, target, linear_bias=bias.half())
    with torch.autocast(DEVICE, torch.bfloat16):
        mixed, same = (functional.linear_cross_entropy(x, w, target) for w in (matrix.bfloat16(), matrix))
    assert mixed == same


def test_a_linear_layers_loss_names_bad_input():
    x, matrix, bias, target = layer()
    with pytest.raises(RuntimeError, match=r"not \(2, 7, 4\) and \(4, 19\)"):
        functional.linear_cross_entropy(x, matrix.T, target)
    with pytest.raises(RuntimeError, match="linear_bias must have shape"):
        functional.linear_cross_entropy(x, matrix, target, linear_bias=bias[1:])
    with pytest.raises(ValueError, match=r"a target of shape \(2, 7\)"):
        functional.linear_cross_entropy(x, matrix, target.flatten())
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(
            functional.linear_cross_entropy(x.requires_grad_(), matrix, target), x, create_graph=True
        )
    if DEVICE == "cpu":
        with pytest.raises(IndexError):
            functional.linear_cross_entropy(x, matrix, target + 6)


@pytest.mark.parametrize("rows", [1, 127, 3584, 3585, 7169, 100_001])
def test_slabs_cover_the_rows_evenly_and_start_at_whole_tiles(rows):
    bounds = slabs.slab_bounds(rows, 3584)
    lengths = [end - start for start, end in pairwise(bounds)]
    assert (bounds[0], bounds[-1], len(lengths)) == (0, rows, math.ceil(rows / 3584))
    assert max(lengths) <= min(3584, min(lengths) + 2 * slabs.TILE_ROWS)
    assert not any(start % slabs.TILE_ROWS for start in bounds[:-1])


@pytest.mark.parametrize("card", ["a100", "h100", "h200", "b200", "rtx4090"])
@pytest.mark.parametrize(("depth", "width"), [(64, 50_257), (768, 50_257), (2048, 151_936), (8192, 128_256)])
@pytest.mark.parametrize("gradient_itemsize", [2, 4])
def test_slabs_need_less_memory_than_whole_logits(card, depth, width, gradient_itemsize):
    layer, card = slabs.OutputLayer(0, depth, width, 2, 3, gradient_itemsize), Device.named(card)
    for rows in range(fewest := slabs.fewest_rows(layer, card), 3 * fewest, 97):
        roomy = slabs.slab_rows(layer._replace(rows=rows), card)
        for copies, most in [(2, slabs.wanted_rows(layer, card)), (1, roomy)]:
            longest = max(end - start for start, end in pairwise(slabs.slab_bounds(rows, most)))
            assert 4 * depth + max(2 * copies * longest, gradient_itemsize * depth) <= 2 * rows + 2 * depth
