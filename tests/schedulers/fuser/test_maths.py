"""Each op means in a region what it means in torch, at the edges of its types too."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from schedulers import fuser
from tests.conftest import DEVICE
from tests.schedulers.fuser.support import assert_all_taken, checked, fast, randn


def same_as_eager(function, *inputs, **limits):
    with fuser.report() as report:
        found = torch.compile(function, fullgraph=True, **fast())(*inputs)
    assert_close(found, function(*inputs), equal_nan=True, **limits)
    assert_all_taken(report.decisions)


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def test_special_values():
    def function(x):
        bounded = x.clamp(-1, 1) + x.relu().sign() + x.isinf() + x.isnan()
        return x.amax(1), x.argmax(1), x.min(1), x.softmax(1), x.logsumexp(1), x.var(1), bounded.sum(1)

    inf, nan = math.inf, math.nan
    same_as_eager(function, tensor([[nan, 6, 8], [-inf, -inf, 1], [-inf] * 3, [inf, 0, 1], [2, 2, 2]]))


def test_rounding_ops():
    def function(x):
        return [f(x).sum(1) for f in (torch.round, torch.floor, torch.ceil, torch.trunc, torch.Tensor.int)]

    same_as_eager(function, tensor([[0.5, 1.5, 2.5], [-0.5, -1.5, -2.7]]))


def test_a_cast_to_float64_inside_a_region_keeps_its_precision():
    def function(x, y):
        return x.double().sum(1).float(), y.sum(0, dtype=torch.float64).float()

    x = tensor([[1e8, 1, -1e8, 1]] * 2)
    same_as_eager(function, x, x.T.contiguous())


def test_a_cast_from_float64_rounds():
    same_as_eager(
        lambda x: (x - x.float()).sum(1), tensor([[1 + 1e-9] * 3], torch.float64), atol=0, rtol=1e-6
    )


def test_integers_that_become_floats_do_not_wrap():
    def function(x):
        real = x * 1.0
        return (real * real).sum(1)

    same_as_eager(function, tensor([[100_000, 3, 70_000]] * 2, torch.int32))


def test_integers_wrap_and_keep_their_low_bits():
    def function(small, large):
        chosen = torch.where(small > 100, large, 2**40 + 1)
        return (small + small).sum(1), (~small).amax(1), (-small).amin(1), chosen.sum(1), (large - 1).amax(1)

    same_as_eager(function, tensor([[200, 3, 0]] * 2, torch.uint8), tensor([[2**53 + 1, 5, -7]] * 2))


def test_operands_are_compared_in_their_common_type():
    def function(small, half, tenth, odd):
        found = (small == 300, small > -1, small.minimum(odd), half == tenth, half == odd)
        return [each.sum(1) for each in found]

    small, half = tensor([[44, 255, 0]] * 2, torch.uint8), tensor([[0.1, 256, 3]] * 2, torch.bfloat16)
    same_as_eager(function, small, half, tensor(0.1), tensor(257))


def test_truth_values():
    def function(x, y):
        return x.sum(1), (x + y).sum(1), (x * y).any(1), (x ^ y).all(1), x.amax(1)

    x, y = tensor([[True, False, True], [False] * 3]), tensor([[True, True, False], [True] * 3])
    same_as_eager(function, x, y)


def test_a_large_mean_does_not_cancel():
    x = randn(4, 512, grad=False) * 0.01 + 100
    same_as_eager(lambda x: torch.var_mean(x, 1), x, rtol=1e-2, atol=0)


def test_the_softmax_that_inductor_spells_on_a_gpu():
    def function(x):
        peak, total = torch.ops.prims.prepare_softmax_online(x * 2, 1)
        return (x * 2 - peak).exp() / total

    same_as_eager(function, randn(3, 37, grad=False))


def test_cross_entropy_with_ignored_labels_weights_and_smoothing():
    def function(x, labels, weight):
        return F.cross_entropy(x, labels), F.cross_entropy(x, labels, weight, label_smoothing=0.1)

    assert_all_taken(checked(function, randn(4, 11), tensor([3, -100, 10, 0]), randn(11, grad=False).abs()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_gradient_of_a_maximum_in_16_bits(dtype):
    inputs = randn(16, 9, dtype=dtype), randn(9, dtype=dtype)
    assert_all_taken(checked(lambda x, w: (x * w).amax(1), *inputs, tolerance=2e-2))


@pytest.mark.parametrize(
    ("function", "grad"),
    [
        (lambda x: x.sigmoid().amax(1), True),
        (lambda x: x.sigmoid().max(), True),
        (lambda x: x.sigmoid().norm(math.inf, 1), True),
        (lambda x: (t := x.sigmoid()) >= t.max(1, True).values, False),
    ],
)
def test_what_is_compared_with_its_own_maximum_equals_it_somewhere(function, grad):
    """A sigmoid that differed from Inductor's in its last bit would equal the maximum nowhere."""
    assert_all_taken(checked(function, randn(40, 9, grad=grad)))


def test_a_maximum_that_is_not_compared_takes_in_its_producers():
    (decision,) = checked(lambda x: x.sigmoid().amax(1), randn(5, 9, grad=False))
    assert decision.fused == ("sigmoid",)
