"""Each activation and its gradient, far into both tails, behind a normalization that changes nothing."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from schedulers import formulas, functional
from schedulers.runtime.evaluating import evaluate
from tests.conftest import DEVICE

TORCHS = {
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "leaky_relu": F.leaky_relu,
    "leaky_relu(0.2)": partial(F.leaky_relu, negative_slope=0.2),
}
TORCHS |= {name: getattr(F, name) for name in formulas.ACTIVATIONS if name and name not in TORCHS}
every_activation = pytest.mark.parametrize("name", TORCHS)
ROUNDINGS = 8  # a GPU's reciprocal and exponential are each off by one or two


def numbers(dtype):
    ends = torch.tensor([-1e30, -200, -1e-20, 1e-20, 200, 1e30])
    return torch.cat([torch.linspace(-14, 14, 2042) + 1e-3, ends]).to(DEVICE, dtype).view(-1, 8)


def activated(z, name):
    mean, var = z.new_zeros(z.shape[1]), z.new_ones(z.shape[1])
    return functional.batch_norm(z, mean, var, eps=0.0, activation=name)


def with_gradient(function, z):
    z = z.clone().requires_grad_()
    y = function(z)
    return y.detach(), *torch.autograd.grad(y, z, torch.ones_like(y))


@every_activation
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("where", ["anywhere", pytest.param("on the GPU", marks=pytest.mark.gpu)])
def test_values_and_gradients_are_within_a_few_roundings(name, dtype, where):
    z = numbers(dtype)
    y, dz = (result.cpu() for result in with_gradient(lambda z: activated(z, name), z))
    z = z.cpu()  # on a GPU, torch's hardswish has an fp32 sixth even in fp64
    expected_y, expected_dz = with_gradient(TORCHS[name], z.double())
    bound = ROUNDINGS * torch.finfo(dtype).eps
    assert ((y - expected_y).abs() <= bound * z.abs()).all()
    assert ((dz - expected_dz).abs() <= bound * z.abs().clamp(1, 20)).all()


@every_activation
def test_nan_stays_nan_and_infinity_is_not_lost(name):
    z = torch.tensor([[math.nan, math.inf]], device=DEVICE)
    nan, large = activated(z, name)[0].tolist()
    assert math.isnan(nan)
    assert large == (6 if name == "relu6" else math.inf)


@pytest.mark.parametrize("name", ["gelu_tanh", "leaky_relu(0.2)"])
def test_it_compiles_and_has_a_forward_mode(name):
    z = numbers(torch.float64)[100:150]
    compiled = torch.compile(lambda z: activated(z, name), fullgraph=True, backend="aot_eager")
    y, slope = with_gradient(TORCHS[name], z.cpu())
    tangent = torch.func.jvp(lambda z: activated(z, name), (z,), (torch.ones_like(z),))[1]
    torch.testing.assert_close([*with_gradient(compiled, z), tangent], [y, slope, slope], check_device=False)


@pytest.mark.parametrize("name", ["leaky_relu()", "leaky_relu(steep)", "leaky_relu(0.2", ["relu"]], ids=str)
def test_a_misspelled_one_is_refused(name):
    with pytest.raises(ValueError, match="activation must be"):
        activated(numbers(torch.float32), name)


@every_activation
def test_the_tuners_reference_knows_it(name):
    z, kind = numbers(torch.float64), formulas.Norm("batch_norm_eval", False, False, activation=name)
    zero, one = z.new_zeros(1, 8), z.new_ones(1, 8)
    inputs = {
        "x": z,
        "dy": torch.ones_like(z),
        "running_mean": zero,
        "running_var": one,
        "mean": zero,
        "rstd": one,
    }
    results = [
        evaluate(fusion, ((0,), ()), inputs, {"eps": 0.0}, torch.float64)[output]
        for fusion, output in ((formulas.norm(kind), "y"), (formulas.norm_backward(kind), "dx"))
    ]
    torch.testing.assert_close(results, list(with_gradient(TORCHS[name], z)))
