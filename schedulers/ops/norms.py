"""Normalizations, with torch's signatures and errors. Each gives activation(norm(input) + residual)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from heuristics import ReductionParams
from schedulers.formulas import ACTIVATIONS
from schedulers.ops.norm_operators import INSTANCE_NORM_UPDATE, NORMS
from schedulers.ops.operator import Call, Tensors
from schedulers.ops.tensors import checked, result_dtype

Params = ReductionParams | None

_FP32_EPSILON, _FP64_EPSILON = 2.0**-23, 2.0**-52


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
    x = checked("input", input)
    if x.dim() == 1 and x.numel() == 0:  # torch takes this for a batch with no channels
        return batch_norm(x[None], running_mean, running_var, weight, bias, training, momentum, eps)[0]
    vectors = _channel_vectors("batch_norm", x, weight, bias, running_mean, running_var, training)
    if training and x.numel() == x.shape[1] and x.numel() > 0:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {x.shape}")
    if not training and running_mean is None:
        raise RuntimeError("running_mean must be defined in evaluation mode")
    numbers = (_number("momentum", momentum), _number("eps", eps))
    if eps <= 0:
        raise ValueError(f"batch_norm eps must be positive, but got {eps}")
    op, used = ("batch_norm", numbers) if training else ("batch_norm_eval", numbers[1:])
    return _normalize(op, x, vectors, 0, used, residual, activation, params, backward_params)[0]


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
    x, count = checked("input", input), 1
    for extent in x.shape[2:]:
        count *= extent
    if use_input_stats and count == 1:
        raise ValueError(f"Expected more than 1 spatial element when training, got input size {x.shape}")
    if not use_input_stats and (running_mean is None or running_var is None):
        raise RuntimeError(
            "Expected running_mean and running_var to be defined when use_input_stats is false"
        )
    vectors = _channel_vectors("instance_norm", x, weight, bias, running_mean, running_var, use_input_stats)
    rest = (0, (_number("eps", eps),), residual, activation, params, backward_params)
    if not use_input_stats:
        return _normalize("batch_norm_eval", x, vectors, *rest)[0]
    y, mean, _, var = _normalize("instance_norm", x, vectors[:2], *rest)
    if running_mean is not None and x.numel() > 0:
        INSTANCE_NORM_UPDATE((mean, var, *vectors[2:]), Call((count,), (_number("momentum", momentum),)))
    return y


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
    x = checked("input", input)
    if x.dim() < 2:
        raise RuntimeError(f"Expected at least 2 dimensions for input tensor but received {x.dim()}")
    if not isinstance(num_groups, int | torch.SymInt):
        raise TypeError(f"num_groups must be a whole number, not {type(num_groups).__name__}")
    if num_groups < 1:
        raise RuntimeError(f"Expected num groups to be greater than 0, got {num_groups}")
    channels = x.shape[1]
    if channels % num_groups:
        raise RuntimeError(
            "Expected number of channels in input to be divisible by num_groups, "
            f"but got input of shape {list(x.shape)} and num_groups={num_groups}"
        )
    if x.numel() == num_groups:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {x.shape}")
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None and checked(name, vector).shape != (channels,):
            raise RuntimeError(
                f"Expected {name} to be a vector of size equal to the number of channels in input, "
                f"but got {name} of shape {list(vector.shape)} and input of shape {list(x.shape)}"
            )
    rest = (residual, activation, params, backward_params)
    return _normalize("group_norm", x, (weight, bias), num_groups, (_number("eps", eps),), *rest)[0]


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
    rank = _normalized_rank(checked("input", input), normalized_shape, weight, bias, RuntimeError)
    rest = (residual, activation, params, backward_params)
    return _normalize("layer_norm", input, (weight, bias), rank, (_number("eps", eps),), *rest)[0]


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
    rank = _normalized_rank(checked("input", input), normalized_shape, weight, None, ValueError)
    if eps is None:
        eps = _FP64_EPSILON if input.dtype == torch.float64 else _FP32_EPSILON
    rest = (residual, activation, params, backward_params)
    return _normalize("rms_norm", input, (weight, None), rank, (_number("eps", eps),), *rest)[0]


def _normalize(
    op: str,
    x: Tensor,
    vectors: Tensors,
    extent: int,
    numbers: tuple[float, ...],
    residual: Tensor | None,
    activation: str | None,
    params: Params,
    backward_params: Params,
) -> Sequence[Tensor]:
    check_activation(activation)
    dtype = result_dtype(op, x)
    if residual is not None:
        dtype = torch.promote_types(dtype, checked("residual", residual).dtype)
        residual = residual if residual.shape == x.shape else residual.expand(x.shape)
    tensors = (x, *vectors[:2], residual, *vectors[2:])
    return NORMS[op](tensors, Call((extent, activation, dtype), numbers, params, backward_params))


def check_activation(activation: str | None) -> None:
    if not (activation is None or (isinstance(activation, str) and activation in ACTIVATIONS)):
        raise ValueError(f'activation must be None, "relu", "silu" or "gelu", not {activation!r}')


def _number(name: str, value: float) -> float:
    if not isinstance(value, (float, int, torch.SymFloat)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return value


def _channel_vectors(
    op: str,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    updated: bool,
) -> Tensors:
    if x.dim() < 2:
        raise ValueError(f"{op} needs an input of shape (N, C, ...), not {tuple(x.shape)}")
    if (running_mean is None) != (running_var is None):
        raise ValueError("running_mean and running_var must either both be None or neither be None")
    channels = x.shape[1]
    vectors: list[Tensor | None] = []
    given = (("weight", weight), ("bias", bias), ("running_mean", running_mean), ("running_var", running_var))
    for name, vector in given:
        if vector is not None:
            running = len(vectors) >= 2
            if checked(name, vector).numel() != channels:
                raise RuntimeError(f"{name} should contain {channels} elements not {vector.numel()}")
            if running and vector.requires_grad and torch.is_grad_enabled():
                raise RuntimeError(f"{op} is not differentiable with respect to {name}")
            if vector.dim() != 1:  # an update must reach the caller's memory
                vector = vector.view(-1) if running and updated else vector.reshape(-1)
        vectors.append(vector)
    return vectors


def _normalized_rank(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, too_few_axes: type[Exception]
) -> int:
    if not isinstance(shape, (tuple, list)):
        raise TypeError(f"normalized_shape must be a tuple of ints, not {type(shape).__name__}")
    shape = tuple(shape)
    if not shape:
        raise RuntimeError("Expected normalized_shape to be at least 1-dimensional, but got []")
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None and checked(name, vector).shape != shape:
            raise RuntimeError(
                f"Expected {name} to be of same shape as normalized_shape, "
                f"but got {name} of shape {list(vector.shape)} and normalized_shape = {list(shape)}"
            )
    if x.shape[-len(shape) :] != shape:
        raise (too_few_axes if x.dim() < len(shape) else RuntimeError)(
            f"Given normalized_shape={list(shape)}, expected input with shape "
            f"[*, {', '.join(map(str, shape))}], but got input of size {list(x.shape)}"
        )
    return len(shape)
