"""Gradient clipping, with torch's signature."""

from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor

from schedulers.ops.list_operators import NORM_OF_EACH, SCALE_EACH
from schedulers.ops.sharding import is_sharded
from schedulers.ops.tensor_checks import check_dense, check_dtype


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
    # Each kind is checked once: a model has hundreds of gradients, and the GPU waits while Python looks.
    kinds = {(type(g), g.layout, g.dtype, g.device): g for g in gradients}.values()
    for gradient in kinds:
        check_dense("a gradient", gradient)
        check_dtype("a gradient", gradient.dtype)
        if is_sharded(gradient):
            raise TypeError("a gradient is a DTensor: clip those with torch.nn.utils.clip_grad_norm_")
    devices, dtype = (
        dict.fromkeys(g.device for g in kinds),
        reduce(torch.promote_types, [g.dtype for g in kinds]),
    )
    groups = [[g for g in gradients if g.device == d] for d in devices] if len(devices) > 1 else [gradients]
    wide = torch.promote_types(dtype, torch.float32)
    norms = [NORM_OF_EACH(group, order, wide).to(gradients[0].device) for group in groups]
    total: Tensor = torch.linalg.vector_norm(torch.cat(norms) if len(norms) > 1 else norms[0], order).to(
        dtype
    )
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"The total norm of order {order} for gradients from `parameters` is non-finite, so it cannot be "
            "clipped. To scale the gradients by it anyway, set error_if_nonfinite=False"
        )
    factor = (float(max_norm) / (total.to(wide) + 1e-6)).clamp(max=1.0)
    for group in groups:
        SCALE_EACH(group, factor.to(group[0].device))
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(gradients)
    return total
