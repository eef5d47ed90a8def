"""What every op asks of its tensors."""

import torch

from heuristics.axes import dense_strides, memory_order
from heuristics.operand import ITEMSIZE

DTYPES = tuple(getattr(torch, name) for name in ITEMSIZE)


def checked(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, in a form whose memory holds its values."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    check_dtype(name, tensor.dtype)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    return tensor.resolve_neg()


def check_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise TypeError(f"{name} has type {dtype}; the supported types are {', '.join(ITEMSIZE)}")


def empty_in_order_of(x: torch.Tensor) -> torch.Tensor:
    """A dense tensor whose axes lie in memory as those of `x` do."""
    if any(stride == 0 and extent > 1 for extent, stride in zip(x.shape, x.stride(), strict=True)):
        return x.new_empty_strided(x.shape, dense_strides(x.shape, memory_order(x.stride())))
    return torch.empty_like(x)
