"""Losses, with torch's signatures and errors."""

import warnings
from numbers import Integral, Real
from operator import index

import torch
from torch import Tensor

from heuristics import ReductionParams
from schedulers.ops.base import Call
from schedulers.ops.like_torch import like_torch
from schedulers.ops.loss_in_slabs import loss_in_slabs, saves_memory
from schedulers.ops.loss_operators import CROSS_ENTROPY, check_probabilities, has_probabilities
from schedulers.ops.loss_terms import loss_from_terms
from schedulers.ops.sharding import is_sharded
from schedulers.ops.tensor_checks import checked, is_autocast, loss_dtype


@like_torch
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    params: ReductionParams | None = None,
    backward_params: ReductionParams | None = None,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`. A target out of range raises, or on a GPU asserts.

    With probabilities or a DTensor, the kernel gives a few numbers for each row, and torch's ops make the
    loss of those. So ranks exchange no logits. `target` and `weight` may be plain if all ranks have the same.
    """
    x, target = checked("input", input), checked("target", target)
    if size_average is not None or reduce is not None:
        reduction = _older_spelling(size_average, reduce)
    _check_options(weight, reduction, ignore_index, label_smoothing)
    check_probabilities(target, x.shape)
    options = (reduction, index(ignore_index), bool(label_smoothing > 0), loss_dtype(x))
    call = Call(options, (float(label_smoothing),), params, backward_params)
    if has_probabilities(x, target) or is_sharded(x):
        return loss_from_terms(x, target, weight, call)
    return CROSS_ENTROPY((x, target, weight), call)[0]


@like_torch
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of `linear(input, linear_weight, linear_bias)`, whose logits never exist whole.

    `input` is (..., features), and `target` has a class index for each of its rows.
    """
    ignored = -100 if ignore_index is None else ignore_index
    _check_options(weight, reduction, ignored, label_smoothing)
    x, matrix, target = (
        checked("input", input),
        checked("linear_weight", linear_weight),
        checked("target", target),
    )
    bias = None if linear_bias is None else checked("linear_bias", linear_bias)
    if x.dim() < 1 or matrix.dim() != 2 or x.shape[-1] != matrix.shape[1]:
        shapes = f"{tuple(x.shape)} and {tuple(matrix.shape)}"
        raise RuntimeError(
            f"input and linear_weight must be (..., features) and (classes, features), not {shapes}"
        )
    if bias is not None and bias.shape != matrix.shape[:1]:
        raise RuntimeError(f"linear_bias must have shape ({len(matrix)},), not {tuple(bias.shape)}")
    _check_one_type(x, {"linear_weight": matrix, "linear_bias": bias})
    check_probabilities(target, (*x.shape[:-1], len(matrix)))
    is_soft = target.is_floating_point()
    if target.shape != x.shape[:-1] and not is_soft:
        shapes = f"{tuple(x.shape[:-1])}, not {tuple(target.shape)}"
        raise ValueError(f"an input of shape {tuple(x.shape)} needs a target of shape {shapes}")
    count = x.shape[:-1].numel()
    rows, targets = x.reshape(count, x.shape[-1]), target.reshape(count, *target.shape[x.dim() - 1 :])
    options = (reduction, index(ignored), float(label_smoothing))
    if is_soft or any(map(is_sharded, (x, matrix))) or not saves_memory(rows, matrix):
        logits = torch.nn.functional.linear(rows, matrix, bias)
        loss = cross_entropy(logits, targets, weight, None, options[1], None, reduction, label_smoothing)
    else:
        loss = loss_in_slabs(rows, matrix, bias, targets, weight, *options)
    return loss.view(x.shape[:-1]) if reduction == "none" else loss


def _check_one_type(x: Tensor, others: dict[str, Tensor | None]) -> None:
    is_cast = is_autocast(x)
    cast = (torch.float16, torch.bfloat16, torch.float32) if is_cast else ()
    for name, other in others.items():
        if other is not None and other.dtype != x.dtype and not (x.dtype in cast and other.dtype in cast):
            raise RuntimeError(f"input and {name} must have the same type, not {x.dtype} and {other.dtype}")


def _check_options(weight: Tensor | None, reduction: str, ignore_index: int, label_smoothing: float) -> None:
    if weight is not None and checked("weight", weight).requires_grad and torch.is_grad_enabled():
        raise RuntimeError("cross_entropy is not differentiable with respect to weight: detach it")
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f'{reduction} is not a valid value for reduction: choose "none", "mean" or "sum"')
    if not isinstance(label_smoothing, (float, Real)):
        raise TypeError(f"label_smoothing must be a number, not {type(label_smoothing).__name__}")
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0. Got: {label_smoothing}")
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, (int, Integral)):
        raise TypeError(f"ignore_index must be an integer, not {type(ignore_index).__name__}")


def _older_spelling(size_average: bool | None, reduce: bool | None) -> str:
    averaged, reduced = (flag is None or flag for flag in (size_average, reduce))
    reduction = "none" if not reduced else "mean" if averaged else "sum"
    if not torch.compiler.is_compiling():
        warnings.warn(f"size_average and reduce are deprecated: use reduction={reduction!r}", stacklevel=4)
    return reduction
