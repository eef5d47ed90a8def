"""Plain reductions."""

import math
import warnings
from collections.abc import Sequence
from operator import index
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from heuristics import ReductionParams
from schedulers import formulas
from schedulers.ops.tensors import check_dtype, checked, empty_in_order_of
from schedulers.runtime.dispatch import common_device, run

Dims = int | Sequence[int] | None


def sum(
    input: torch.Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    params: ReductionParams | None = None,
) -> torch.Tensor:
    """`torch.sum`."""
    x = checked("input", input)
    if dtype is None:
        promoted = x.is_cuda and torch.is_autocast_enabled("cuda") and x.dtype != torch.float64
        dtype = torch.float32 if promoted else x.dtype
    check_dtype("dtype", dtype)
    if torch.promote_types(x.dtype, dtype) != dtype:
        x = x.to(dtype)  # torch rounds each element before it adds them
    dims = _reduced_dims(x, dim)
    total: torch.Tensor = _Sum.apply(x, dims, dtype, params)
    return total if keepdim else total.squeeze(dims)


def var_mean(
    input: torch.Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    params: ReductionParams | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`torch.var_mean`."""
    x = checked("input", input)
    if isinstance(dim, bool) and unbiased is None:  # torch's var_mean(input, unbiased)
        dim, unbiased = None, dim
    if unbiased is not None and correction is not None:
        raise TypeError("var_mean takes unbiased or correction, not both")
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    dims = _reduced_dims(x, dim)
    count = math.prod(x.shape[axis] for axis in dims)
    if count <= correction:
        warnings.warn(
            f"var_mean(): degrees of freedom is <= 0: {count} values with correction {correction}",
            stacklevel=2,
        )
    shares = {
        "per_degree": 1 / (count - correction) if count > correction else math.inf,
        "per_element": 1 / max(count, 1),
    }
    var, mean = _VarMean.apply(x, dims, shares, params)
    return (var, mean) if keepdim else (var.squeeze(dims), mean.squeeze(dims))


def _reduced_dims(x: torch.Tensor, dim: Dims) -> tuple[int, ...]:
    given = [] if dim is None else [index(d) for d in (dim if isinstance(dim, Sequence) else [dim])]
    rank = max(x.dim(), 1)
    dims: list[int] = []
    for axis in given:
        if not -rank <= axis < rank:
            raise IndexError(
                f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {axis})"
            )
        if axis % rank in dims:
            raise RuntimeError(f"dim {axis % rank} appears multiple times in the list of dims")
        dims.append(axis % rank)
    return tuple(axis for axis in range(x.dim()) if axis in dims or not dims)


def _result(x: torch.Tensor, dims: tuple[int, ...], dtype: torch.dtype, if_empty: float) -> torch.Tensor:
    shape = [1 if axis in dims else extent for axis, extent in enumerate(x.shape)]
    if x.numel():
        return x.new_empty(shape, dtype=dtype)
    return torch.full(shape, if_empty, dtype=dtype, device=common_device({"input": x}))


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, dims: tuple[int, ...], dtype: torch.dtype, params: ReductionParams | None
    ) -> torch.Tensor:
        ctx.shape, ctx.dtype = x.shape, x.dtype
        total = _result(x, dims, dtype, if_empty=0)
        if x.numel():
            run(formulas.SUM, dims, {"x": x, "sum": total}, {}, params)
        return total

    @staticmethod
    def backward(ctx: Any, dtotal: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return dtotal.to(ctx.dtype).expand(ctx.shape), None, None, None


class _VarMean(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        dims: tuple[int, ...],
        shares: dict[str, float],
        params: ReductionParams | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.save_for_backward(x)
        ctx.set_materialize_grads(False)
        ctx.dims, ctx.shares = dims, shares
        var, mean = (_result(x, dims, x.dtype, if_empty=math.nan) for _ in range(2))
        if x.numel():
            run(formulas.VAR_MEAN, dims, {"x": x, "var": var, "mean": mean}, shares, params)
        return var, mean

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, dvar: torch.Tensor | None, dmean: torch.Tensor | None
    ) -> tuple[torch.Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        if dvar is None:  # an unused variance must not leak its NaN into the mean's gradient
            dx = None if dmean is None else (dmean * ctx.shares["per_element"]).expand(x.shape)
            return dx, None, None, None
        dx = empty_in_order_of(x)
        if x.numel():
            dmean = torch.zeros_like(dvar) if dmean is None else dmean
            tensors = {"x": x, "dvar": dvar.resolve_neg(), "dmean": dmean.resolve_neg(), "dx": dx}
            run(formulas.VAR_MEAN_BACKWARD, ctx.dims, tensors, ctx.shares)
        return dx, None, None, None
