"""A call that is like an earlier one skips the op's own code, and nothing else does."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import schedulers
from schedulers import functional
from schedulers.ops.base import Operator
from tests.conftest import DEVICE
from tests.schedulers.support import assert_close, randn


@pytest.fixture
def read(monkeypatch):
    """The operators that were reached by reading an op's arguments."""
    names, call = [], Operator.__call__
    monkeypatch.setattr(
        Operator, "__call__", lambda self, *given: names.append(self.name) or call(self, *given)
    )
    return names


def learnt(op, *arguments, **named):
    for _ in range(2):
        op(*arguments, **named)


def test_a_repeat_has_its_own_tensors_and_gradients(read):
    def tensors(seed):
        return [randn(*shape, seed=seed + n).requires_grad_() for n, shape in enumerate([(3, 8), (8,), (8,)])]

    x, weight, bias = tensors(0)
    learnt(functional.layer_norm, x, (8,), bias=bias, weight=weight)
    read.clear()
    x, weight, bias = given = tensors(5)
    y, expected = (
        functional.layer_norm(x, (8,), bias=bias, weight=weight),
        F.layer_norm(x, (8,), weight, bias),
    )
    assert read == []
    assert_close(y, expected)
    for pair in zip(*(torch.autograd.grad(each, given, x.cos()) for each in (y, expected)), strict=True):
        assert_close(*pair)
    with torch.no_grad():
        assert not functional.layer_norm(x, (8,), bias=bias, weight=weight).requires_grad
    assert_close(
        functional.layer_norm(x, (8,), weight=bias, bias=weight), F.layer_norm(x, (8,), bias, weight)
    )


def test_several_results_stay_a_tuple_and_no_tensor_is_kept(read):
    x = randn(4, 6)
    learnt(functional.var_mean, x, 1)
    read.clear()
    results, expected, alive = functional.var_mean(x, 1), torch.var_mean(x, 1), weakref.ref(x)
    del x
    assert (type(results), read, alive()) == (tuple, [], None)
    assert_close(torch.stack(results), torch.stack(expected))


def test_equal_arguments_of_other_types_are_other_calls():
    x = randn(4, 6)
    learnt(functional.var, x, 1)
    assert_close(functional.var(x, True), torch.var(x, True))


@pytest.mark.parametrize(
    "other",
    [
        lambda x: x.view(8, 4),
        lambda x: x.view(8, 4).t(),
        torch._neg_view,
        lambda x: randn(33)[1:].view(4, 8),
        lambda x: x.view(torch.int32) % 5,
    ],
)
def test_a_tensor_that_lies_otherwise_is_no_repeat(read, other):
    learnt(functional.sum, randn(4, 8), 1)
    x = other(randn(4, 8))
    read.clear()
    assert torch.allclose(functional.sum(x, 1), x.sum(1), atol=1e-5)
    assert read


def test_one_tensor_in_two_places_teaches_nothing():
    x, weight, bias = randn(3, 12), randn(12, seed=1), randn(12, seed=2)
    learnt(functional.layer_norm, x, (12,), weight, weight)
    assert_close(functional.layer_norm(x, (12,), weight, bias), F.layer_norm(x, (12,), weight, bias))


def test_what_a_call_does_beside_its_launch_is_done_each_time():
    x, eps, out = randn(4, 8), torch.tensor(1.0), torch.empty(4, device=DEVICE)
    for step in range(1, 5):
        with pytest.warns(UserWarning, match="Implicit dimension") as caught:
            functional.softmax(x)
        assert caught[0].filename == __file__
        assert functional.sum(x * step, 1, out=out) is out
        assert_close(out, x.sum(1) * step)
        assert_close(functional.layer_norm(x, (8,), eps=eps.add_(1)), F.layer_norm(x, (8,), eps=float(eps)))


@pytest.mark.parametrize(
    "setting",
    [
        lambda: torch.autocast(DEVICE),
        forward_ad.dual_level,
        lambda: torch.device(DEVICE),
        torch.profiler.profile,
    ],
    ids=["autocast", "forward mode", "a function mode", "the profiler"],
)
def test_a_mode_sees_a_call_that_was_learnt_outside_it(read, setting):
    x = randn(4, 8, dtype=torch.bfloat16)
    learnt(functional.softmax, x, 1)
    read.clear()
    with setting():
        assert functional.softmax(x, 1).dtype == torch.softmax(x, 1).dtype
    assert read == ["softmax"]


def test_a_tracer_and_new_preferences_see_it_too(read):
    x = randn(4, 8)
    learnt(functional.amax, x, 1)
    assert (
        "schedulers.amax"
        in torch.fx.experimental.proxy_tensor.make_fx(lambda x: functional.amax(x, 1))(x).code
    )
    read.clear()
    schedulers.leave_sms_free(3)
    try:
        functional.amax(x, 1)
    finally:
        schedulers.leave_sms_free(None)
    assert read == ["amax"]
