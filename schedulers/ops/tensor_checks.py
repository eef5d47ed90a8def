"""What every op asks of its tensors and axes."""

from collections.abc import Sequence
from operator import index
from typing import Any

import torch
from torch import Tensor

from heuristics.problem.axes import dense_strides, memory_order
from heuristics.problem.operand import INTEGER_ITEMSIZE, ITEMSIZE
from schedulers.torch_internals import AUTOCAST_TO_FP32

DTYPES = tuple(getattr(torch, name) for name in ITEMSIZE)
WITH_INTEGERS = (*DTYPES, torch.bool, *(getattr(torch, name) for name in INTEGER_ITEMSIZE))

_PYTHON_TYPES = {float: torch.float64, int: torch.int64, bool: torch.bool}

Dims = int | Sequence[int] | None


class UnsupportedType(TypeError, NotImplementedError):
    """torch raises the second, which is a RuntimeError, for a type that has no kernel."""


def checked(name: str, tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    return tensor


def check_dense(name: str, tensor: Tensor) -> None:
    # torch.compile traces no sparse tensor, and forbids a look at `layout` inside a backward.
    if checked(name, tensor).is_nested or (
        not torch.compiler.is_compiling() and tensor.layout != torch.strided
    ):
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")


def check_dtype(name: str, dtype: torch.dtype, supported: Sequence[torch.dtype] = DTYPES) -> None:
    if dtype not in supported:
        names = ", ".join(str(each).removeprefix("torch.") for each in supported)
        raise UnsupportedType(f"{name} has type {dtype}; the supported types are {names}")


def result_dtype(op: str, x: Tensor) -> torch.dtype:
    """Where autocast would cast the input to fp32, the kernel reads it as it is and writes fp32."""
    if not x.is_floating_point():
        if op not in ("sum", "logsumexp"):
            check_dtype("input", x.dtype)
        return torch.int64 if op == "sum" else torch.get_default_dtype()
    widened = op in AUTOCAST_TO_FP32 and x.is_cuda and torch.is_autocast_enabled("cuda")
    return torch.float32 if widened and x.dtype != torch.float64 else x.dtype


def is_autocast(x: Tensor) -> bool:
    return (x.is_cuda or x.is_cpu) and torch.is_autocast_enabled(x.device.type)


def loss_dtype(logits: Tensor) -> torch.dtype:
    """Autocast gives a loss in fp32 on every device. In fp16, its scaled gradient would overflow."""
    check_dtype("input", logits.dtype)
    return torch.float32 if is_autocast(logits) and logits.dtype != torch.float64 else logits.dtype


def result_dtypes(op: str) -> Sequence[torch.dtype]:
    """Those that `dtype=` or `out=` may ask for."""
    return WITH_INTEGERS if op == "sum" else DTYPES


def cast_for(op: str, x: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, torch.dtype]:
    """The input and the result's type, for an op with a `dtype` argument."""
    if dtype is None:
        return x, result_dtype(op, x)
    if isinstance(dtype, type):  # torch takes Python's types too
        dtype = _PYTHON_TYPES.get(dtype, dtype)
    check_dtype("input", x.dtype, WITH_INTEGERS)
    check_dtype("dtype", dtype, result_dtypes(op))
    # torch rounds each element first, so a narrower type takes a copy.
    return x if torch.promote_types(x.dtype, dtype) == dtype else x.to(dtype), dtype


def reduced_dims(x: Tensor, dim: Dims) -> tuple[int, ...]:
    """Sorted, and from 0. No dim means all of them."""
    if type(dim) is int and -(rank := x.dim()) <= dim < rank:  # most calls, at a fifth of the cost
        return (dim % rank,)
    several = isinstance(dim, (tuple, list, range))
    axes: Any = () if dim is None else dim if several else (dim,)
    rank = max(x.dim(), 1)
    dims: list[int] = []
    for axis in map(index, axes):
        if not -rank <= axis < rank:
            raise IndexError(
                f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {axis})"
            )
        if axis % rank in dims:
            raise RuntimeError(f"dim {axis % rank} appears multiple times in the list of dims")
        dims.append(axis % rank)
    return tuple([axis for axis in range(x.dim()) if axis in dims or not dims])


def kept_shape(x: Tensor, dims: Sequence[int]) -> list[int]:
    return [1 if axis in dims else extent for axis, extent in enumerate(x.shape)]


def empty_in_order_of(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A dense tensor whose axes lie in memory as those of `x` do."""
    if any(stride == 0 and extent > 1 for extent, stride in zip(x.shape, x.stride(), strict=True)):
        return x.new_empty_strided(x.shape, dense_strides(x.shape, memory_order(x.stride())), dtype=dtype)
    return torch.empty_like(x, dtype=dtype)
