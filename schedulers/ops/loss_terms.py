"""Cross-entropy from a few terms for each row: for class probabilities, and for logits that are sharded.

Each rank works out the terms of its own classes. The ranks exchange only those, so no logit leaves its rank.
"""

import math
from typing import Any

import torch
from torch import Tensor

from heuristics.arithmetic import cdiv
from heuristics.problem.axes import dense_strides
from schedulers.ops.base import Call
from schedulers.ops.loss_operators import TARGET_TYPES, check_shapes, has_probabilities, row_shape
from schedulers.ops.loss_term_operators import TERMS
from schedulers.ops.sharding import is_sharded
from schedulers.ops.tensor_checks import check_dtype


class _Whole:
    """Logits that one process has all of."""

    first_class = 0

    def own(self, tensor: Tensor | None, name: str) -> Any:
        """This rank's part of an argument."""
        if is_sharded(tensor):
            raise TypeError(f"{name} is a DTensor, so the input must be one too")
        return tensor

    def merged(self, total: Tensor, gap: Tensor, mass: Tensor, peak: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The terms of whole rows, from those of this rank's classes."""
        return total, gap, mass

    def of_all_rows(self, values: Tensor) -> Tensor:
        return values

    def sum(self, values: Tensor) -> Tensor:
        return values.sum()


class _Sharded(_Whole):
    def __init__(self, x: Any) -> None:
        from torch.distributed.tensor import Shard

        self._mesh, self._rows, self._axis = x.device_mesh, row_shape(x), min(1, x.dim() - 1)
        # For each axis of the mesh, the logits' axis that it splits. A partial sum is added up first.
        self._split = [p.dim % x.dim() if type(p) is Shard else None for p in x.placements]
        self._shards, classes = 1, x.shape[self._axis]
        for number, (axis, rank) in enumerate(zip(self._split, self._mesh.get_coordinate(), strict=True)):
            if axis == self._axis:  # as torch.chunk splits them
                length = cdiv(classes, self._mesh.size(number))
                skipped = min(classes, length * rank)
                self.first_class, classes = self.first_class + skipped, min(length, classes - skipped)
                self._shards *= self._mesh.size(number)

    def _placements(self, name: str) -> list[Any]:
        from torch.distributed.tensor import Replicate, Shard

        def axis_in(axis: int) -> int | None:
            if name == "target":
                return None if axis == self._axis else axis - (axis > self._axis)
            return None if name == "weight" else axis

        axes = [None if axis is None else axis_in(axis) for axis in self._split]
        return [Replicate() if axis is None else Shard(axis) for axis in axes]

    def own(self, tensor: Any, name: str) -> Any:
        from torch.distributed.tensor import DTensor

        if tensor is None:
            return None
        if not isinstance(tensor, DTensor):  # every rank has the same
            tensor = DTensor.from_local(tensor, self._mesh)
        if tensor.device_mesh != self._mesh:
            raise TypeError(f"{name} is a DTensor on another mesh than the input's")
        return tensor.redistribute(placements=self._placements(name)).to_local()

    def _spread(self, local: Tensor, name: str, shape: Any) -> Any:
        from torch.distributed.tensor import DTensor

        strides = dense_strides(shape, range(len(shape)))
        return DTensor.from_local(
            local, self._mesh, self._placements(name), shape=torch.Size(shape), stride=strides
        )

    def merged(self, total: Tensor, gap: Tensor, mass: Tensor, peak: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        from torch.distributed.tensor import Replicate

        if self._shards == 1:
            return total, gap, mass
        # They lie as logits would, with one class for each shard, and with the four terms on a last axis.
        axis, own = self._axis, torch.stack([total, gap, mass, peak], -1).unsqueeze(self._axis)
        spread = self._spread(own, "input", (*self._rows[:axis], self._shards, *self._rows[axis:], 4))
        gathered = [
            Replicate() if a == axis else p for a, p in zip(self._split, spread.placements, strict=True)
        ]
        total, gap, mass, peak = spread.redistribute(placements=gathered).to_local().unbind(-1)
        # A shard whose classes are all masked, or that has none, must not set the row's peak.
        peak, is_blank = peak.detach(), total == 0
        below = peak.masked_fill(is_blank, -math.inf).amax(axis, keepdim=True) - peak
        shares = (-below).masked_fill(is_blank, -math.inf).exp()
        return (total * shares).sum(axis), (gap + mass * below).sum(axis), mass.sum(axis)

    def of_all_rows(self, values: Tensor) -> Any:
        return self._spread(values, "target", self._rows)

    def sum(self, values: Tensor) -> Any:
        from torch.distributed.tensor import Replicate

        return self.of_all_rows(values).sum().redistribute(placements=[Replicate() for _ in self._split])


def loss_from_terms(x: Tensor, target: Tensor, weight: Tensor | None, call: Call) -> Tensor:
    """`call` is as for the cross-entropy of class indices."""
    (reduction, ignore_index, smoothed, dtype), (smoothing,) = call.options, call.numbers
    check_shapes(x, target, weight)
    parts, is_soft = _Sharded(x) if is_sharded(x) else _Whole(), has_probabilities(x, target)
    axis, logits, weight = min(1, x.dim() - 1), parts.own(x, "input"), parts.own(weight, "weight")
    first, count = parts.first_class, logits.shape[axis]
    own_weight = None if weight is None else weight[first : first + count]
    if is_soft:
        if ignore_index >= 0:
            raise RuntimeError("ignore_index is not supported for floating point target")
        dtype = torch.promote_types(dtype, target.dtype)
        targets = parts.own(target, "probabilities"), None
    else:
        check_dtype("target", target.dtype, TARGET_TYPES["target"])
        target = parts.own(target, "target").long().reshape(row_shape(logits))
        kept = target != ignore_index
        # Looking up each target's weight also raises for one that is out of range, on every rank.
        weights = logits.new_ones(x.shape[axis]) if weight is None else weight
        counts = weights.index_select(0, (target * kept).flatten()).view(target.shape) * kept
        targets = None, (target - first).where(kept & (target < first + count), -1)
    each = smoothing / max(1, x.shape[axis])
    terms = TERMS(
        (logits, *targets, own_weight), call._replace(options=(smoothed,), numbers=(smoothing, each))
    )
    total, gap, mass = parts.merged(*terms)
    if is_soft:
        losses = gap + mass * total.log() if x.shape[axis] else gap
    else:
        losses = (gap + mass * total.where(kept, 1).log()).where(kept, 0)
    if reduction == "none":
        return parts.of_all_rows(losses.to(dtype))
    loss = parts.sum(losses)
    if reduction == "mean":
        loss = loss / (math.prod(row_shape(x)) if is_soft else parts.sum(counts.to(losses.dtype)))
    return loss.to(dtype)
