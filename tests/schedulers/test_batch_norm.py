from itertools import product

import pytest
import torch

from heuristics import schedule
from schedulers import functional
from tests.conftest import DEVICE
from tests.schedulers.support import (
    CARD,
    assert_close,
    batch_norm_results,
    channel_vectors,
    channels_last,
    check_batch_norm,
    problem_for,
    randn,
)

SPLIT = {"grid_splits": 3, "num_warps": 1, "vectorize_factor": 4, "tile_width": 16}
SCHEDULES = {
    "one block": {"grid_splits": 1, "row_fold": 1, "tile_width": 16},
    "launches": SPLIT | {"cooperative": False},
    "streamed": SPLIT | {"persistent": False, "cached_tiles": 2, "unroll_factor": 2, "num_stages": 3},
    "flipped": SPLIT | {"flip_grid": True},
} | {
    f"{name}, {hops} hops": SPLIT | pins | {"exchange_hops": hops, "cooperative": True, "clustered": False}
    for hops in (0, 1, 2)
    for name, pins in (("folded", {"row_fold": 2}), ("re-entrant", {"entrances": 2}))
}


def pinned(x, **pins):
    names = {"params": "batch_norm", "backward_params": "batch_norm_backward"}
    return {name: schedule(problem_for(op, x), CARD, **pins) for name, op in names.items()}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_pick_gives_the_reference_and_keeps_the_memory_format(dtype):
    x = channels_last(4, 8, 5, 5, dtype=dtype) * 2 + 1
    y, _, _, dx, *_ = check_batch_norm(x)
    assert y.dtype == dx.dtype == dtype
    assert y.stride() == dx.stride() == x.stride()


@pytest.mark.parametrize("pins", SCHEDULES.values(), ids=SCHEDULES)
def test_every_kind_of_schedule_gives_the_reference_and_repeats_its_bits(pins):
    x = channels_last(3, 24, 7, 7) + 1
    first, second = (check_batch_norm(x, **pinned(x, **pins)) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("pins", SCHEDULES.values(), ids=SCHEDULES)
def test_constant_channels_give_the_bias(pins):
    x = torch.full((147, 24), 1e10, device=DEVICE)
    _, _, weight, bias = channel_vectors(x)
    y = functional.batch_norm(x, None, None, weight, bias, training=True, params=pinned(x, **pins)["params"])
    assert torch.equal(y, bias.expand_as(y))


@pytest.mark.parametrize("channels", [1, 3, 58, 67])
def test_odd_channel_counts_with_many_rows(channels):
    x = channels_last(8, channels, 16, 16) + randn(channels, 1, 1, dtype=torch.float16)
    check_batch_norm(
        x, **(pinned(x, num_warps=16, vectorize_factor=8, grid_splits=1) if DEVICE == "cpu" else {})
    )


def test_half_backward_does_not_overflow():
    x, dy = (
        torch.rand(800_000, 1, generator=torch.Generator().manual_seed(n)).to(DEVICE).half() for n in (0, 1)
    )
    params, vectors = pinned(x, num_warps=16, tile_width=4096, grid_splits=2), channel_vectors(x)
    *_, dx, dweight, dbias = batch_norm_results(functional.batch_norm, x, dy, vectors, **params)
    wide = [vector.double() for vector in vectors]
    expected = batch_norm_results(torch.nn.functional.batch_norm, x.double(), dy.double(), wide)
    assert_close(dx, expected[-3])
    assert_close(dweight, expected[-2], torch.float16)  # the saved mean's rounding, times 400,000
    assert_close(dbias, expected[-1])


def test_running_variance_is_unbiased_and_the_output_uses_the_biased_one():
    x = torch.tensor([[2.0], [2.0], [-4.0]], device=DEVICE)
    mean, var = torch.ones(1, device=DEVICE), torch.ones(1, device=DEVICE)
    y = functional.batch_norm(x, mean, var, training=True, momentum=1.0)
    assert (mean.item(), var.item()) == pytest.approx((0, 12), abs=1e-5)
    torch.testing.assert_close(y, x / 8**0.5)


@pytest.mark.parametrize(("running", "weight", "bias"), list(product([False, True], repeat=3)))
def test_optional_arguments(running, weight, bias):
    x = randn(20, 4)
    given = zip(channel_vectors(x), (running, running, weight, bias), strict=True)
    check_batch_norm(x, vectors=[vector if wanted else None for vector, wanted in given])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mixed_types(dtype):
    x = channels_last(4, 8, 3, 3, dtype=torch.bfloat16)
    results = check_batch_norm(x, vectors=channel_vectors(x, dtype))
    assert [result.dtype for result in results] == [x.dtype, dtype, dtype, x.dtype, dtype, dtype]


def test_eval_mode_takes_an_eps_of_zero():
    x, mean, var = randn(6, 4), randn(4, seed=1), randn(4, seed=2).abs() + 1
    assert_close(functional.batch_norm(x, mean, var, eps=0), (x - mean) / var.sqrt())


def test_misaligned_views_after_an_aligned_call():
    flat, vectors = randn(1030, dtype=torch.float16), randn(4, 9).abs()
    for x_start, dy_start, vector_start in ((0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)):
        x, dy = (flat[start : start + 1024].view(128, 8) for start in (x_start, dy_start))
        check_batch_norm(x, dy, list(vectors[:, vector_start : vector_start + 8]))


def test_a_gradient_in_another_layout_or_with_no_strides():
    x, dy = randn(4, 6, 3, 4), channels_last(4, 6, 3, 4, dtype=torch.float32, seed=1)
    assert check_batch_norm(x, dy)[3].is_contiguous()
    assert check_batch_norm(dy, x)[3].is_contiguous(memory_format=torch.channels_last)
    check_batch_norm(dy, torch.ones((), device=DEVICE).expand_as(dy))


def test_empty_and_single_value_inputs_leave_the_running_statistics_alone():
    mean, var = torch.zeros(5, device=DEVICE), torch.ones(5, device=DEVICE)
    assert functional.batch_norm(randn(0, 5, 9), mean, var, training=True).shape == (0, 5, 9)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        functional.batch_norm(randn(1, 5), mean, var, training=True)
    assert (mean.tolist(), var.tolist()) == ([0] * 5, [1] * 5)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"training": False}, RuntimeError, "evaluation mode"),
        ({"weight": torch.ones(3)}, RuntimeError, "should contain 4 elements"),
        ({"weight": torch.ones(4, device="meta")}, RuntimeError, "one device"),
        ({"running_mean": torch.ones(4)}, ValueError, "both be None"),
        ({"eps": 0}, ValueError, "eps"),
        ({"momentum": None}, TypeError, "momentum"),
    ],
)
def test_bad_input_names_its_cause(options, error, cause):
    with pytest.raises(error, match=cause):
        functional.batch_norm(
            randn(8, 4), **{"running_mean": None, "running_var": None, "training": True} | options
        )
