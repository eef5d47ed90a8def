"""Modules that stand in for torch's: the same arguments, parameters, buffers and state dicts.

A normalization also takes `activation=`, and a residual as its second input.
"""

from typing import Any

import torch
from torch import Tensor

from schedulers import functional
from schedulers.ops.norms import check_activation

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "LogSoftmax",
    "RMSNorm",
    "Softmax",
]


class _Fused(torch.nn.Module):
    def __init__(self, *arguments: Any, activation: str | None = None, **options: Any) -> None:
        check_activation(activation)
        super().__init__(*arguments, **options)
        self.activation = activation

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self.activation!r}" if self.activation else "")


class _BatchNorm(_Fused):
    def forward(self: Any, input: Tensor, residual: Tensor | None = None) -> Tensor:
        self._check_input_dim(input)
        momentum = self.momentum or 0.0
        if self.training and self.track_running_stats and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:  # a cumulative average
                momentum = 1 / float(self.num_batches_tracked)
        used = not self.training or self.track_running_stats
        mean, var = (self.running_mean, self.running_var) if used else (None, None)
        training = self.training or (self.running_mean is None and self.running_var is None)
        arguments = (mean, var, self.weight, self.bias, training, momentum, self.eps)
        return functional.batch_norm(input, *arguments, residual=residual, activation=self.activation)


class _InstanceNorm(_Fused):
    def forward(self: Any, input: Tensor, residual: Tensor | None = None) -> Tensor:
        self._check_input_dim(input)
        batched = input.dim() != self._get_no_batch_dim()
        x = input if batched else input.unsqueeze(0)
        if self.affine and x.shape[1] != self.num_features:
            raise ValueError(
                f"expected input's size at dim={int(batched)} to match num_features ({self.num_features}), "
                f"but got: {x.shape[1]}."
            )
        vectors = (self.running_mean, self.running_var, self.weight, self.bias)
        options = (self.training or not self.track_running_stats, self.momentum or 0.0, self.eps)
        y = functional.instance_norm(x, *vectors, *options, residual=residual, activation=self.activation)
        return y if batched else y.squeeze(0)


class BatchNorm1d(_BatchNorm, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`."""


class BatchNorm2d(_BatchNorm, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`."""


class BatchNorm3d(_BatchNorm, torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`."""


class InstanceNorm1d(_InstanceNorm, torch.nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`."""


class InstanceNorm2d(_InstanceNorm, torch.nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`."""


class InstanceNorm3d(_InstanceNorm, torch.nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`."""


class GroupNorm(_Fused, torch.nn.GroupNorm):
    """`torch.nn.GroupNorm`."""

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        arguments = (self.num_groups, self.weight, self.bias, self.eps)
        return functional.group_norm(input, *arguments, residual=residual, activation=self.activation)


class LayerNorm(_Fused, torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`."""

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        arguments = (self.normalized_shape, self.weight, self.bias, self.eps)
        return functional.layer_norm(input, *arguments, residual=residual, activation=self.activation)


class RMSNorm(_Fused, torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        arguments = (self.normalized_shape, self.weight, self.eps)
        return functional.rms_norm(x, *arguments, residual=residual, activation=self.activation)


class Softmax(torch.nn.Softmax):
    """`torch.nn.Softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.softmax(input, self.dim)


class LogSoftmax(torch.nn.LogSoftmax):
    """`torch.nn.LogSoftmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.log_softmax(input, self.dim)
