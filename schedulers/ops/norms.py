"""Normalizations, with torch's signatures and errors. Each gives activation(norm(input) + residual)."""

from collections.abc import Sequence
from numbers import Real
from operator import index
from typing import Any

import torch
from torch import Tensor

from heuristics import ReductionParams
from schedulers.ops.activations import check_activation
from schedulers.ops.base import Call
from schedulers.ops.like_torch import repeatable
from schedulers.ops.norm_operators import INSTANCE_NORM_UPDATE, NORMS
from schedulers.ops.tensor_checks import checked, result_dtype

Params = ReductionParams | None

_FP32_EPSILON, _FP64_EPSILON = 2.0**-23, 2.0**-52


@repeatable
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    params: Params = None,
    backward_params: Params = None,
) -> Tensor:
    """`torch.nn.functional.batch_norm`."""
    if checked("input", input).dim() == 1 and input.numel() == 0:  # torch takes this for no channels
        return batch_norm(input[None], running_mean, running_var, weight, bias, training, momentum, eps)[0]
    if not training and (running_mean is None or running_var is None):
        raise RuntimeError(
            f"running_{'mean' if running_mean is None else 'var'} must be defined in evaluation mode"
        )
    _check_constant(running_mean, running_var)
    numbers = checked_numbers(momentum, eps, training)
    op, used = ("batch_norm", numbers) if training else ("batch_norm_eval", numbers[1:])
    tensors = [input, weight, bias, residual, running_mean, running_var]
    return _normalize(op, tensors, 0, used, activation, params, backward_params)[0]


@repeatable
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    params: Params = None,
    backward_params: Params = None,
) -> Tensor:
    """`torch.nn.functional.instance_norm`."""
    _check_constant(running_mean, running_var)
    tensors, running = [checked("input", input), weight, bias, residual], [running_mean, running_var]
    rest = (0, (_number("eps", eps),), activation, params, backward_params)
    if not use_input_stats:
        if running_mean is None or running_var is None:
            raise RuntimeError(
                "Expected running_mean and running_var to be defined when use_input_stats is false"
            )
        return _normalize("batch_norm_eval", tensors + running, *rest)[0]
    y, mean, _, var = _normalize("instance_norm", tensors, *rest)
    if (running_mean is not None or running_var is not None) and y.numel() > 0:
        INSTANCE_NORM_UPDATE(
            (mean, var, *running), Call((y.numel() // mean.numel(),), (_number("momentum", momentum),))
        )
    return y


@repeatable
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    params: Params = None,
    backward_params: Params = None,
) -> Tensor:
    """`torch.nn.functional.group_norm`."""
    if not isinstance(num_groups, (int, torch.SymInt)):
        num_groups = index(num_groups)
    tensors, numbers = [checked("input", input), weight, bias, residual], (_number("eps", eps),)
    return _normalize("group_norm", tensors, num_groups, numbers, activation, params, backward_params)[0]


@repeatable
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    params: Params = None,
    backward_params: Params = None,
) -> Tensor:
    """`torch.nn.functional.layer_norm`."""
    rank = _normalized_rank(input, normalized_shape, RuntimeError)
    tensors, numbers = [input, weight, bias, residual], (_number("eps", eps),)
    return _normalize("layer_norm", tensors, rank, numbers, activation, params, backward_params)[0]


@repeatable
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    params: Params = None,
    backward_params: Params = None,
) -> Tensor:
    """`torch.nn.functional.rms_norm`."""
    rank = _normalized_rank(input, normalized_shape, ValueError)
    if eps is None:
        eps = default_rms_eps(input)
    tensors, numbers = [input, weight, None, residual], (_number("eps", eps),)
    return _normalize("rms_norm", tensors, rank, numbers, activation, params, backward_params)[0]


def default_rms_eps(x: Tensor) -> float:
    return _FP64_EPSILON if x.dtype == torch.float64 else _FP32_EPSILON


def _normalize(
    op: str,
    tensors: list[Any],
    extent: int,
    numbers: tuple[float, ...],
    activation: str | None,
    params: Params,
    backward_params: Params,
) -> Sequence[Tensor]:
    """`tensors` are the checked input, weight, bias and residual, and any running statistics."""
    x, residual = tensors[0], tensors[3]
    dtype = result_dtype(op, x)
    if activation is not None:
        check_activation(activation)
    if residual is not None:
        dtype = torch.promote_types(dtype, checked("residual", residual).dtype)
        tensors[3] = residual if residual.shape == x.shape else residual.expand(x.shape)
    norm = NORMS[op]
    saved = 0 if op == "instance_norm" else len(norm.statistics)
    return norm(tensors, Call((extent, activation, dtype), numbers, params, backward_params, saved))


def checked_numbers(momentum: float, eps: float, training: bool) -> tuple[float, float]:
    """A batch norm's."""
    numbers = (_number("momentum", momentum), _number("eps", eps))
    if eps < 0 or (training and eps == 0):
        raise ValueError(
            f"batch_norm eps must be {'positive' if training else 'non-negative'}, but got {eps}"
        )
    return numbers


def _number(name: str, value: float) -> float:
    if isinstance(value, (float, int, torch.SymFloat)):
        return value
    if not isinstance(value, (Real, Tensor)):  # torch also takes numpy's numbers, and a tensor of one
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


def _check_constant(*running: Tensor | None) -> None:
    for vector in running:
        if isinstance(vector, Tensor) and vector.requires_grad and torch.is_grad_enabled():
            raise RuntimeError("a normalization is not differentiable with respect to its running statistics")


def _normalized_rank(x: Tensor, shape: Sequence[int], too_few_axes: type[Exception]) -> int:
    if not isinstance(shape, (tuple, list)):
        raise TypeError(f"normalized_shape must be a tuple of ints, not {type(shape).__name__}")
    if len(shape) == 0:
        raise RuntimeError("Expected normalized_shape to be at least 1-dimensional, but got []")
    if tuple(checked("input", x).shape)[-len(shape) :] != tuple(shape):  # a Size is slow to slice
        raise (too_few_axes if x.dim() < len(shape) else RuntimeError)(
            f"Given normalized_shape={list(shape)}, expected input with shape "
            f"[*, {', '.join(map(str, shape))}], but got input of size {list(x.shape)}"
        )
    return len(shape)
