"""Runs matrix products, and the maths that follows them, a slab of rows at a time."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from heuristics.arithmetic import cdiv
from heuristics.device import LINE_BYTES, MAX_ACCESS_BYTES

# In fp16, the largest gradient that goes into a slab is scaled to about this, whatever the loss's own scale.
# A probability of one in a million then keeps its digits, and a slope of 2,000 is still finite.
FP16_GRADIENT = 16.0


class Product(NamedTuple):
    """The logits `rows @ matrix + bias`."""

    rows: Tensor
    matrix: Tensor
    bias: Tensor | None = None


class Result(NamedTuple):
    """A whole tensor, and what each slab's value does to it:

    - "rows": it is the slab's rows.
    - "total": it is added.
    - "times": `value @ factor` is the slab's rows, as in the gradient of the hidden states.
    - "columns": `value.T @ factor[rows]` is added, as in the gradient of the matrix.
    """

    kind: str
    whole: Tensor
    factor: Tensor | None = None


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """In 16 bits, a sum over many slabs would lose the small ones."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def row_stride(width: int, dtype: torch.dtype) -> int:
    """Of the logits. cuBLAS is several times slower on rows that are not aligned."""
    if width * dtype.itemsize % MAX_ACCESS_BYTES == 0:
        return width
    return cdiv(width * dtype.itemsize, LINE_BYTES) * LINE_BYTES // dtype.itemsize


def run_in_slabs(
    products: Sequence[Product],
    maths: Callable[[slice, list[Tensor]], Sequence[Tensor]],
    results: Sequence[Result],
    bounds: Sequence[int],
) -> None:
    """`maths` gets a slab's rows and its logits, which it may overwrite. It gives a value for each result."""
    longest = max(end - start for start, end in pairwise(bounds))
    rooms = [_room_for(product.matrix, longest) for product in products]
    for start, end in pairwise(bounds):
        rows, logits = slice(start, end), [room[: end - start] for room in rooms]
        for (left, matrix, bias), out in zip(products, logits, strict=True):
            for part in _parts_of(out):
                if bias is None:
                    torch.mm(left[rows], matrix[:, part], out=out[:, part])
                else:
                    torch.addmm(bias[part], left[rows], matrix[:, part], out=out[:, part])
        _put(maths(rows, logits), results, rows)


def _room_for(matrix: Tensor, rows: int) -> Tensor:
    width = matrix.shape[1]
    return matrix.new_empty(rows, row_stride(width, matrix.dtype))[:, :width]


def _parts_of(logits: Tensor) -> list[slice]:
    """cuBLAS's fast kernels also need whole vectors in a row. So odd columns get a call of their own."""
    width = logits.shape[1]
    even = width - width % (MAX_ACCESS_BYTES // logits.itemsize)
    return [slice(start, end) for start, end in pairwise((0, even, width)) if start < end]


def _put(values: Sequence[Tensor], results: Sequence[Result], rows: slice) -> None:
    for value, (kind, whole, factor) in zip(values, results, strict=True):
        if factor is None and kind == "rows":
            whole[rows] = value
        elif factor is None:
            (whole.add_ if rows.start else whole.copy_)(value)
        elif kind == "times":
            first, *rest = _parts_of(value)
            torch.mm(value[:, first], factor[first], out=whole[rows])
            for part in rest:
                whole[rows].addmm_(value[:, part], factor[part])
        else:
            for part in _parts_of(value):
                _add_product(whole[part], value[:, part].t(), factor[rows], is_first=not rows.start)


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    if total.stride(1) != 1:
        total, left, right = total.t(), right.t(), left.t()
    # With beta at 0, what `total` holds is not read.
    if total.is_cuda and total.dtype != left.dtype:
        torch.addmm(total, left, right, total.dtype, beta=0 if is_first else 1, out=total)
    else:  # only cuBLAS has a result that is wider than the factors
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=0 if is_first else 1)
