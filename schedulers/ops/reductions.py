"""Plain reductions and softmax, with torch's signatures and errors."""

import math
import warnings
from collections.abc import Sequence
from operator import index

import torch
from torch import Tensor

from heuristics import ReductionParams
from schedulers.ops import repeats
from schedulers.ops.base import Call
from schedulers.ops.like_torch import repeatable
from schedulers.ops.reduction_operators import REDUCTIONS, SOFTMAX
from schedulers.ops.tensor_checks import (
    Dims,
    cast_for,
    check_dtype,
    checked,
    reduced_dims,
    result_dtype,
    result_dtypes,
)

Params = ReductionParams | None


@repeatable
def sum(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    params: Params = None,
) -> Tensor:
    """`torch.sum`."""
    return _total("sum", input, dim, keepdim, dtype, out, params)


@repeatable
def mean(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    params: Params = None,
) -> Tensor:
    """`torch.mean`."""
    return _total("mean", input, dim, keepdim, dtype, out, params)


@repeatable
def amax(
    input: Tensor, dim: Dims = (), keepdim: bool = False, *, out: Tensor | None = None, params: Params = None
) -> Tensor:
    """`torch.amax`."""
    return _extreme("amax", input, dim, keepdim, out, params)


@repeatable
def amin(
    input: Tensor, dim: Dims = (), keepdim: bool = False, *, out: Tensor | None = None, params: Params = None
) -> Tensor:
    """`torch.amin`."""
    return _extreme("amin", input, dim, keepdim, out, params)


@repeatable
def argmax(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    params: Params = None,
) -> Tensor:
    """`torch.argmax`. Several axes count as one, flattened in order."""
    return _extreme("argmax", input, dim, keepdim, out, params)


@repeatable
def argmin(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    params: Params = None,
) -> Tensor:
    """`torch.argmin`. Several axes count as one, flattened in order."""
    return _extreme("argmin", input, dim, keepdim, out, params)


@repeatable
def logsumexp(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    out: Tensor | None = None,
    params: Params = None,
) -> Tensor:
    """`torch.logsumexp`."""
    x = checked("input", input)
    dtype = result_dtype("logsumexp", x) if out is None else _dtype_of("logsumexp", out)
    return _into(out, _reduce("logsumexp", x, reduced_dims(x, dim), keepdim, dtype, params)[0])


@repeatable
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
    params: Params = None,
) -> Tensor:
    """`torch.var`."""
    return _into(out, _moments("var", input, dim, unbiased, keepdim, correction, out, params)[0])


@repeatable
def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    params: Params = None,
) -> tuple[Tensor, Tensor]:
    """`torch.var_mean`."""
    variance, average = _moments("var_mean", input, dim, unbiased, keepdim, correction, None, params)
    return variance, average


@repeatable
def softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int | torch.dtype = 3,
    dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    params: Params = None,
    backward_params: Params = None,
) -> Tensor:
    """`torch.nn.functional.softmax`, or `torch.softmax`, whose third argument is the type."""
    return _softmax("softmax", input, dim, _stacklevel, dtype, out, params, backward_params)


@repeatable
def log_softmax(
    input: Tensor,
    dim: int | None = None,
    _stacklevel: int | torch.dtype = 3,
    dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    params: Params = None,
    backward_params: Params = None,
) -> Tensor:
    """`torch.nn.functional.log_softmax`, or `torch.log_softmax`, whose third argument is the type."""
    return _softmax("log_softmax", input, dim, _stacklevel, dtype, out, params, backward_params)


def _reduce(
    op: str,
    x: Tensor,
    dims: tuple[int, ...],
    keepdim: bool,
    dtype: torch.dtype,
    params: Params,
    correction: float = 0,
) -> Sequence[Tensor]:
    if not isinstance(keepdim, bool):
        raise TypeError(f"keepdim must be True or False, not {keepdim!r}")
    return REDUCTIONS[op]((x,), Call((dims, keepdim, dtype, float(correction)), (), params))


def _total(
    op: str,
    x: Tensor,
    dim: Dims,
    keepdim: bool,
    dtype: torch.dtype | None,
    out: Tensor | None,
    params: Params,
) -> Tensor:
    x, dtype = cast_for(
        op, checked("input", x), _dtype_of(op, out) if dtype is None and out is not None else dtype
    )
    return _into(out, _reduce(op, x, reduced_dims(x, dim), keepdim, dtype, params)[0])


def _extreme(op: str, x: Tensor, dim: Dims, keepdim: bool, out: Tensor | None, params: Params) -> Tensor:
    dims, indexed = reduced_dims(checked("input", x), dim), op.startswith("arg")
    for axis in dims if x.numel() == 0 else ():
        if dim is None or dim in ((), []):
            error = IndexError if indexed else RuntimeError
            raise error(f"{op}(): Expected reduction dim to be specified for input.numel() == 0.")
        if x.shape[axis] == 0:
            raise IndexError(f"{op}(): Expected reduction dim {axis} to have non-zero size.")
    return _into(out, _reduce(op, x, dims, keepdim, torch.int64 if indexed else x.dtype, params)[0])


def _moments(
    op: str,
    x: Tensor,
    dim: Dims,
    unbiased: bool | None,
    keepdim: bool,
    correction: float | None,
    out: Tensor | None,
    params: Params,
) -> Sequence[Tensor]:
    if isinstance(dim, bool) and unbiased is None:  # torch's var(input, unbiased)
        dim, unbiased = None, dim
    if unbiased is not None and correction is not None:
        raise TypeError(f"{op} takes unbiased or correction, not both")
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    dims = reduced_dims(checked("input", x), dim)
    if not torch.compiler.is_compiling() and (count := math.prod(x.shape[d] for d in dims)) <= correction:
        message = f"{op}(): degrees of freedom is <= 0: {count} values with correction {correction}"
        _warn(message)
    return _reduce(op, x, dims, keepdim, x.dtype if out is None else _dtype_of(op, out), params, correction)


def _softmax(
    op: str,
    x: Tensor,
    dim: int | None,
    third: int | torch.dtype,
    dtype: torch.dtype | None,
    out: Tensor | None,
    params: Params,
    backward_params: Params,
) -> Tensor:
    x, dtype = checked("input", x), third if isinstance(third, (torch.dtype, type)) else dtype
    # Autocast leaves a call with `out` alone.
    x, dtype = cast_for(op, x, x.dtype if dtype is None and out is not None else dtype)
    if dim is None:
        if not torch.compiler.is_compiling():
            _warn(f"Implicit dimension choice for {op} has been deprecated: pass dim.")
        dim = 0 if x.dim() in (0, 1, 3) else 1
    y = SOFTMAX[op]((x,), Call((reduced_dims(x, index(dim)), dtype), (), params, backward_params))[0]
    return y if out is None else _into(out, y)


def _warn(message: str) -> None:
    repeats.note(None)
    warnings.warn(message, stacklevel=5)


def _dtype_of(op: str, out: Tensor) -> torch.dtype:
    """A result takes the type of `out`, under autocast too."""
    check_dtype("out", checked("out", out).dtype, result_dtypes(op))
    return out.dtype


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is None:
        return result
    if result.requires_grad or (checked("out", out).requires_grad and torch.is_grad_enabled()):
        raise RuntimeError("functions with out=... arguments don't support automatic differentiation")
    if (out.dtype, out.device) != (result.dtype, result.device):
        raise RuntimeError(f"out must be {result.dtype} on {result.device}, not {out.dtype} on {out.device}")
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
