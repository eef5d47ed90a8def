"""Gradient clipping, with torch's signature."""

import math
from collections.abc import Iterable
from functools import partial, reduce

import torch
from torch import Tensor

from schedulers.ops.list_operators import NORM_OF_EACH, SCALE_EACH, norms_of, scale
from schedulers.ops.sharding import is_sharded
from schedulers.ops.tensor_checks import check_dense, check_dtype
from schedulers.runtime.many_tensors import known_kind, listing_of
from schedulers.runtime.slabs import sum_dtype
from schedulers.torch_internals import is_watched


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, for a `norm_type` above 0. `foreach` makes no difference."""
    order, given = float(norm_type), [parameters] if isinstance(parameters, Tensor) else parameters
    if not order > 0:
        raise ValueError(f"norm_type must be above 0, not {norm_type}")
    gradients = [gradient for gradient in [parameter.grad for parameter in given] if gradient is not None]
    if not gradients:
        return torch.tensor(0.0)
    if order == math.inf and not all(gradient.numel() for gradient in gradients):
        raise RuntimeError("a gradient is empty, so it has no largest element for norm_type=inf")
    factor_of = partial(_total_and_factor, order, float(max_norm), error_if_nonfinite)
    is_compiling = torch.compiler.is_compiling()
    # Gradients like those of an earlier call skip the checks and the dispatcher, and are listed only once.
    if not is_compiling and not is_watched() and (kind := known_kind(gradients)):
        listing, dtype = listing_of(gradients, kind), reduce(torch.promote_types, set(kind.dtypes))
        total, factor = factor_of(norms_of(gradients, listing, order, sum_dtype(dtype)), dtype)
        scale(gradients, listing, factor)
    else:
        groups = _by_device(gradients)
        dtype = reduce(torch.promote_types, [gradient.dtype for gradient in gradients])
        norms = [NORM_OF_EACH(group, order, sum_dtype(dtype)).to(gradients[0].device) for group in groups]
        total, factor = factor_of(torch.cat(norms), dtype)
        for group in groups:
            SCALE_EACH(group, factor)
    if not is_compiling:
        torch.autograd.graph.increment_version(gradients)
    return total


def _by_device(gradients: list[Tensor]) -> list[list[Tensor]]:
    groups: dict[torch.device, list[Tensor]] = {}
    for gradient in gradients:
        check_dense("a gradient", gradient)
        check_dtype("a gradient", gradient.dtype)
        if is_sharded(gradient):
            raise TypeError("a gradient is a DTensor: clip those with torch.nn.utils.clip_grad_norm_")
        groups.setdefault(gradient.device, []).append(gradient)
    return list(groups.values())


def _total_and_factor(
    order: float, max_norm: float, must_be_finite: bool, norms: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    total = torch.linalg.vector_norm(norms, order).to(dtype)
    if must_be_finite and not total.isfinite():
        raise RuntimeError(
            f"The total norm of order {order} for gradients from `parameters` is non-finite, so it cannot be "
            "clipped. To scale the gradients by it anyway, set error_if_nonfinite=False"
        )
    return total, (max_norm / (total.to(norms.dtype) + 1e-6)).clamp_(max=1.0)
