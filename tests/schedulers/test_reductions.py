import math

import pytest
import torch

from heuristics import schedule
from schedulers import functional
from tests.conftest import DEVICE
from tests.schedulers.support import CARD, assert_close, check_reduction, problem_for, randn

BIG_TILES = {"num_warps": 16}  # few of them, for the interpreter's sake


def params_for(op, x, dims, **pins):
    return schedule(problem_for(op, x, dims), CARD, **pins)


@pytest.mark.parametrize("dim", [None, 0, -1, (0, 2), (), [1]])
@pytest.mark.parametrize("keepdim", [False, True])
def test_shapes_and_values_match_torch(dim, keepdim):
    x = randn(3, 5, 8)
    torch.testing.assert_close(functional.sum(x, dim, keepdim), torch.sum(x, dim, keepdim))
    torch.testing.assert_close(
        functional.var_mean(x, dim, keepdim=keepdim), torch.var_mean(x, dim, keepdim=keepdim)
    )


@pytest.mark.parametrize("dim", [0, 1])
def test_variance_survives_a_large_mean(dim):
    x = randn(64, 4096) * 0.01 + 100
    var, _ = functional.var_mean(x, dim, params=params_for("var_mean", x, dim, tile_width=512, **BIG_TILES))
    torch.testing.assert_close(var.double(), x.double().var(dim), rtol=0.01, atol=0)


@pytest.mark.parametrize("splits", [1, 3])
def test_variance_survives_an_outlier_in_the_first_row(splits):
    x = randn(100_000, 4)
    x[0] = 1e4
    params = params_for("var_mean", x, 0, grid_splits=splits, vectorize_factor=4, tile_width=4, **BIG_TILES)
    var, _ = functional.var_mean(x, 0, params=params)
    torch.testing.assert_close(var.double(), x.double().var(0), rtol=1e-4, atol=0)


def test_padding_lanes_are_not_counted():
    var, mean = functional.var_mean(torch.tensor([1.0, 2.0, 3.0], device=DEVICE), correction=0)
    assert (var.item(), mean.item()) == pytest.approx((2 / 3, 2))
    for width in (17, 197):
        check_reduction("var_mean", randn(5, width) + 3, (1,))
        check_reduction("var_mean", randn(width, 5) + 3, (0,))


def test_half_inputs_accumulate_in_fp32():
    x = torch.ones(4096, 2, dtype=torch.bfloat16, device=DEVICE)
    assert functional.sum(x, 0).tolist() == [4096, 4096]
    wide = functional.sum(x.half() * 100, dtype=torch.float32)
    assert (wide.dtype, wide.item()) == (torch.float32, 819_200)


def test_nan_and_infinity_stay_in_their_own_results():
    x = randn(40, 4)
    x[3, 0], x[39, 1] = math.nan, math.inf
    params = params_for("sum", x, 0, grid_splits=2, num_warps=1)
    assert_close(functional.sum(x, 0, params=params), x.double().sum(0))
    assert_close(functional.var_mean(x, 0)[0], x.double().var(0))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize(
    ("shape", "dim"), [((0,), None), ((0, 5), 0), ((0, 5), 1), ((), None), ((), 0), ((1, 5), 0)]
)
def test_empty_and_size_one_inputs_give_what_torch_gives(shape, dim):
    x = randn(*shape)
    torch.testing.assert_close(functional.sum(x, dim), torch.sum(x, dim))
    var, mean = functional.var_mean(x, dim)
    torch.testing.assert_close((var, mean), (x.var(dim), x.mean(dim)), equal_nan=True)


def test_a_misaligned_view_after_an_aligned_call_of_the_same_shape():
    flat = randn(1032, dtype=torch.float16)
    for start in (0, 1, 2, 4):
        check_reduction("sum", flat[start : start + 1024].view(32, 32), (0,))
        check_reduction("var_mean", flat[start : start + 1024].view(32, 32), (1,))


@pytest.mark.parametrize("dims", [(0,), (1,), (0, 1)])
def test_transposed_sliced_and_expanded_inputs(dims):
    x = randn(24, 16)
    for view in (x.t(), x[::2, 3:11], x[:, ::2], x[:1].expand(9, 16), x[:, :1].expand(24, 7)):
        check_reduction("sum", view, dims)
        check_reduction("var_mean", view, dims)


@pytest.mark.parametrize("dim", [0, 1])
def test_gradients(dim):
    def gradient(module, x):
        x = x.detach().requires_grad_()
        var, mean = module.var_mean(x, dim)
        return torch.autograd.grad((var.square() + 3 * mean + module.sum(x, dim).sin()).sum(), x)[0]

    x = randn(12, 10)
    assert_close(gradient(functional, x), gradient(torch, x.double()))


@pytest.mark.parametrize("flip_grid", [False, True])
def test_a_re_entrant_split_reduction_needs_no_cooperative_launch(flip_grid):
    x = randn(100, 40)
    pins = {"tile_width": 8, "num_warps": 1, "grid_splits": 3, "entrances": 3, "flip_grid": flip_grid}
    params = params_for("var_mean", x, 0, **pins)
    assert params.reentrant
    assert not params.cooperative
    check_reduction("var_mean", x, (0,), params)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda x: functional.sum(x, 2), IndexError, "out of range"),
        (lambda x: functional.sum(x, (0, -2)), RuntimeError, "multiple times"),
        (lambda x: functional.sum(x.int()), TypeError, "int32"),
        (lambda x: functional.sum(x.tolist()), TypeError, "must be a tensor"),
        (lambda x: functional.sum(x.to("meta")), RuntimeError, "meta"),
        (lambda x: functional.sum(x, params={}), TypeError, "ReductionParams"),
        (lambda x: functional.sum(x, 0, params=params_for("sum", x, 1)), ValueError, "reduction kind"),
    ],
)
def test_bad_input_names_its_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call(randn(4, 8))
