"""Outer reductions with an input that is the same along a row, as a token's mask is for its channels."""

import pytest

from schedulers import Fusion, TensorSpec, plan, tensor
from tests.schedulers.support import assert_close, randn

x, mask = tensor("x"), tensor("mask")
POOLED = Fusion("pooled", total=(x * mask).sum())
CENTRED = Fusion("centred", y=x * mask - (x * mask).mean())
BOTH_SUMS = Fusion("both_sums", total=(x * mask).sum(), across=(x * mask).sum(axis_set=1))


@pytest.mark.parametrize("fusion", [POOLED, CENTRED, BOTH_SUMS], ids=lambda fusion: fusion.name)
@pytest.mark.parametrize("channels", [40, 64, 96])
@pytest.mark.parametrize("pins", [{}, {"persistent": False}, {"entrances": 2}], ids=str)
def test_a_row_loads_it_once_where_no_tile_spans_two_values(fusion, channels, pins):
    given = {"x": randn(3, 70, channels, seed=1), "mask": randn(3, 70, 1, seed=2)}
    tensors = {name: TensorSpec(tuple(value.shape), "float32") for name, value in given.items()}
    second_dims = 2 if fusion.summed else None
    picked = plan(fusion, tensors, 1, second_dims=second_dims, tile_width=32, grid_splits=1, **pins)
    assert ("position_coarse" in picked.source) == (channels % 32 == 0 or fusion is BOTH_SUMS)

    terms = given["x"].double() * given["mask"]
    expected = {"total": terms.sum(1, True), "y": terms - terms.mean(1, True), "across": terms.sum(2, True)}
    for name, result in picked.run(**given).items():
        assert_close(result, expected[name])
