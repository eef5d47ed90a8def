"""The torch op behind `linear_cross_entropy`."""

import math
from typing import Any

import torch
from torch import Tensor

from heuristics import slabs
from schedulers import digest
from schedulers.ops import reductions
from schedulers.ops.base import Call
from schedulers.ops.loss_operators import CROSS_ENTROPY, OVER_LOGITS, SCALED, TARGET_TYPES, mean_of
from schedulers.ops.tensor_checks import check_dtype, loss_dtype
from schedulers.runtime.dispatch import card_of, check_runnable
from schedulers.runtime.slabs import FP16_GRADIENT, Product, Result, run_in_slabs, sum_dtype
from schedulers.torch_internals import key_compile_caches


def saves_memory(x: Tensor, matrix: Tensor) -> bool:
    """Whether the logits are larger than the sum of the matrix's gradient, which slabs keep instead."""
    trains = matrix.requires_grad and torch.is_grad_enabled()
    itemsize = 2 if torch.is_autocast_enabled(x.device.type) else x.element_size()
    return matrix.numel() > 0 and x.shape[0] * itemsize > trains * slabs.SUM_ITEMSIZE * x.shape[1]


def loss_in_slabs(
    x: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int,
    smoothing: float,
) -> Tensor:
    check_dtype("target", target.dtype, TARGET_TYPES["target"])
    factors: list[Any] = [x, matrix, bias]
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        factors = [None if t is None else t.to(torch.get_autocast_dtype(x.device.type)) for t in factors]
    dtype, wide = loss_dtype(factors[0]), sum_dtype(factors[0].dtype)
    # With a loss for each row, their gradients are known only in backward, which makes the logits again.
    is_one = reduction != "none"
    wanted = [is_one and t is not None and t.requires_grad and torch.is_grad_enabled() for t in factors]
    seed = x.new_ones((), dtype=wide)
    if factors[0].dtype == torch.float16:
        seed = (
            seed * FP16_GRADIENT / (1 if weight is None else weight.abs().amax().to(wide).clamp(min=2**-64))
        )
    loss: Tensor = _in_slabs(*factors, target, weight, seed, wanted, is_one, ignore_index, smoothing)[0]
    if reduction == "mean":
        kept = target != ignore_index
        count = kept.sum() if weight is None else (weight[(target * kept).long()].to(wide) * kept).sum()
        # With every row ignored, the loss is NaN and its gradients are zero, as in torch.
        loss = loss / count.where(count != 0, 1) + torch.where(count != 0, 0, math.nan)
    return loss.to(dtype)


def _allocate(
    x: Tensor, matrix: Tensor, bias: Any, target: Any, weight: Any, dy: Any, wanted: list[bool], *rest: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A gradient that is not wanted is empty."""
    wide, shapes = sum_dtype(x.dtype), (x.shape, matrix.shape, matrix.shape[:1])
    dx, dmatrix, dbias = (
        x.new_empty(shape if is_wanted else (0,), dtype=dtype)
        for shape, is_wanted, dtype in zip(shapes, wanted, (x.dtype, wide, wide), strict=True)
    )
    return x.new_empty(() if rest[0] else x.shape[:1], dtype=wide), dx, dmatrix, dbias


@torch.library.custom_op("schedulers::linear_cross_entropy", mutates_args=())
def _in_slabs(
    x: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    dy: Tensor,
    wanted: list[bool],
    is_summed: bool,
    ignore_index: int,
    smoothing: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, and the `wanted` gradients of the first three tensors if the loss's own is `dy`."""
    check_runnable(x.device)
    loss, dx, dmatrix, dbias = _allocate(x, matrix, bias, target, weight, dy, wanted, False)
    results = [
        Result("rows", loss),
        Result("times", dx, matrix),
        Result("columns", dmatrix, x),
        Result("total", dbias),
    ]
    call, dy = Call(("none", ignore_index, smoothing > 0, loss.dtype), (smoothing,)), dy.expand(len(x))
    mean_weight = mean_of(weight, loss.dtype) if weight is not None and smoothing else None
    places = (target * (target != ignore_index)).long()[:, None]

    def maths(rows: slice, slab: list[Tensor]) -> list[Tensor]:
        (logits,) = slab
        losses, normalizer = CROSS_ENTROPY((logits, target[rows], weight), call)
        if any(wanted):
            chosen = logits.gather(1, places[rows])[:, 0]
            OVER_LOGITS((logits, dy[rows], target[rows], weight, mean_weight, normalizer, chosen), call)
        totals = [reductions.sum(logits, 0, dtype=loss.dtype)] if wanted[2] else []
        return [losses, *[logits] * sum(wanted[:2]), *totals]

    layer = slabs.OutputLayer(
        len(x), x.shape[1], len(matrix), x.itemsize, 1 + sum(wanted[:2]), matrix.itemsize * wanted[1]
    )
    bounds = slabs.slab_bounds(len(x), slabs.slab_rows(layer, card_of(x.device)))
    results = [result for result, is_wanted in zip(results, [True, *wanted], strict=True) if is_wanted]
    with torch.autocast(x.device.type, enabled=False):
        run_in_slabs([Product(x, matrix.t(), bias)], maths, results, bounds)
    return reductions.sum(loss) if is_summed else loss, dx, dmatrix, dbias


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.options, ctx.dtype = inputs[7:], inputs[0].dtype
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*((inputs[5], *output[1:]) if ctx.options[0] else inputs[:5]))


def _backward(ctx: Any, dy: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "linear_cross_entropy has no second derivative: use cross_entropy of a linear layer's result"
        )
    wanted = [is_wanted and dy is not None for is_wanted in ctx.needs_input_grad[:3]]
    found: Any = [None] * 3
    if ctx.options[0] and any(wanted):
        seed, *unscaled = ctx.saved_tensors
        scale, call = dy / seed, Call((ctx.dtype,))
        found = [SCALED((t, scale), call)[0] if w else None for t, w in zip(unscaled, wanted, strict=True)]
    elif any(wanted):
        found = _in_slabs(*ctx.saved_tensors, dy, wanted, *ctx.options)[1:]
    return *(t.to(ctx.dtype) if w else None for t, w in zip(found, wanted, strict=True)), *[None] * 7


@_in_slabs.register_fake
def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    key_compile_caches("schedulers", digest.source_digest())  # as for every op: its gradient may have changed
    return _allocate(*arguments)


_in_slabs.register_autograd(_backward, setup_context=_save)
