"""A plan's run beside autograd, and on a card that cannot hold its schedule."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from schedulers import Fusion, plan, scalar, tensor
from schedulers.runtime import dispatch
from schedulers.runtime.compiler import Unrunnable
from schedulers.runtime.launch import Launcher
from tests.schedulers.support import CARD, assert_close, randn

x = tensor("x")
CENTRED = Fusion("centred", y=x - x.mean())


@pytest.mark.parametrize("through", ["itself", "a view", "a detached alias"])
@pytest.mark.parametrize("output", ["x", "y"], ids=["in place", "given to write into"])
def test_a_backward_that_needs_an_overwritten_tensor_is_refused(output, through):
    weight, kept = randn(4, 8).requires_grad_(), randn(4, 8, seed=1)
    loss = (weight * kept).sum()
    written = {"itself": kept, "a view": kept[:2], "a detached alias": kept.detach()}[through]
    tensors = {"x": randn(*written.shape)} | {output: written}
    plan(Fusion("centred", **{output: x - x.mean()}), tensors, 1).run(**tensors)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tensor_that_is_only_read_still_serves_a_backward():
    weight, kept = randn(4, 8).requires_grad_(), randn(4, 8, seed=1)
    loss = (weight * kept).sum()
    plan(CENTRED, {"x": kept}, 1).run(x=kept)
    assert torch.equal(torch.autograd.grad(loss, weight)[0], kept)


def test_a_run_in_place_works_in_inference_mode():
    with torch.inference_mode():
        data = randn(4, 8)
        plan(Fusion("doubled", x=x * 2), {"x": data}, 1).run(x=data)
    assert torch.equal(data, randn(4, 8) * 2)


def test_a_gradient_that_is_cut_gets_a_warning_at_the_callers_line():
    data = randn(4, 8).requires_grad_()
    centred = plan(CENTRED, {"x": data}, 1)
    with pytest.warns(UserWarning, match="autograd tracks x.*through centred") as caught:
        y = centred.run(x=data)["y"]
    assert (caught[0].filename, y.requires_grad) == (__file__, False)
    assert_close(y, data - data.mean(1, True))
    with pytest.warns(UserWarning, match="autograd tracks y"):
        centred.run(x=data.detach(), y=data * 2)
    with forward_ad.dual_level(), pytest.warns(UserWarning, match="autograd tracks x"):
        centred.run(x=forward_ad.make_dual(randn(4, 8), randn(4, 8)))
    with warnings.catch_warnings(action="error", category=UserWarning), torch.no_grad():
        centred.run(x=data)


@pytest.mark.parametrize("gain", [np.float32(1.5), np.float16(-2), np.int64(3), np.True_], ids=repr)
def test_numpys_scalars_are_numbers(gain):
    data = randn(4, 8)
    scaled = plan(
        Fusion("scaled", y=x.sum() * scalar("gain")), {"x": data}, np.int64(1), num_warps=np.int32(2)
    )
    assert_close(scaled.run(x=data, gain=gain)["y"], data.sum(1, True) * float(gain))
    assert type(scaled.params.num_warps) is int


def test_numpys_scalars_are_constants_on_either_side():
    data, fusion = randn(4, 8), Fusion("affine", y=np.float32(1.5) * x + np.int64(2))
    assert_close(plan(fusion, {"x": data}, np.arange(1)).run(x=data)["y"], 1.5 * data + 2)


@pytest.fixture(params=["__init__", "run"], ids=["on loading", "on launching"])
def launched(request, monkeypatch):
    """A driver that refuses every launch whose blocks wait. Holds the code of those that it took."""
    taken, real = [], getattr(Launcher, request.param)

    def refusing(self, *arguments):
        code = (arguments[0] if request.param == "__init__" else self.program).code
        if code.cooperative or code.cluster > 1:
            raise Unrunnable("the driver refused")
        taken.append(code)
        return real(self, *arguments)

    monkeypatch.setattr(Launcher, request.param, refusing)
    return taken


def long_rows():
    return randn(1, 1 << 16)


@pytest.mark.parametrize("pins", [{}, {"num_warps": 2, "grid_splits": 4}], ids=str)
def test_a_refused_pick_falls_back_and_keeps_its_pins(launched, pins):
    data = long_rows()
    centred = plan(CENTRED, {"x": data}, 1, **pins)
    assert centred.params.cooperative
    assert_close(centred.run(x=data)["y"], data - data.mean())
    assert launched[0].num_warps == pins.get("num_warps", launched[0].num_warps)


@pytest.mark.parametrize("how", ["params", "cooperative", "exchange_hops"])
def test_a_refused_choice_of_the_callers_is_an_error(launched, how):
    data = long_rows()
    chosen = {"params": plan(CENTRED, {"x": data}, 1).params, "cooperative": True, "exchange_hops": 1}
    with pytest.raises(Unrunnable):
        plan(CENTRED, {"x": data}, 1, **{how: chosen[how]}).run(x=data)
    assert not launched


def test_a_pick_for_a_larger_card_is_made_again(monkeypatch):
    data, small = long_rows(), replace(CARD, sm_count=1, max_blocks_per_sm=1)
    centred = plan(CENTRED, {"x": data}, 1, device=CARD)
    monkeypatch.setattr(dispatch, "card_of", lambda device: small)
    monkeypatch.setattr(
        dispatch, "replace", lambda card, **grown: card
    )  # the interpreter would take any grid
    assert_close(centred.run(x=data)["y"], data - data.mean())
    with pytest.raises(ValueError, match="resident blocks"):
        plan(CENTRED, {"x": data}, 1, device=CARD, params=centred.params).run(x=data)
