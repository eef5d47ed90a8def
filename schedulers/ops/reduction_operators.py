"""The torch ops behind plain reductions and softmax."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from heuristics.problem.named_ops import BACKWARD, PLAIN_OPS, SOFTMAXES
from schedulers import formulas
from schedulers.ops.base import Binding, Call, Named, Operator, Tensors
from schedulers.ops.derivatives import pullback
from schedulers.ops.tensor_checks import WITH_INTEGERS, empty_in_order_of, kept_shape

Axes = tuple[int, ...]

_IF_EMPTY = {"sum": 0.0, "logsumexp": -math.inf} | dict.fromkeys(("mean", "var", "var_mean"), math.nan)


def _count(shape: Sequence[int], dims: Axes) -> int:
    return math.prod(shape[axis] for axis in dims)


def _with_dims(result: Tensor, rank: int, dims: Axes) -> Tensor:
    """As it would be with keepdim."""
    for axis in dims if result.dim() < rank else ():
        result = result.unsqueeze(axis)
    return result


def _cast(x: Tensor, result: torch.dtype) -> str | None:
    """For a result that is a float, torch first rounds integers to its type."""
    return str(result) if result.is_floating_point and not x.is_floating_point() else None


def _expression(op: str, x: Tensor, dims: Axes, keepdim: bool, correction: float) -> Sequence[Tensor]:
    if op.startswith("var"):
        return torch.var_mean(x, dims, keepdim=keepdim, correction=correction)[: 1 + (op == "var_mean")]
    return [getattr(torch, op)(x, dims or tuple(range(max(x.dim(), 1))), keepdim)]


class ReductionBackward(Operator):
    def __init__(self, op: str) -> None:
        tensors = "Tensor x, Tensor dy, Tensor? y, Tensor? dmean"
        super().__init__(op + BACKWARD, tensors, "int[] dims, float correction")

    def allocate(self, given: Named, *options: Any) -> dict[str, Tensor]:
        return {"dx": empty_in_order_of(given["x"])}

    def bind(self, tensors: Named, *options: Any) -> Binding:
        (dims, correction), x = options, tensors["x"]
        fusion = formulas.plain_backward(self.name.removesuffix(BACKWARD), "dmean" in tensors)
        views = {name: _with_dims(tensor, x.dim(), dims) for name, tensor in tensors.items()}
        return Binding(
            fusion, dims, views, {"per_degree": formulas.per_degree(_count(x.shape, dims), correction)}
        )

    def expression(self, given: Named, call: Call) -> Sequence[Tensor]:
        (dims, correction), op, rank = call.options, self.name.removesuffix(BACKWARD), given["x"].dim()
        names = ("dy", "dmean") if op == "var_mean" else ("dy",)
        incoming = [_with_dims(given[name], rank, dims) if name in given else None for name in names]
        return pullback(lambda t: _expression(op, t["x"], dims, True, correction), given, ["x"], incoming)


class Reduction(Operator):
    def __init__(self, op: str) -> None:
        self.result_names = list(formulas.plain(op).outputs)
        options = "int[] dims, bool keepdim, ScalarType dtype, float correction"
        super().__init__(op, "Tensor x", options, results=len(self.result_names))
        self.dtypes = {} if op.startswith("var") else {"x": WITH_INTEGERS}
        self.differentiable_inputs = 0 if op.startswith("arg") else 1
        self._backward = None if op in ("sum", "mean", "argmax", "argmin") else ReductionBackward(op)

    def allocate(self, given: Named, *options: Any) -> dict[str, Tensor]:
        (dims, keepdim, dtype, _), x = options, given["x"]
        shape = kept_shape(x, dims) if keepdim else [n for axis, n in enumerate(x.shape) if axis not in dims]
        return {name: x.new_empty(shape, dtype=dtype) for name in self.result_names}

    def if_empty(self, *options: Any) -> float:
        return _IF_EMPTY.get(self.name, 0)  # the others refuse an empty reduction

    def bind(self, tensors: Named, *options: Any) -> Binding:
        (dims, _, dtype, correction), x = options, tensors["x"]
        views = {name: _with_dims(tensor, x.dim(), dims) for name, tensor in tensors.items()}
        scalars = {"per_degree": formulas.per_degree(_count(x.shape, dims), correction)}
        return Binding(formulas.plain(self.name, _cast(x, dtype)), dims, views, scalars)

    def expression(self, given: Named, call: Call) -> Sequence[Tensor]:
        dims, keepdim, _, correction = call.options
        return _expression(self.name, given["x"], dims, keepdim, correction)

    def row_axes(self, x: Tensor, *options: Any) -> Mapping[int, int]:
        kept = [axis for axis in range(x.dim()) if axis not in options[0]]
        return {axis: axis if options[1] else place for place, axis in enumerate(kept)}

    def save(self, ctx: Any, tensors: Tensors, results: Sequence[Tensor]) -> None:
        x = tensors[0]
        assert x is not None
        ctx.shape, ctx.dtype = x.shape, x.dtype
        if self._backward:
            ctx.save_for_backward(x, results[0] if self.name in ("amax", "amin") else None)

    def gradients(self, ctx: Any, call: Call, *incoming: Any) -> Tensors:
        (dims, _, _, correction), (dy, dmean) = call.options, (*incoming, None)[:2]
        if self._backward and dy is not None:
            x, y = ctx.saved_tensors
            backward = Call((dims, correction), (), call.backward_params, mapped=call.mapped)
            return self._backward((x, dy, y, dmean), backward)
        dims = tuple(axis + call.mapped for axis in dims)
        # This is all there is to a sum or a mean. An unused variance must not leak its NaN into it.
        each = incoming[-1] if self.name == "sum" else incoming[-1] / _count(ctx.shape, dims)
        return [_with_dims(each.to(ctx.dtype), len(ctx.shape), dims).expand(ctx.shape)]


class SoftmaxBackward(Operator):
    def __init__(self, op: str) -> None:
        super().__init__(op + BACKWARD, "Tensor y, Tensor dy", "int[] dims, ScalarType dtype")

    def allocate(self, given: Named, *options: Any) -> dict[str, Tensor]:
        return {"dx": empty_in_order_of(given["y"], options[1])}

    def bind(self, tensors: Named, *options: Any) -> Binding:
        return Binding(formulas.softmax_backward(self.name.removesuffix(BACKWARD)), options[0], tensors)

    def expression(self, given: Named, call: Call) -> Sequence[Tensor]:
        y, dy, dims = given["y"], given["dy"], call.options[0]
        if self.name.startswith("log"):
            return [dy - y.exp() * dy.sum(dims, keepdim=True)]
        return [y * (dy - (dy * y).sum(dims, keepdim=True))]


class Softmax(Operator):
    def __init__(self, op: str) -> None:
        super().__init__(op, "Tensor x", "int[] dims, ScalarType dtype")
        self.dtypes = {"x": WITH_INTEGERS}
        self._backward = SoftmaxBackward(op)

    def allocate(self, given: Named, *options: Any) -> dict[str, Tensor]:
        return {"y": empty_in_order_of(given["x"], options[1])}

    def bind(self, tensors: Named, *options: Any) -> Binding:
        return Binding(formulas.softmax(self.name, _cast(tensors["x"], options[1])), options[0], tensors)

    def expression(self, given: Named, call: Call) -> Sequence[Tensor]:
        (axis,) = call.options[0] or (0,)
        return [getattr(torch, self.name)(given["x"], axis)]

    def row_axes(self, x: Tensor, *options: Any) -> Mapping[int, int]:
        return {axis: axis for axis in range(x.dim()) if axis not in options[0]}

    def save(self, ctx: Any, tensors: Tensors, results: Sequence[Tensor]) -> None:
        assert tensors[0] is not None
        ctx.dtype = tensors[0].dtype
        ctx.save_for_backward(*results)

    def gradients(self, ctx: Any, call: Call, *incoming: Any) -> Tensors:
        backward = Call((call.options[0], ctx.dtype), (), call.backward_params, mapped=call.mapped)
        return self._backward((*ctx.saved_tensors, *incoming), backward)


REDUCTIONS = {op: Reduction(op) for op in PLAIN_OPS}
SOFTMAX = {op: Softmax(op) for op in SOFTMAXES}
