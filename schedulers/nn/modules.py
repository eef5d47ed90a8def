"""The modules. Each is a subclass of torch's of the same name."""

from typing import Any

import torch
from torch import Tensor, distributed

from schedulers import functional
from schedulers.nn import class_swap, layouts
from schedulers.nn.base import Fused, Leaf
from schedulers.nn.guard import GuardedChannels
from schedulers.ops.synced import sync_batch_norm
from schedulers.torch_internals import AnyBatchNorm


class _BatchNorm(Fused, GuardedChannels):
    def forward(self: Any, input: Tensor, residual: Tensor | None = None) -> Tensor:
        self._check_input_dim(input)
        momentum = self.momentum or 0.0
        if self.training and self.track_running_stats and (batches := self.num_batches_tracked) is not None:
            batches.add_(1)
            if self.momentum is None:  # a cumulative average
                momentum = 1 / float(batches)
        used = not self.training or self.track_running_stats
        mean, var = (self.running_mean, self.running_var) if used else (None, None)
        training = self.training or (self.running_mean is None and self.running_var is None)
        y: Tensor = self._normalize(input, residual, (mean, var, self.weight, self.bias), training, momentum)
        return y

    def _normalize(
        self: Any, x: Tensor, residual: Tensor | None, vectors: Any, training: bool, momentum: float
    ) -> Tensor:
        x = x if self.keep_layout else layouts.for_batch_norm(x, *vectors[2:])
        mean, var, weight, bias = vectors
        return functional.batch_norm(
            x,
            mean,
            var,
            weight,
            bias,
            training,
            momentum,
            self._eps,
            residual=residual,
            activation=self.activation,
        )


class _InstanceNorm(Fused, GuardedChannels):
    def forward(self: Any, input: Tensor, residual: Tensor | None = None) -> Tensor:
        self._check_input_dim(input)
        batched = input.dim() != self._get_no_batch_dim()
        x = input if batched else input.unsqueeze(0)
        x = x if self.keep_layout else x.contiguous()
        if self.affine and x.shape[1] != self._num_features:
            raise ValueError(
                f"expected input's size at dim={int(batched)} to match num_features ({self._num_features}), "
                f"but got: {x.shape[1]}."
            )
        vectors = (self.running_mean, self.running_var, self.weight, self.bias)
        options = (self.training or not self.track_running_stats, self.momentum or 0.0, self._eps)
        y = functional.instance_norm(x, *vectors, *options, residual=residual, activation=self.activation)
        return y if batched else y.squeeze(0)


_PLAIN_FORWARDS = (torch.nn.BatchNorm2d.forward, torch.nn.SyncBatchNorm.forward, _BatchNorm.forward)
# They run their children `drop` and `act` after the norm.
_TIMMS = ("timm.layers.norm_act.BatchNormAct2d", "timm.layers.norm_act.SyncBatchNormAct")


class BatchNorm1d(_BatchNorm, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`."""


class BatchNorm2d(_BatchNorm, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`."""


class BatchNorm3d(_BatchNorm, torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`."""


class SyncBatchNorm(_BatchNorm, torch.nn.SyncBatchNorm):
    """`torch.nn.SyncBatchNorm`. In evaluation, or with one rank, it is a plain batch norm.

    Where all ranks together have under two values for a channel, the running statistics stay as they were.
    """

    def _normalize(
        self: Any, x: Tensor, residual: Tensor | None, vectors: Any, training: bool, momentum: float
    ) -> Tensor:
        self._check_non_zero_input_channels(x)
        joined = self.training and distributed.is_available() and distributed.is_initialized()
        if not joined or distributed.get_world_size(self.process_group) < 2:
            return super()._normalize(x, residual, vectors, training, momentum)
        x = x if self.keep_layout else layouts.channels_last_or_contiguous(x)
        mean, var, weight, bias = vectors
        rest = (momentum, self._eps, residual, self.activation, self.process_group)
        return sync_batch_norm(x, mean, var, weight, bias, *rest)

    @classmethod
    def convert_sync_batchnorm(cls, module: Any, process_group: Any = None) -> Any:
        """`schedulers.nn.convert_sync_batchnorm`. The inherited one would make torch's modules."""
        # A module that cannot be converted is found before any has changed.
        kinds = [
            (each, _synced_kind(name or "the module", each))
            for name, each in class_swap.checked(module).named_modules()
            if isinstance(each, AnyBatchNorm)
        ]
        for each, kind in kinds:
            keep_layout = getattr(each, "keep_layout", False)
            class_swap.become(each, kind, process_group=process_group, keep_layout=keep_layout)
        return module


class SyncBatchNormAct(SyncBatchNorm):
    """What timm's `BatchNormAct2d` is converted to. Its dropout and activation stay its children."""

    def forward(self: Any, x: Tensor) -> Tensor:  # type: ignore[override]
        y: Tensor = self.act(self.drop(super().forward(x)))
        return y

    def _activation_name(self) -> str | None:
        return None if isinstance(self.act, torch.nn.Identity) else type(self.act).__name__


def _synced_kind(name: str, module: torch.nn.Module) -> type:
    kind = type(module)
    if kind is SyncBatchNormAct or f"{kind.__module__}.{kind.__name__}" in _TIMMS:
        return SyncBatchNormAct
    if obstacle := class_swap.obstacle(module, _PLAIN_FORWARDS):
        raise TypeError(f"cannot make a SyncBatchNorm of {name}, a {kind.__name__}: {obstacle}")
    return SyncBatchNorm


class InstanceNorm1d(_InstanceNorm, torch.nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`."""


class InstanceNorm2d(_InstanceNorm, torch.nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`."""


class InstanceNorm3d(_InstanceNorm, torch.nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`."""


class GroupNorm(Fused, torch.nn.GroupNorm):
    """`torch.nn.GroupNorm`."""

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        x = input if self.keep_layout else layouts.for_group_norm(input)
        return functional.group_norm(
            x,
            self.num_groups,
            self.weight,
            self.bias,
            self._eps,
            residual=residual,
            activation=self.activation,
        )


class LayerNorm(Fused, torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`."""

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        x = input if self.keep_layout else input.contiguous()
        return functional.layer_norm(
            x,
            self.normalized_shape,
            self.weight,
            self.bias,
            self._eps,
            residual=residual,
            activation=self.activation,
        )


class RMSNorm(Fused, torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = x if self.keep_layout else layouts.channels_last_or_contiguous(x)
        return functional.rms_norm(
            x, self.normalized_shape, self.weight, self._eps, residual=residual, activation=self.activation
        )


class Softmax(Leaf, torch.nn.Softmax):
    """`torch.nn.Softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.softmax(input, self.dim)


class LogSoftmax(Leaf, torch.nn.LogSoftmax):
    """`torch.nn.LogSoftmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.log_softmax(input, self.dim)
