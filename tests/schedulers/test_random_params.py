"""Any legal params give the float64 result."""

import os
from random import Random

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from heuristics.geometry import Geometry
from heuristics.named_ops import OPS
from heuristics.operand import ITEMSIZE
from tests.schedulers.support import CARD, check_batch_norm, check_reduction, problem_for, randn
from tests.strategies import layouts, random_params, reduced_dims

EXAMPLES = int(os.environ.get("PROPERTY_EXAMPLES", 25))
MOST_TILE_VISITS = 80  # the interpreter takes milliseconds for each

extents = st.sampled_from([1, 2, 3, 5, 8, 12, 16, 17, 24, 40, 58, 64, 100, 197])
dtypes = st.sampled_from([getattr(torch, name) for name in ITEMSIZE])
randoms = st.integers(0, 2**32).map(Random)


def strided(shape, strides, dtype, offset, seed):
    length = offset + 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    return (randn(length, dtype=dtype, seed=seed) + 2).as_strided(shape, strides, offset)


def check(op, x, dims, random):
    problem = problem_for(op, x, dims)
    geometries = (Geometry(problem, random_params(random, problem, CARD)) for _ in range(8))
    quick = (g.params for g in geometries if g.tiles * g.params.grid_splits * g.steps <= MOST_TILE_VISITS)
    params = next(quick, None)
    if op == "batch_norm":
        check_batch_norm(x, params=params)
    elif op == "batch_norm_backward":
        dy = strided(x.shape, x.stride(), x.dtype, x.storage_offset(), seed=1)
        check_batch_norm(x, dy, backward_params=params)
    else:
        check_reduction(op, x, dims, params)


@settings(max_examples=EXAMPLES)
@given(st.data(), st.sampled_from(OPS), dtypes, st.sampled_from([0, 0, 0, 1, 2]), randoms)
def test_any_layout(data, op, dtype, offset, random):
    normalizes = op.startswith("batch_norm")
    shape, strides = data.draw(layouts(extents, 1500, least_rank=1 + normalizes))
    x = strided(shape, strides, dtype, offset, seed=0)
    if normalizes and (x[:, 0].numel() < 8 or x.double().var((0, *range(2, x.dim()))).min() < 0.05):
        op = "var_mean"  # with so little variance, batch norm amplifies rounding
    check(op, x, data.draw(reduced_dims(op, len(shape))), random)


@settings(max_examples=2 * EXAMPLES)
@given(st.sampled_from(OPS), st.integers(20, 400), st.sampled_from([1, 3, 6, 8, 12, 20, 24]), dtypes, randoms)
def test_rows_with_no_gaps_which_can_fold(op, rows, columns, dtype, random):
    check(op, randn(rows, columns, dtype=dtype) * 2 + 1, (0,), random)
