"""Batch normalization."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from heuristics import ReductionParams
from schedulers import formulas
from schedulers.ops.tensors import checked, empty_in_order_of
from schedulers.runtime.dispatch import common_device, run


def batch_norm(
    input: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    params: ReductionParams | None = None,
    backward_params: ReductionParams | None = None,
) -> torch.Tensor:
    """`torch.nn.functional.batch_norm`, in training."""
    x = checked("input", input)
    if not training:
        raise NotImplementedError("batch_norm supports only training=True: in eval mode nothing is reduced")
    if x.dim() < 2:
        raise ValueError(f"batch_norm needs an input of shape (N, C, ...), not {tuple(x.shape)}")
    if x.shape[0] * x.shape[2:].numel() == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {x.shape}")
    if eps <= 0:
        raise ValueError(f"batch_norm eps must be positive, but got {eps}")
    if not isinstance(momentum, int | float):
        raise TypeError(f"momentum must be a number, not {type(momentum).__name__}")
    if (running_mean is None) != (running_var is None):
        raise ValueError("running_mean and running_var must either both be None or neither be None")
    given = {"weight": weight, "bias": bias, "running_mean": running_mean, "running_var": running_var}
    vectors = {name: _channel_vector(name, t, x) for name, t in given.items() if t is not None}
    common_device({"input": x, **vectors})
    running = {name: vector for name, vector in vectors.items() if name.startswith("running")}
    y: torch.Tensor = _BatchNorm.apply(
        x, vectors.get("weight"), vectors.get("bias"), running, momentum, eps, params, backward_params
    )
    return y


def _channel_vector(name: str, tensor: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    vector = checked(name, tensor)
    if vector.numel() != x.shape[1]:
        raise RuntimeError(f"{name} should contain {x.shape[1]} elements not {vector.numel()}")
    if name.startswith("running"):
        if vector.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"batch_norm is not differentiable with respect to {name}")
        if vector is not tensor or (0 in vector.view(-1).stride() and vector.numel() > 1):
            raise RuntimeError(f"{name} is updated in place, so it cannot be an expanded or negated view")
    return vector


def forward_tensors(x: torch.Tensor, vectors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The forward kernel's operands, with new outputs. `vectors` are weight, bias and running stats."""
    statistics = x.new_empty((2, x.shape[1]), dtype=torch.promote_types(x.dtype, torch.float32))
    outputs = {"mean": statistics[0], "rstd": statistics[1]}
    return {"x": x, "y": empty_in_order_of(x)} | _along_channels(x, {**vectors, **outputs})


def backward_tensors(
    x: torch.Tensor, dy: torch.Tensor, saved: Mapping[str, torch.Tensor], gradients: Mapping[str, torch.dtype]
) -> dict[str, torch.Tensor]:
    """The backward kernel's operands, with new outputs. `saved` are the mean, rstd and weight."""
    outputs = {name: x.new_empty(x.shape[1], dtype=dtype) for name, dtype in gradients.items()}
    return {"x": x, "dy": dy, "dx": empty_in_order_of(x)} | _along_channels(x, {**saved, **outputs})


def reduced_dims(x: torch.Tensor) -> tuple[int, ...]:
    return (0, *range(2, x.dim()))


def _along_channels(x: torch.Tensor, vectors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    shape = (1, x.shape[1]) + (1,) * (x.dim() - 2)
    return {name: vector.reshape(shape) for name, vector in vectors.items()}


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        running: dict[str, torch.Tensor],
        momentum: float,
        eps: float,
        params: ReductionParams | None,
        backward_params: ReductionParams | None,
    ) -> torch.Tensor:
        affine = {name: t for name, t in (("weight", weight), ("bias", bias)) if t is not None}
        tensors = forward_tensors(x, affine | running)
        if x.numel():
            fusion = formulas.batch_norm(weight is not None, bias is not None, bool(running))
            scalars = formulas.batch_norm_scalars(x.numel() // x.shape[1], momentum, eps)
            run(fusion, reduced_dims(x), tensors, scalars, params)
        ctx.save_for_backward(x, weight, tensors["mean"], tensors["rstd"])
        ctx.gradients = {f"d{name}": (t.dtype, t.shape) for name, t in affine.items()}
        ctx.params = backward_params
        return tensors["y"]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, mean, rstd = ctx.saved_tensors
        saved = {"mean": mean, "rstd": rstd} | ({} if weight is None else {"weight": weight})
        tensors = backward_tensors(
            x, dy.resolve_neg(), saved, {n: dtype for n, (dtype, _) in ctx.gradients.items()}
        )
        gradients = {name: tensors[name].view(shape) for name, (_, shape) in ctx.gradients.items()}
        if x.numel():
            fusion = formulas.batch_norm_backward("dweight" in gradients, "dbias" in gradients)
            run(fusion, reduced_dims(x), tensors, {"per_element": x.shape[1] / x.numel()}, ctx.params)
        else:
            for gradient in gradients.values():
                gradient.zero_()
        return tensors["dx"], gradients.get("dweight"), gradients.get("dbias"), None, None, None, None, None
