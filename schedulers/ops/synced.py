"""A batch norm whose batch is spread over the ranks of a process group. Each direction has one collective."""

import math
from typing import Any

import torch
from torch import Tensor, distributed

from schedulers.ops.base import Call
from schedulers.ops.norm_checks import check_vectors
from schedulers.ops.norms import batch_norm, checked_numbers
from schedulers.ops.reduction_operators import REDUCTIONS
from schedulers.ops.synced_operators import INPUT_GRADIENT, MERGE, SUMS
from schedulers.ops.tensor_checks import checked

# torch renamed it between the releases that this library supports.
_GATHER = "all_gather_single" if hasattr(distributed, "all_gather_single") else "all_gather_into_tensor"


def sync_batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    residual: Tensor | None,
    activation: str | None,
    group: Any,
) -> Tensor:
    """In training. A rank's batch may have any size, or be empty, and the host never waits for the GPU."""
    numbers = checked_numbers(momentum, eps, training=True)
    # Before the collective, so that bad input changes no running statistics.
    affine = {name: checked(name, t) for name, t in (("weight", weight), ("bias", bias)) if t is not None}
    check_vectors(affine, x.shape[1], updated=False)
    if residual is not None and checked("residual", residual).shape != x.shape:
        residual = residual.expand(x.shape)
    gathered = _gathered_moments(x.detach(), group)
    statistics = MERGE((*gathered.unbind(1), running_mean, running_var), Call((), numbers))
    y: Tensor = _Normalize.apply(x, weight, bias, residual, *statistics, numbers[1], activation, group)
    return y


def _gathered_moments(x: Tensor, group: Any) -> Tensor:
    """Of shape (ranks, 3, channels): each rank's count, mean and biased variance."""
    channels, dims = x.shape[1], (0, *range(2, x.dim()))
    wide = torch.promote_types(x.dtype, torch.float32)
    if count := math.prod([x.shape[axis] for axis in dims]):
        var, mean = REDUCTIONS["var_mean"]((x,), Call((dims, False, wide, 0.0)))
        own = torch.cat([torch.full_like(mean, count), mean, var])
    else:
        own = x.new_zeros(3 * channels, dtype=wide)
    gathered = own.new_empty(distributed.get_world_size(group) * 3 * channels)
    getattr(distributed, _GATHER)(gathered, own, group=group)
    return gathered.view(-1, 3, channels)


class _Normalize(torch.autograd.Function):
    """Applies the whole batch's statistics. Its backward counts their dependence on every rank's input."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, weight, bias, residual, mean, var, rstd, count, eps, activation, group = arguments
        ctx.activation, ctx.group = activation, group
        ctx.save_for_backward(x, count, mean, rstd, weight, bias, residual if activation else None)
        return batch_norm(x, mean, var, weight, bias, eps=eps, residual=residual, activation=activation)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, count, *saved = ctx.saved_tensors
        tensors, call = (x, dy, *saved), Call((ctx.activation,))
        # As in torch, the parameters get this rank's share: DistributedDataParallel combines those.
        shares = SUMS(tensors, call)
        # Even if this rank's input needs no gradient: another's may, and that rank would wait for ever.
        totals = torch.stack([*shares]).detach()
        distributed.all_reduce(totals, group=ctx.group)
        dx, *rest = INPUT_GRADIENT((*tensors, totals[0], totals[1], count), call)
        gradients = (dx, *shares, rest[0] if rest else dy)
        return (*[g if ctx.needs_input_grad[i] else None for i, g in enumerate(gradients)], *[None] * 7)
