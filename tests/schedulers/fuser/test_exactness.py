"""Regions keep torch's types and its infinities, whatever the fusion's rewrites make of them."""

from math import inf

import pytest
import torch
import torch.nn.functional as F

from tests.conftest import DEVICE
from tests.schedulers.fuser.support import assert_all_taken, checked, randn
from tests.schedulers.fuser.test_maths import same_as_eager, tensor


def test_a_softmax_of_one_hot_rows():
    def function(x, y):
        return -((F.one_hot(y, 50).float() * 5).softmax(-1) * x.log_softmax(-1)).sum(-1)

    assert_all_taken(checked(function, randn(4, 50), tensor([3, 0, 49, 7])))


def test_a_logsumexp_of_two_stacked_tensors():
    def function(p, q):
        return torch.stack([p.log_softmax(-1), q.log_softmax(-1)]).logsumexp(0)

    assert any(decision.taken for decision in checked(function, randn(4, 9), randn(4, 9)))


def test_fp32_maths_stays_fp32_beside_fp64():
    def function(x, wide, tenth):
        terms = [
            (x > 0.1).double(),
            (x > tenth).double(),
            ((x + 1e8) - 1e8) * wide,
            (x * tenth).double(),
            torch.where(x > 0, 0.1, 0.2) * wide,
            torch.full_like(x, 0.3) * wide,
            (wide / 3).float() * 7 + wide,
            (x.long() + 1) / 3 * wide,
        ]
        return [term.amax(-1) for term in terms], (x > 0.1).double().mean(-1)

    x = torch.full((3, 8), 0.1, device=DEVICE)
    same_as_eager(
        function,
        x,
        x.double() * 0 + 1,
        tensor(0.1, torch.float64),
        rtol=1e-9 if DEVICE == "cpu" else 3e-7,
        atol=0,
    )


def test_fp64_maths_takes_integers_and_constants_whole():
    def function(k, wide):
        return [
            term.amax(1)
            for term in (
                k * wide,
                torch.add(wide, k, alpha=0.1),
                k.double() / 3,
                wide.var(1, keepdim=True) + k,
            )
        ]

    same_as_eager(
        function, tensor([[2**40 + 1, 3]] * 2), tensor([[0.1, 0.7]] * 2, torch.float64), rtol=1e-15, atol=0
    )


def test_powers_of_integers():
    def function(k, small):
        return [term.sum(-1) for term in (k**k, 3**k, k**35, k ** (k - 12), small**small, small**k)]

    k = torch.full((2, 16), 11, device=DEVICE)
    same_as_eager(function, k, k.to(torch.int8))


def test_integers_are_promoted_before_the_first_step_of_an_op():
    def function(x, small, large):
        terms = (
            small**2.0,
            torch.add(x, small, alpha=100),
            torch.sub(large, small, alpha=100),
            x.addcmul(small, small),
        )
        return [term.sum(1) for term in terms]

    small = tensor([[100, -90, 3]] * 2, torch.int8)
    same_as_eager(function, small.float(), small, small.long())


def test_a_mean_beside_its_written_out_variance_stays_infinite():
    def function(x):
        mean = x.mean(-1, keepdim=True)
        return mean, ((x - mean) ** 2).mean(-1), x - mean

    same_as_eager(function, tensor([[1, inf, 3], [-inf, 0, 1], [inf, 2, -inf], [1, 2, 4]]))


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fn], ids=str)
def test_a_cast_overflows_as_torchs_does(dtype):
    def function(x, one):
        narrow = (x * one.amax(1, keepdim=True)).to(dtype)
        return narrow.view(torch.uint8), narrow.float().amax(1)

    x = tensor([464, 465, 61439.996, 61440, 1e5, inf, -1e5])[:, None].repeat(1, 4)
    if dtype == torch.float8_e4m3fn:  # its NaN has either sign
        x = x.abs()
    same_as_eager(function, x, torch.ones_like(x), rtol=0, atol=0)
