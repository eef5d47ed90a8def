"""Losses, with torch's signatures and errors."""

import warnings
from numbers import Integral, Real
from operator import index

import torch
from torch import Tensor

from heuristics import ReductionParams
from schedulers.ops.base import Call
from schedulers.ops.like_torch import like_torch
from schedulers.ops.loss_operators import CROSS_ENTROPY
from schedulers.ops.tensor_checks import checked, result_dtype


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
    """`torch.nn.functional.cross_entropy`, for a `target` of class indices."""
    x = checked("input", input)
    if checked("target", target).is_floating_point() and target.shape == x.shape:
        raise NotImplementedError(
            "target must hold class indices, not probabilities. "
            "For those, use -(target * log_softmax(input, 1)).sum(1)"
        )
    if weight is not None and checked("weight", weight).requires_grad and torch.is_grad_enabled():
        raise RuntimeError("cross_entropy is not differentiable with respect to weight: detach it")
    if size_average is not None or reduce is not None:
        reduction = _older_spelling(size_average, reduce)
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f'{reduction} is not a valid value for reduction: choose "none", "mean" or "sum"')
    if not isinstance(label_smoothing, (float, Real)):
        raise TypeError(f"label_smoothing must be a number, not {type(label_smoothing).__name__}")
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0. Got: {label_smoothing}")
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, (int, Integral)):
        raise TypeError(f"ignore_index must be an integer, not {type(ignore_index).__name__}")
    # Autocast gives a loss the type that it gives a log_softmax.
    options = (reduction, index(ignore_index), bool(label_smoothing > 0), result_dtype("log_softmax", x))
    call = Call(options, (float(label_smoothing),), params, backward_params)
    return CROSS_ENTROPY((x, target, weight), call)[0]


def _older_spelling(size_average: bool | None, reduce: bool | None) -> str:
    averaged, reduced = (flag is None or flag for flag in (size_average, reduce))
    reduction = "none" if not reduced else "mean" if averaged else "sum"
    if not torch.compiler.is_compiling():
        warnings.warn(f"size_average and reduce are deprecated: use reduction={reduction!r}", stacklevel=4)
    return reduction
