import math

import pytest
import torch

from heuristics import schedule
from heuristics.problem.named_ops import PLAIN_OPS
from schedulers import functional
from schedulers.ops.tensor_checks import DTYPES, WITH_INTEGERS
from tests.conftest import DEVICE
from tests.schedulers.support import (
    CARD,
    assert_close,
    check_op,
    check_reduction,
    pinning,
    problem_for,
    randn,
)

BIG_TILES = {"num_warps": 16}  # few of them, for the interpreter's sake


def params_for(op, x, dims, **pins):
    return schedule(problem_for(op, x, dims), CARD, **pins)


@pytest.mark.parametrize("dim", [None, 0, -1, (0, 2), (), [1]])
@pytest.mark.parametrize("keepdim", [False, True])
def test_shapes_and_values_match_torch(dim, keepdim):
    x = randn(3, 5, 8)
    for op in PLAIN_OPS:
        if (op.startswith("arg") and isinstance(dim, tuple | list)) or (
            op == "logsumexp" and dim in (None, ())
        ):
            continue  # torch takes no such dim
        own, torchs = (getattr(module, op)(x, dim, keepdim=keepdim) for module in (functional, torch))
        torch.testing.assert_close(own, torchs)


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
    cancelling = x[:130].clone()  # ones alone would add up exactly in bf16 too, in pairs
    cancelling[0], cancelling[-1] = 2**16, -(2**16)
    assert functional.sum(cancelling, 0).tolist() == [128, 128]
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
    torch.testing.assert_close(functional.mean(x, dim), torch.mean(x, dim), equal_nan=True)
    torch.testing.assert_close(functional.logsumexp(x, dim), x.exp().sum(dim).log())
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
        (lambda x: functional.sum(x.cfloat()), TypeError, "complex64"),
        (lambda x: functional.mean(x.int()), RuntimeError, "int32"),
        (lambda x: functional.mean(x, dtype=torch.int64), RuntimeError, "int64"),
        (lambda x: functional.var(x.int()), RuntimeError, "int32"),
        (lambda x: functional.softmax(x.bool(), 1), RuntimeError, "bool"),
        (lambda x: functional.sum(x.tolist()), TypeError, "must be a tensor"),
        (lambda x: functional.sum(x.to_sparse()), TypeError, "dense"),
        (lambda x: functional.sum(x, params={}), TypeError, "ReductionParams"),
        (lambda x: functional.sum(x, 0, params=params_for("sum", x, 1)), ValueError, "reduction kind"),
    ],
)
def test_bad_input_names_its_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call(randn(4, 8))


@pytest.mark.parametrize("op", ["amax", "amin", "argmax", "argmin"])
@pytest.mark.parametrize(("shape", "dim"), [((0,), None), ((0, 5), 0), ((0, 5), 1), ((), None), ((1, 5), 0)])
def test_an_extreme_of_nothing_raises_what_torch_raises(op, shape, dim):
    x, options = randn(*shape), {} if dim is None else {"dim": dim}
    try:
        expected = getattr(torch, op)(x, **options)
    except (IndexError, RuntimeError) as error:
        with pytest.raises(type(error), match="Expected reduction dim"):
            getattr(functional, op)(x, **options)
    else:
        torch.testing.assert_close(getattr(functional, op)(x, **options), expected)


