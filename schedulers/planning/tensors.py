"""Tensors as planning sees them."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from operator import index
from typing import Any, NamedTuple

from heuristics.device import MAX_ACCESS_BYTES
from heuristics.problem.axes import checked_shape, dense_strides
from heuristics.problem.operand import ANY_ITEMSIZE


@dataclass(frozen=True)
class TensorSpec:
    """A tensor that need not exist. Strides are in elements, and contiguous by default."""

    shape: Sequence[int]
    dtype: Any
    """A name such as "float16", or a torch type."""
    strides: Sequence[int] | None = None
    alignment: int = MAX_ACCESS_BYTES
    """A number of bytes that divides the address."""


class Layout(NamedTuple):
    """A `TensorSpec` with a name and nothing left out: all that a kernel depends on in a tensor."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int

    @property
    def itemsize(self) -> int:
        return ANY_ITEMSIZE[self.dtype]

    @property
    def span(self) -> int:
        """Elements from the tensor's first to its last."""
        return 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))


def layout_of(name: str, tensor: Any, rank: int = 0) -> Layout:
    """Of a `TensorSpec` or a torch tensor, with leading axes of size 1 up to `rank`."""
    if not isinstance(tensor, TensorSpec):
        tensor = _spec_of(name, tensor)
    shape = checked_shape(tensor.shape)
    strides = dense_strides(shape, range(len(shape))) if tensor.strides is None else tensor.strides
    if len(strides) != len(shape):
        raise ValueError(f"{name} has strides {tuple(strides)}, but its shape is {shape}")
    spread = (index(stride) if extent > 1 else 0 for extent, stride in zip(shape, strides, strict=True))
    lead, dtype = rank - len(shape), str(tensor.dtype).removeprefix("torch.")
    if dtype not in ANY_ITEMSIZE:
        raise ValueError(f"{name} has type {dtype!r}; the types are {', '.join(ANY_ITEMSIZE)}")
    return Layout(name, dtype, (1,) * lead + shape, (0,) * lead + tuple(spread), tensor.alignment)


def _spec_of(name: str, tensor: Any) -> TensorSpec:
    if not hasattr(tensor, "untyped_storage"):
        raise TypeError(f"{name} must be a tensor or a TensorSpec, not {type(tensor).__name__}")
    if str(tensor.layout) != "torch.strided" or tensor.is_nested or tensor.is_neg():
        raise ValueError(f"{name} must be a dense tensor, not a sparse, nested or lazily negated one")
    real = tensor.untyped_storage().device.type != "meta"
    address = tensor.data_ptr() if real else index(tensor.storage_offset()) * tensor.element_size()
    return TensorSpec(tensor.shape, tensor.dtype, tensor.stride(), gcd(address, MAX_ACCESS_BYTES))
