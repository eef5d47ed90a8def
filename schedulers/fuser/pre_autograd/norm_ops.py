"""What `norms` puts in the place of torch's ops. Autograd traces through each of them."""

from typing import Any

import torch
from torch import Tensor

from schedulers.fuser.pre_autograd.replacing import define, turned_back
from schedulers.torch_internals import max_pool


class _GroupNorm(torch.autograd.Function):
    """On a view as (batch, group, channel, ...), which any layout allows."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float
    ) -> Tensor:
        wide, ctx.eps = _grouped(x, groups), eps
        mean, rstd = _statistics(wide, eps)
        ctx.save_for_backward(x, weight, bias, mean, rstd)
        y = (wide - mean) * (rstd if weight is None else rstd * _by_channel(weight, wide))
        return (y if bias is None else y + _by_channel(bias, wide)).flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight, bias, mean, rstd = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative, which must see that they depend on x
            mean, rstd = _statistics(_grouped(x, mean.shape[1]), ctx.eps)
        centred, dz = _grouped(x, mean.shape[1]) - mean, _grouped(dy, mean.shape[1])
        group, others = tuple(range(2, dz.dim())), (0, *range(3, dz.dim()))
        scaled = dz * (rstd if weight is None else rstd * _by_channel(weight, dz))
        pull = (scaled * centred).mean(group, keepdim=True) * rstd * rstd
        dx = centred * -pull + scaled - scaled.mean(group, keepdim=True)  # first, so that it sets the layout
        _, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        dweight = (
            (dz * rstd * centred).sum(others).view(weight.shape).to(weight.dtype) if wants_weight else None
        )
        dbias = dz.sum(others).view(bias.shape).to(bias.dtype) if wants_bias else None
        return dx.flatten(1, 2).to(x.dtype), dweight, dbias, None, None


def _statistics(grouped: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    var, mean = torch.var_mean(grouped, tuple(range(2, grouped.dim())), correction=0, keepdim=True)
    return mean, (var + eps).rsqrt()


def _grouped(x: Tensor, groups: int) -> Tensor:
    return torch.unflatten(x.to(torch.promote_types(x.dtype, torch.float32)), 1, (groups, -1))


def _by_channel(vector: Tensor, grouped: Tensor) -> Tensor:
    return vector.to(grouped.dtype).view(1, *grouped.shape[1:3], *[1] * (grouped.dim() - 3))


def _group_norm(
    x: Tensor, weight: Any, bias: Any, groups: int, eps: float, dtype: torch.dtype, order: Any
) -> Tensor:
    # Inductor drops all these copies. Where torch saves a copy, the model may overwrite the original, and
    # torch lets nothing write into a view that such a function made.
    copies = [tensor if tensor is None else tensor.clone() for tensor in (x, weight, bias)]
    y: Tensor = _GroupNorm.apply(*copies, groups, eps).to(dtype, copy=True)
    return y if order is None else turned_back(y.permute(order).contiguous(), order)


class _Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.relu()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return torch.where(ctx.saved_tensors[0] <= 0, 0.0, dy)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *window: Any) -> Any:
        y, offsets = max_pool.POOL(x, *window)
        ctx.save_for_backward(offsets)
        ctx.rest = (x.shape[-2:], *window)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        unpool = max_pool.differentiable_unpool if torch.is_grad_enabled() else max_pool.UNPOOL
        return unpool(dy, *ctx.saved_tensors, *ctx.rest), None, None, None, None


@torch.library.custom_op("schedulers::snapshot", mutates_args=())
def _snapshot(x: Tensor) -> Tensor:
    """A copy that Inductor cannot drop. Backward would otherwise read an input that has been overwritten."""
    return x.clone()


_snapshot.register_fake(torch.empty_like)
_snapshot.register_autograd(lambda ctx, dy: dy)
SNAPSHOT = torch.ops.schedulers.snapshot.default

_GROUPS = "Tensor x, Tensor? weight, Tensor? bias, int groups, float eps, ScalarType dtype, int[]? order"
GROUP_NORM = define("spelled_group_norm", _GROUPS, _group_norm)
RELU = define("spelled_relu", "Tensor x", _Relu.apply)
_WINDOW = "Tensor x, int[] kernel, int[] stride, int[] padding, bool ceil_mode"
MAX_POOL = define("spelled_max_pool", _WINDOW, _MaxPool.apply)