def test_nan_wins_a_maximum():
    x = torch.tensor([[math.nan, 6, 8], [6, math.nan, math.nan], [-math.inf] * 3], device=DEVICE)
    assert functional.argmax(x, 1).tolist() == functional.argmin(x, 1).tolist() == [0, 1, 0]
    for op in ("amax", "amin"):
        torch.testing.assert_close(getattr(functional, op)(x, 1), getattr(torch, op)(x, 1), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("transposed", [False, True])
def test_ties_across_a_grid_split_give_the_first_index(dtype, transposed):
    x = torch.zeros(2, 300, dtype=dtype, device=DEVICE)
    x[0, [250, 70, 131]] = x[1, [3, 299]] = 1
    x = x.t().contiguous().t() if transposed else x
    with pinning(grid_splits=3, num_warps=1, vectorize_factor=1):
        assert functional.argmax(x, 1).tolist() == [70, 3]
        assert functional.argmin(x, 1).tolist() == [0, 0]
        assert functional.argmax(x).item() == 70  # in the order of the axes, not of memory
    check_op("amax", x, 1)  # ties share the gradient


def test_an_index_beyond_what_fp32_or_int32_holds_is_exact():
    x = randn(3, 2)[:, None].expand(3, 2**30, 2)
    problem = problem_for("argmax", x)
    assert (problem.operands[-1].dtype, problem.accumulator_dtype) == ("int64", "float64")
    if DEVICE == "cuda":
        row, column = divmod(x[:, 0].argmax().item(), 2)
        assert functional.argmax(x).item() == row * 2**31 + column


SPLIT_ROWS = [{"grid_splits": 1, "persistent": persistent} for persistent in (True, False)]
SPLIT_ROWS += [
    {"grid_splits": 2, "tile_width": 64, "exchange_hops": hops, "clustered": False} for hops in (0, 1, 2)
]


@pytest.mark.parametrize("pins", SPLIT_ROWS, ids=str)
@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
def test_infinities_in_a_softmax(op, pins):
    x = randn(6, 128) * 30
    x[0, :64] = x[1] = x[2, 1:] = -math.inf
    x[3, 70], x[4, 5], x[5] = math.inf, math.nan, x[5] - 1000
    with pinning(num_warps=1, vectorize_factor=2, **pins):
        y = getattr(functional, op)(x, 1)
    torch.testing.assert_close(y, getattr(torch, op)(x.double(), 1).float(), equal_nan=True)
    assert (y[0, :64] == (0 if op == "softmax" else -math.inf)).all()


@pytest.mark.parametrize("splits", [1, 2])
def test_infinities_in_a_logsumexp(splits):
    x = randn(5, 128) * 300
    x[0, :64] = x[1] = -math.inf
    x[2, 70], x[3, 5], x[4, 3:90] = math.inf, math.nan, math.inf
    with pinning(num_warps=1, vectorize_factor=1, grid_splits=splits):
        torch.testing.assert_close(functional.logsumexp(x, 1), x.logsumexp(1), equal_nan=True)


def test_a_dtype_argument_rounds_first_as_torch_does():
    x = randn(4, 50) * 5
    for dtype in (torch.bfloat16, torch.float64):
        torch.testing.assert_close(functional.softmax(x, 1, dtype), torch.softmax(x, 1, dtype))
        torch.testing.assert_close(functional.mean(x, 1, dtype=dtype), x.to(dtype).mean(1))


def integers(dtype, *shape):
    """Over the type's whole range."""
    bits = torch.randint(-(2**63), 2**63 - 1, shape, generator=torch.Generator().manual_seed(0))
    return (bits > 0 if dtype == torch.bool else bits.to(dtype)).to(DEVICE)


@pytest.mark.parametrize("dtype", WITH_INTEGERS[len(DTYPES) :], ids=str)
@pytest.mark.parametrize(("dim", "splits"), [(0, 1), (1, 2)])
def test_integers_and_bools_give_exactly_what_torch_gives(dtype, dim, splits):
    x = integers(dtype, 3, 70)
    with pinning(grid_splits=splits, num_warps=1, vectorize_factor=1):
        for op in ("sum", "amax", "amin", "argmax", "argmin"):
            given = x.byte() if dtype == torch.bool and op.startswith("arg") else x  # torch takes no bools
            own, torchs = getattr(functional, op)(x, dim), getattr(torch, op)(given, dim)
            torch.testing.assert_close(own, torchs, rtol=0, atol=0)
        torch.testing.assert_close(functional.logsumexp(x, dim), x.double().logsumexp(dim).float())


def test_integers_with_a_dtype_or_an_out_are_cast_first():
    x, flags = integers(torch.int64, 3, 20), torch.tensor([[True, False, True]], device=DEVICE)
    assert (functional.sum(flags).dtype, functional.sum(flags).item()) == (torch.int64, 2)
    assert functional.sum(flags[:0], 0).tolist() == [0, 0, 0]
    for given, dtype in [(x, torch.int8), (x.char(), torch.int16), (flags, bool), (randn(3, 9) * 5, int)]:
        torch.testing.assert_close(functional.sum(given, 1, dtype=dtype), given.sum(1, dtype=dtype))
    assert_close(functional.sum(x.abs(), 1, dtype=torch.float32), x.abs().double().sum(1))  # beyond int64
    assert_close(functional.mean(flags, dtype=torch.float64), flags.double().mean())
    assert_close(functional.softmax(x % 5, 1, torch.float32), (x % 5).double().softmax(1))
    assert functional.sum(flags, 1, out=x.new_empty(0, dtype=torch.int16)).tolist() == [2]


def test_a_count_inside_a_differentiated_or_compiled_function():
    def scaled(x):
        return x * functional.sum(x > 0) * functional.amax(x > 0)

    x = randn(4, 6)
    assert_close(torch.func.jvp(scaled, (x,), (x,))[1], x * (x > 0).sum())
    assert_close(torch.compile(scaled, fullgraph=True, backend="aot_eager")(x), x * (x > 0).sum())


def test_out_is_resized_and_filled():
    x, out = randn(4, 6), randn(0)
    assert functional.amax(x, 1, out=out) is out
    assert torch.equal(out, x.amax(1))
    with pytest.raises(RuntimeError, match=r"must be torch\.int64"):
        functional.argmax(x, 1, out=out)
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        functional.sum(x.requires_grad_(), 1, out=out)
