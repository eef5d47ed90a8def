"""The tensors and accumulators of each op that `Problem.of` knows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from heuristics.axes import checked_dims, dense_strides, memory_order
from heuristics.operand import Operand, accumulator_dtype

OPS = ("sum", "var_mean", "batch_norm", "batch_norm_backward")

WELFORD_STATE = 3  # count, mean and the sum of squared deviations


class Description(NamedTuple):
    dims: tuple[int, ...]
    operands: list[Operand]
    accumulators: tuple[int, ...]


def describe(op: str, shape: Sequence[int], x: Operand, dims: int | Sequence[int] | None) -> Description:
    if op not in OPS:
        raise ValueError(f"no op named {op!r}: choose one of {', '.join(OPS)}")
    if op.startswith("batch_norm"):
        return _batch_norm(shape, x, dims, backward=op.endswith("_backward"))
    reduced = checked_dims(range(len(shape)) if dims is None or dims in ((), []) else dims, len(shape))
    strides = dense_strides(shape, [axis for axis in range(len(shape)) if axis not in reduced])
    names, state = (["sum"], 1) if op == "sum" else (["var", "mean"], WELFORD_STATE)
    outputs = [Operand(name, x.dtype, strides, output=True) for name in names]
    return Description(reduced, [x, *outputs], (state,))


def _batch_norm(
    shape: Sequence[int], x: Operand, dims: int | Sequence[int] | None, backward: bool
) -> Description:
    if len(shape) < 2:
        raise ValueError(f"batch norm needs a shape (N, C, ...), not {tuple(shape)}")
    reduced = (0, *range(2, len(shape)))
    if dims is not None and checked_dims(dims, len(shape)) != reduced:
        raise ValueError(f"batch norm reduces every axis but the channels, {reduced}, not {dims}")

    def per_channel(names: str, output: bool) -> list[Operand]:
        strides = dense_strides(shape, [1])
        return [Operand(name, accumulator_dtype(x.dtype), strides, output=output) for name in names.split()]

    y = Operand("y", x.dtype, dense_strides(shape, memory_order(x.strides)), output=True)
    if backward:
        full = [x, replace(x, name="dy"), replace(y, name="dx")]
        small = per_channel("mean rstd weight", False) + per_channel("dweight dbias", True)
        return Description(reduced, full + small, (2,))
    small = per_channel("weight bias", False) + per_channel("running_mean running_var mean rstd", True)
    return Description(reduced, [x, y, *small], (WELFORD_STATE,))
