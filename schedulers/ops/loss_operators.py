"""The torch ops behind cross-entropy."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from schedulers import loss_formulas
from schedulers.ops.base import Binding, Call, Named, Operator, Tensors
from schedulers.ops.derivatives import pullback
from schedulers.ops.reduction_operators import REDUCTIONS
from schedulers.ops.tensor_checks import UnsupportedType, empty_in_order_of

_OPTIONS = "str reduction, int ignore_index, bool smoothed, ScalarType dtype"
TARGET_TYPES = {"target": (torch.int64, torch.uint8)}


def class_views(tensors: Named) -> dict[str, Tensor]:
    """Each with the axes of a batch of logits: (N, C, ...)."""
    x = tensors["x"]
    rank = max(x.dim(), 2)

    def view(name: str, tensor: Tensor) -> Tensor:
        if name in ("x", "dx", "probabilities", "dprobabilities"):
            return tensor if x.dim() > 1 else tensor[None]
        if name == "weight":
            return tensor.view(1, -1, *[1] * (rank - 2))
        return tensor.unsqueeze(1) if tensor.dim() else tensor.view([1] * rank)

    return {name: view(name, tensor) for name, tensor in tensors.items()}


def _kind(tensors: Named, options: Sequence[Any]) -> loss_formulas.CrossEntropy:
    axis = 1 - max(tensors["x"].dim(), 2)
    return loss_formulas.CrossEntropy(axis, options[0], "weight" in tensors, options[2])


def _expression(given: Named, call: Call) -> Tensor:
    (reduction, ignore_index, smoothed, _), (smoothing,), views = (
        call.options,
        call.numbers,
        class_views(given),
    )
    logs, target = views["x"].log_softmax(1), views["target"].long()
    kept = target != ignore_index
    weights, place = views.get("weight", logs.new_ones(())).expand_as(logs), target * kept
    counts = weights.gather(1, place) * kept
    losses: Tensor = -logs.gather(1, place) * counts
    if smoothed:
        losses = losses * (1 - smoothing) - (logs * weights).mean(1, keepdim=True) * smoothing
    if reduction == "mean":
        losses = losses / counts.sum().where(kept, 1)  # with every row ignored, derivatives are still zero
    losses = losses.where(kept, 0)
    return losses.reshape(row_shape(given["x"])) if reduction == "none" else losses.sum()


def row_shape(x: Tensor) -> tuple[int, ...]:
    return (x.shape[0], *x.shape[2:]) if x.dim() > 1 else ()


def has_probabilities(x: Tensor, target: Tensor) -> bool:
    return target.is_floating_point() and target.shape == x.shape


def check_probabilities(target: Tensor, shape: Sequence[int]) -> None:
    """`shape` is that of the logits."""
    if target.is_floating_point() and target.shape != tuple(shape):
        raise UnsupportedType(
            f"target has type {target.dtype}, so it holds class probabilities, which need the shape "
            f"{tuple(shape)}, not {tuple(target.shape)}. Class indices must be int64 or uint8"
        )


def check_shapes(x: Tensor, target: Tensor, weight: Tensor | None) -> None:
    if x.dim() == 0:
        raise IndexError("input must have shape (C,), (N, C) or (N, C, ...), not ()")
    rows, classes = row_shape(x), x.shape[min(1, x.dim() - 1)]
    is_one = x.dim() == 1 and tuple(target.shape) == (1,)
    if tuple(target.shape) != rows and not is_one and not has_probabilities(x, target):
        batches_differ = x.dim() > 1 and (target.dim() == 0 or target.shape[0] != x.shape[0])
        raise (ValueError if batches_differ else RuntimeError)(
            f"an input of shape {tuple(x.shape)} needs a target of shape {rows}, not {tuple(target.shape)}"
        )
    if weight is not None and tuple(weight.shape) != (classes,):
        raise RuntimeError(
            f"weight must have shape ({classes},), one for each class, not {tuple(weight.shape)}"
        )
    if classes == 0 and target.numel() != 0:
        raise IndexError("the input has no classes, so every target is out of bounds")


class CrossEntropyBackward(Operator):
    differentiable_inputs = 2
    dtypes = TARGET_TYPES

    def __init__(self) -> None:
        tensors = "Tensor x, Tensor dy, Tensor target, Tensor? weight, Tensor? mean_weight, "
        tensors += "Tensor normalizer, Tensor? count"
        super().__init__("cross_entropy_backward", tensors, _OPTIONS, "float smoothing")

    def allocate(self, given: Named, *options: Any) -> dict[str, Tensor]:
        return {"dx": empty_in_order_of(given["x"])}

    def bind(self, tensors: Named, *options: Any) -> Binding:
        fusion = loss_formulas.cross_entropy_backward(_kind(tensors, options))
        return Binding(fusion, (1,), class_views(tensors), {"ignore_index": options[1]})

    def expression(self, given: Named, call: Call) -> Sequence[Tensor]:
        return pullback(lambda tensors: [_expression(tensors, call)], given, ["x"], [given["dy"]])


class CrossEntropyOverLogits(Operator):
    """The backward, for logits that nothing else needs. Their gradient takes their place."""

    differentiable_inputs = 0
    dtypes = TARGET_TYPES

    def __init__(self) -> None:
        tensors = "Tensor(a!) x, Tensor dy, Tensor target, Tensor? weight, Tensor? mean_weight, "
        tensors += "Tensor normalizer, Tensor logit"
        super().__init__("cross_entropy_over_logits", tensors, _OPTIONS, "float smoothing", results=0)

    def allocate(self, given: Named, *options: Any) -> dict[str, Tensor]:
        return {}

    def bind(self, tensors: Named, *options: Any) -> Binding:
        fusion = loss_formulas.cross_entropy_over_logits(_kind(tensors, options))
        return Binding(fusion, (1,), class_views(tensors), {"ignore_index": options[1]})


class Scaled(Operator):
    """A matrix times one number, in another type. torch would round the number, or make a wide copy."""

    differentiable_inputs = 0

    def __init__(self) -> None:
        super().__init__("scaled", "Tensor x, Tensor scale", "ScalarType dtype")

    def allocate(self, given: Named, *options: Any) -> dict[str, Tensor]:
        return {"y": given["x"].new_empty(given["x"].shape, dtype=options[0])}

    def bind(self, tensors: Named, *options: Any) -> Binding:
        return Binding(loss_formulas.SCALED, (1,), {name: torch.atleast_2d(t) for name, t in tensors.items()})


def mean_of(weight: Tensor, dtype: torch.dtype, mapped: int = 0) -> Tensor:
    """For the backward with label smoothing, inside which it would take a second pass."""
    return REDUCTIONS["mean"]((weight,), Call(((0,), False, dtype, 0.0), mapped=mapped))[0]


class CrossEntropy(Operator):
    """Its results are the loss, a number for each row that the backward needs, and a mean's divisor."""

    differentiable_inputs = differentiable_results = 1
    dtypes = TARGET_TYPES

    def __init__(self) -> None:
        tensors = "Tensor x, Tensor target, Tensor? weight"
        super().__init__("cross_entropy", tensors, _OPTIONS, "float smoothing", results=None)
        self._backward = CrossEntropyBackward()

    def allocate(self, given: Named, *options: Any) -> dict[str, Tensor]:
        (reduction, _, _, dtype), x = options, given["x"]
        check_shapes(x, given["target"], given.get("weight"))
        wide = torch.promote_types(x.dtype, torch.float32)
        results = {
            "loss": x.new_empty(row_shape(x) if reduction == "none" else (), dtype=dtype),
            "normalizer": x.new_empty(row_shape(x), dtype=wide),
        }
        return results | {"count": x.new_empty((), dtype=wide)} if reduction == "mean" else results

    def if_empty(self, *options: Any) -> float:
        return math.nan if options[0] == "mean" else 0.0

    def bind(self, tensors: Named, *options: Any) -> Binding:
        fusion, views = loss_formulas.cross_entropy(_kind(tensors, options)), class_views(tensors)
        rows = (0, *range(2, views["x"].dim()))
        return Binding(fusion, (1,), views, {"ignore_index": options[1]}, (rows,) if fusion.summed else ())

    def expression(self, given: Named, call: Call) -> Sequence[Tensor]:
        return [_expression(given, call)]

    def save(self, ctx: Any, tensors: Tensors, results: Sequence[Tensor]) -> None:
        ctx.save_for_backward(*tensors, *(*results, None)[1:3])

    def gradients(self, ctx: Any, call: Call, *incoming: Any) -> Tensors:
        x, target, weight, normalizer, count = ctx.saved_tensors
        is_smoothed = weight is not None and call.options[2]
        mean_weight = mean_of(weight, normalizer.dtype, call.mapped) if is_smoothed else None
        backward = Call(call.options, call.numbers, call.backward_params, mapped=call.mapped)
        return self._backward((x, *incoming, target, weight, mean_weight, normalizer, count), backward)


CROSS_ENTROPY, OVER_LOGITS, SCALED = CrossEntropy(), CrossEntropyOverLogits(), Scaled()
