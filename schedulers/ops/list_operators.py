"""The torch ops on lists of tensors: each one's norm, and scaling them all in place."""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from heuristics.problem.axes import memory_order
from schedulers.codegen.addressing.listed import ROW_FACTOR, ROW_LIST
from schedulers.formulas import x
from schedulers.ir.fusion import Fusion
from schedulers.ir.value import Value, scalar, tensor, where
from schedulers.ops.tensor_checks import check_dtype
from schedulers.runtime.many_tensors import Listing, known_kind, listing_of, new_kind, run_on_rows

_has_elements, _order = Value("input", detail=ROW_LIST) > 0, scalar("order")
_SCALING = Fusion("scale_each", x=x * where(_has_elements, tensor(ROW_FACTOR), 1))


@cache
def norm_fusions(order: float | None) -> tuple[Fusion, Fusion]:
    """For each row, and then for each tensor from its rows' results. None stands for any other order."""
    if order == math.inf:
        part = whole = x.abs().amax()
    elif order == 1:
        part = whole = x.abs().sum()
    elif order == 2:
        part, whole = (x * x).sum(), x.sum().sqrt()
    else:
        part, whole = (x.abs() ** _order).sum(), x.sum() ** (1 / _order)
    return (
        Fusion("norm_of_rows", y=where(_has_elements, part, 0)),
        Fusion("norm_of_each", y=where(_has_elements, whole, 0)),
    )


def fusions_for(order: float) -> tuple[Fusion, Fusion]:
    return norm_fusions(order if order in (1, 2, math.inf) else None)


def norms_of(tensors: Sequence[Tensor], listing: Listing, order: float, dtype: torch.dtype) -> Tensor:
    table, (of_rows, of_each) = listing.table, fusions_for(order)
    is_wide = dtype == torch.float64 or any(rows.dtype == torch.float64 for rows in listing.launches)
    wide = torch.float64 if is_wide else torch.float32
    partials = table.new_empty(max(1, listing.per_tensor.first), dtype=wide)
    for rows in listing.launches:
        run_on_rows(
            of_rows,
            rows,
            table,
            tensors[rows.origin],
            order,
            y=partials[rows.first :] if rows.first else partials,
        )
    norms = table.new_empty(listing.per_tensor.number, dtype=dtype)
    run_on_rows(of_each, listing.per_tensor._replace(dtype=wide), table, partials, order, y=norms)
    return norms if listing.per_tensor.number == len(tensors) else norms[: len(tensors)].clone()


def scale(tensors: Sequence[Tensor], listing: Listing, factor: Tensor) -> None:
    for rows in listing.launches:
        run_on_rows(_SCALING, rows, listing.table, tensors[rows.origin], 0.0, **{ROW_FACTOR: factor})


def _listed(tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Listing]:
    """With a copy of each that has gaps or repeats. The order of its elements in memory does not matter."""
    if not (kind := known_kind(tensors)):
        for each in tensors:
            check_dtype("a tensor", each.dtype)
        tensors = [
            t if t.permute(memory_order(t.stride())).is_contiguous() else t.contiguous() for t in tensors
        ]
        kind = known_kind(tensors) or new_kind(tensors)
    return tensors, listing_of(tensors, kind)


def _norms(tensors: Sequence[Tensor], order: float, dtype: torch.dtype) -> Tensor:
    return norms_of(*_listed(tensors), order, dtype)


def _scale(tensors: Sequence[Tensor], factor: Tensor) -> None:
    dense, listing = _listed(tensors)
    scale(dense, listing, factor.to(listing.table.device))
    if dense is not tensors:
        for given, scaled in zip(tensors, dense, strict=True):
            if scaled is not given:
                given.copy_(scaled)


_library = torch.library.Library("schedulers", "FRAGMENT")
_ANY_LAYOUT = [torch.Tag.flexible_layout]
_library.define("norm_of_each(Tensor[] tensors, float order, ScalarType dtype) -> Tensor", tags=_ANY_LAYOUT)
_library.define("scale_each(Tensor(a!)[] tensors, Tensor factor) -> ()", tags=_ANY_LAYOUT)
_library.impl("norm_of_each", _norms, "CompositeExplicitAutograd")
_library.impl("scale_each", _scale, "CompositeExplicitAutograd")
# Their tensors must be on one device, and hold floats. A norm's order must be above 0.
NORM_OF_EACH, SCALE_EACH = torch.ops.schedulers.norm_of_each.default, torch.ops.schedulers.scale_each.default
torch.library.register_fake(
    NORM_OF_EACH, lambda tensors, order, dtype: tensors[0].new_empty(len(tensors), dtype=dtype), lib=_library
)
torch.library.register_fake(SCALE_EACH, lambda tensors, factor: None, lib=_library)
