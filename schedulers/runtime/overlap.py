"""Whether two strided tensors have a byte in common. Ones that only interleave do not."""

from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from schedulers.planning.tensors import Layout

# The exact answer can take exponential time. Slices of one tensor need a few steps, and this many take 0.1 s.
MOST_STEPS = 1 << 20
KEPT_ANSWERS = 4096


def distance(first: Tensor, second: Tensor) -> int | None:
    """In bytes, from one tensor's start to the other's. None for fake tensors of different storages."""
    storage = first.untyped_storage()
    if storage.device.type != "meta":
        return second.data_ptr() - first.data_ptr()
    if storage is not second.untyped_storage():
        return None
    return int(second.storage_offset() * second.itemsize - first.storage_offset() * first.itemsize)


def may_overlap(first: Layout, second: Layout, apart: int) -> bool:
    """`second` starts `apart` bytes after `first`. Strides that are too tangled to decide count as yes."""
    within_reach = -second.span * second.itemsize < apart < first.span * first.itemsize
    return within_reach and _elements_meet(first, second, apart)


@lru_cache(KEPT_ANSWERS)
def _elements_meet(first: Layout, second: Layout, apart: int) -> bool:
    start = 1 + max(0, -apart)  # both addresses must be positive
    try:
        return np.shares_memory(_at(start, first), _at(start + apart, second), MOST_STEPS)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def _at(address: int, layout: Layout) -> Any:
    """An array at a made-up address, for NumPy to do arithmetic on. Its elements must never be read."""
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{layout.itemsize}",
        "shape": layout.shape,
        "strides": tuple(stride * layout.itemsize for stride in layout.strides),
    }
    return SimpleNamespace(__array_interface__=interface)
