"""The torch ops behind the normalizations."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from heuristics.problem.named_ops import BACKWARD, CHANNEL_NORMS, ROW_NORMS
from schedulers import formulas
from schedulers.ir.fusion import Fusion
from schedulers.ir.value import scalar, tensor
from schedulers.ops.activations import torch_activation
from schedulers.ops.base import Binding, Call, Named, Operator, Tensors, needs_gradient
from schedulers.ops.derivatives import pullback
from schedulers.ops.norm_checks import check_shapes, check_vectors
from schedulers.ops.tensor_checks import empty_in_order_of

_FULL_SIZE = ("x", "y", "dy", "dx", "residual", "dresidual")
_STATISTICS = ("mean", "rstd", "var")


class Axes:
    """How a norm sees its input. `extent` is a group norm's groups, or the axes that a row norm takes in."""

    def __init__(self, op: str, x: Tensor, extent: int) -> None:
        self.shape = list(x.shape)
        self.groups = extent if op == "group_norm" else None
        rank = x.dim() + (self.groups is not None)
        self.dims: tuple[int, ...] = (0,) * op.startswith("batch_norm") + tuple(range(2, rank))
        self.affine: tuple[int, ...] = (1,)
        if self.groups:
            self.shape[1:2], self.affine = [extent, x.shape[1] // extent], (1, 2)
        elif op in ROW_NORMS:
            self.dims = self.affine = tuple(range(rank - extent, rank))

    @property
    def statistics_shape(self) -> list[int]:
        return [1 if axis in self.dims else extent for axis, extent in enumerate(self.shape)]

    @property
    def count(self) -> int:
        return math.prod(self.shape[axis] for axis in self.dims)

    def views(self, tensors: Named, order: str) -> dict[str, Tensor]:
        along = [extent if axis in self.affine else 1 for axis, extent in enumerate(self.shape)]
        return {
            name: tensors[name]
            if name in _STATISTICS
            else tensors[name].view(self.shape if name in _FULL_SIZE else along)
            for name in order.split()
            if name in tensors
        }


def _expression(op: str, given: Named, extent: int, activation: str | None, eps: float | None) -> Tensor:
    """The norm in torch's ops. With no `eps`, the statistics that the forward saved are among the tensors."""
    axes = Axes(op, given["x"], extent)
    views = axes.views(given, "x weight bias residual running_mean running_var mean rstd")
    x = views["x"]
    if op != "batch_norm_eval":
        centred = x if op == "rms_norm" else x - x.mean(axes.dims, keepdim=True)
        var = (centred * centred).mean(axes.dims, keepdim=True)
        # The saved deviation is a constant that includes eps. Adding a zero gives it the variance's slope.
        rstd = (views["rstd"] ** -2 + (var - var.detach()) if eps is None else var + eps).rsqrt()
    elif eps is None:
        centred, rstd = x - views["mean"], views["rstd"]
    else:
        centred, rstd = x - views["running_mean"], (views["running_var"] + eps).rsqrt()
    z = centred * (rstd * views["weight"] if "weight" in views else rstd)
    for name in ("bias", "residual"):
        z = z + views[name] if name in views else z
    return torch_activation(activation)(z).reshape(given["x"].shape)


def _kind(op: str, tensors: Named, activation: str | None) -> formulas.Norm:
    return formulas.Norm(op, "weight" in tensors, "bias" in tensors, "residual" in tensors, activation)


class _Updating(Operator):
    def scalars(self, numbers: tuple[float, ...]) -> dict[str, float]:
        return {"momentum": numbers[0], "retained": 1 - numbers[0], "eps": numbers[-1]}


class NormBackward(Operator):
    """Its results are dx, then dresidual if it is given a residual, then dweight and dbias if wanted."""

    def __init__(self, op: str) -> None:
        tensors = (
            "Tensor x, Tensor dy, Tensor? mean, Tensor rstd, Tensor? weight, Tensor? bias, Tensor? residual"
        )
        options = "int extent, str? activation, bool dweight, bool dbias"
        super().__init__(op + BACKWARD, tensors, options, results=None)

    def allocate(self, given: Named, *options: Any) -> dict[str, Tensor]:
        results = {"dx": empty_in_order_of(given["x"])}
        if "residual" in given:
            results["dresidual"] = empty_in_order_of(given["x"], given["residual"].dtype)
        wanted = (name for name, flag in zip(("weight", "bias"), options[2:], strict=True) if flag)
        return results | {f"d{name}": given[name].new_empty(given[name].shape) for name in wanted}

    def bind(self, tensors: Named, *options: Any) -> Binding:
        (extent, activation, dweight, dbias), op = options, self.name.removesuffix(BACKWARD)
        axes = Axes(op, tensors["x"], extent)
        views = axes.views(tensors, "x dy dx mean rstd weight bias residual dresidual dweight dbias")
        return Binding(
            formulas.norm_backward(_kind(op, tensors, activation), dweight, dbias), axes.dims, views
        )

    def expression(self, given: Named, call: Call) -> Sequence[Tensor]:
        (extent, activation, dweight, dbias), op = call.options, self.name.removesuffix(BACKWARD)
        wanted = {"x": True, "residual": "residual" in given, "weight": dweight, "bias": dbias}
        return pullback(
            lambda tensors: [_expression(op, tensors, extent, activation, None)],
            given,
            [name for name, flag in wanted.items() if flag],
            [given["dy"]],
        )


class Norm(_Updating):
    """Its results are y and the saved statistics."""

    differentiable_inputs, differentiable_results = 4, 1

    def __init__(self, op: str) -> None:
        self.statistics = {"rms_norm": ("rstd",), "instance_norm": _STATISTICS}.get(op, _STATISTICS[:2])
        tensors = "Tensor x, Tensor? weight, Tensor? bias, Tensor? residual"
        if op == "batch_norm":
            tensors += ", Tensor(a!)? running_mean, Tensor(b!)? running_var"
        elif op == "batch_norm_eval":
            tensors += ", Tensor running_mean, Tensor running_var"
        numbers = "float momentum, float eps" if op == "batch_norm" else "float eps"
        super().__init__(
            op, tensors, "int extent, str? activation, ScalarType dtype", numbers, 1 + len(self.statistics)
        )
        self.backward = NormBackward(op)

    def allocate(self, given: Named, *options: Any) -> dict[str, Tensor]:
        (extent, _, dtype), x = options, given["x"]
        check_shapes(self.name, given, extent)
        shape, wide = Axes(self.name, x, extent).statistics_shape, torch.promote_types(dtype, torch.float32)
        return {"y": empty_in_order_of(x, dtype)} | {
            name: x.new_empty(shape, dtype=wide) for name in self.statistics
        }

    def bind(self, tensors: Named, *options: Any) -> Binding:
        axes = Axes(self.name, tensors["x"], options[0])
        running = self.name == "batch_norm" and "running_mean" in tensors
        fusion = formulas.norm(_kind(self.name, tensors, options[1]), running)
        views = axes.views(tensors, "x y weight bias residual running_mean running_var mean rstd var")
        return Binding(fusion, axes.dims, views, {"per_degree": formulas.per_degree(axes.count)})

    def expression(self, given: Named, call: Call) -> Sequence[Tensor]:
        return [_expression(self.name, given, call.options[0], call.options[1], call.numbers[-1])]

    def row_axes(self, x: Tensor, *options: Any) -> Mapping[int, int]:
        if self.name in ROW_NORMS:
            return {axis: axis for axis in range(x.dim() - options[0])}
        return {0: 0} if self.name in ("group_norm", "instance_norm") else {}

    def save(self, ctx: Any, tensors: Tensors, results: Sequence[Tensor]) -> None:
        mean, rstd = (None, results[1]) if self.name == "rms_norm" else results[1:3]
        residual = tensors[3] if ctx.call.options[1] else None  # only an activation's gradient reads it
        ctx.save_for_backward(tensors[0], mean, rstd, tensors[1], tensors[2], residual)

    def gradients(self, ctx: Any, call: Call, *incoming: Any) -> Tensors:
        (x, *saved), dy = ctx.saved_tensors, incoming[0]
        wanted = [needs_gradient(ctx, name) for name in ("weight", "bias")]
        dx, *rest = self.backward(
            (x, dy, *saved), Call((*call.options[:2], *wanted), (), call.backward_params, mapped=call.mapped)
        )
        dresidual = dy if saved[-1] is None else rest.pop(0)
        dweight, dbias = (rest.pop(0) if flag else None for flag in wanted)
        return dx, dweight, dbias, dresidual if needs_gradient(ctx, "residual") else None


class InstanceNormUpdate(_Updating):
    """Moves the running statistics toward the batch's average of an instance norm's."""

    differentiable_inputs = 0

    def __init__(self) -> None:
        tensors = "Tensor mean, Tensor var, Tensor(a!)? running_mean, Tensor(b!)? running_var"
        super().__init__("instance_norm_update", tensors, "SymInt count", "float momentum", results=0)

    def allocate(self, given: Named, *options: Any) -> dict[str, Tensor]:
        check_vectors(given, given["mean"].shape[1], updated=True)
        return {}

    def bind(self, tensors: Named, *options: Any) -> Binding:
        views = {name: given.view(-1, tensors["mean"].shape[1]) for name, given in tensors.items()}
        scalars = {"unbiasing": options[0] * formulas.per_degree(options[0])}
        return Binding(formulas.INSTANCE_NORM_UPDATE, (0,), views, scalars)

    # torch's instance norm marks its running statistics as changed, though its batch norm does not.
    # A call reaches the kernel directly or through the dispatcher, and marking twice does no harm.

    def __call__(self, tensors: Tensors, call: Call) -> Sequence[Tensor]:
        results = super().__call__(tensors, call)
        if not torch.compiler.is_compiling():
            _mark_changed(tensors[2:])
        return results

    def _with_autograd(self, tensors: Tensors, call: Call) -> Sequence[Tensor]:
        _mark_changed(tensors[2:])
        return super()._with_autograd(tensors, call)


def _mark_changed(tensors: Tensors) -> None:
    torch.autograd.graph.increment_version([tensor for tensor in tensors if tensor is not None])


class BatchStatistics(Operator):
    """A batch norm's first pass alone: its mean, inverse deviation and unbiased variance. No gradients.

    Nothing here calls it. Graphs that were saved with release 0.1.0 may.
    """

    differentiable_inputs = 0

    def __init__(self) -> None:
        super().__init__("batch_norm_statistics", "Tensor x", "", "float eps", results=3)
        var, mean = tensor("x").var_mean()
        rstd = (var + scalar("eps")).rsqrt()
        self._fusion = Fusion(self.name, mean=mean, rstd=rstd, var=var * scalar("unbiasing"))

    def allocate(self, given: Named, *options: Any) -> dict[str, Tensor]:
        x = given["x"]
        check_shapes("batch_norm", given, 0)
        shape, wide = Axes("batch_norm", x, 0).statistics_shape, torch.promote_types(x.dtype, torch.float32)
        return {name: x.new_empty(shape, dtype=wide) for name in _STATISTICS}

    def bind(self, tensors: Named, *options: Any) -> Binding:
        axes = Axes("batch_norm", tensors["x"], 0)
        scalars = {"unbiasing": axes.count * formulas.per_degree(axes.count)}
        return Binding(self._fusion, axes.dims, tensors, scalars)


NORMS = {op: Norm(op) for op in (*CHANNEL_NORMS, *ROW_NORMS, "batch_norm_eval")}
INSTANCE_NORM_UPDATE = InstanceNormUpdate()
BATCH_STATISTICS = BatchStatistics()
