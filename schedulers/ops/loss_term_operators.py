"""The torch ops for what some of a row's classes add to its cross-entropy. See `loss_formulas.Terms`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from schedulers import loss_formulas
from schedulers.ops.base import Binding, Call, Named, Operator, Tensors, needs_gradient
from schedulers.ops.derivatives import pullback
from schedulers.ops.loss_operators import class_views, row_shape
from schedulers.ops.tensor_checks import empty_in_order_of

_TENSORS = "Tensor x, Tensor? probabilities, {}Tensor? target, Tensor? weight"
_NUMBERS = "float smoothing, float each"
_SUMS = ("total", "gap", "mass")


def _kind(tensors: Named, smoothed: bool) -> loss_formulas.Terms:
    axis = 1 - max(tensors["x"].dim(), 2)
    return loss_formulas.Terms(axis, "probabilities" in tensors, "weight" in tensors, smoothed)


def _expression(given: Named, call: Call) -> list[Tensor]:
    (smoothing, each), views = call.numbers, class_views(given)
    x = views["x"]
    peak = x.detach().amax(1, keepdim=True).nan_to_num(math.nan, math.inf, 0)
    classes = torch.arange(x.shape[1], device=x.device).view(-1, *[1] * (x.dim() - 2))
    chosen = views["probabilities"] if "probabilities" in views else (views["target"] == classes).to(x.dtype)
    mass = (chosen * (1 - smoothing) + each) * views.get("weight", 1)
    gaps = peak - x if "probabilities" in views else (peak - x).where(mass != 0, 0)
    return [terms.sum(1).reshape(row_shape(given["x"])) for terms in ((x - peak).exp(), mass * gaps, mass)]


class TermsBackward(Operator):
    differentiable_inputs = 5
    dtypes = {"target": (torch.int64,)}  # noqa: RUF012

    def __init__(self) -> None:
        tensors = _TENSORS.format("Tensor dtotal, Tensor dgap, Tensor dmass, ") + ", Tensor peak"
        options = "bool smoothed, bool of_probabilities"
        super().__init__("cross_entropy_terms_backward", tensors, options, _NUMBERS, results=None)

    def allocate(self, given: Named, *options: Any) -> dict[str, Tensor]:
        return {
            f"d{name}": empty_in_order_of(given[name]) for name in ("x", "probabilities")[: 1 + options[1]]
        }

    def bind(self, tensors: Named, *options: Any) -> Binding:
        return Binding(
            loss_formulas.terms_backward(_kind(tensors, options[0]), options[1]), (1,), class_views(tensors)
        )

    def expression(self, given: Named, call: Call) -> Sequence[Tensor]:
        wanted, incoming = (
            ("x", "probabilities")[: 1 + call.options[1]],
            [given[f"d{name}"] for name in _SUMS],
        )
        return pullback(lambda tensors: _expression(tensors, call), given, wanted, incoming)


class Terms(Operator):
    """Its results are each row's total, gap, mass and peak."""

    differentiable_inputs, differentiable_results = 2, 3
    dtypes = TermsBackward.dtypes

    def __init__(self) -> None:
        super().__init__("cross_entropy_terms", _TENSORS.format(""), "bool smoothed", _NUMBERS, results=4)
        self._backward = TermsBackward()

    def allocate(self, given: Named, *options: Any) -> dict[str, Tensor]:
        x = given["x"]
        wide = torch.promote_types(
            torch.promote_types(x.dtype, given.get("probabilities", x).dtype), torch.float32
        )
        return {name: x.new_empty(row_shape(x), dtype=wide) for name in (*_SUMS, "peak")}

    def bind(self, tensors: Named, *options: Any) -> Binding:
        return Binding(loss_formulas.terms(_kind(tensors, options[0])), (1,), class_views(tensors))

    def expression(self, given: Named, call: Call) -> Sequence[Tensor]:
        return _expression(given, call)

    def save(self, ctx: Any, tensors: Tensors, results: Sequence[Tensor]) -> None:
        ctx.save_for_backward(*tensors, results[-1])

    def gradients(self, ctx: Any, call: Call, *incoming: Any) -> Tensors:
        x, probabilities, target, weight, peak = ctx.saved_tensors
        given = [torch.zeros_like(peak) if each is None else each for each in incoming]
        options = (call.options[0], probabilities is not None and needs_gradient(ctx, "probabilities"))
        backward = Call(options, call.numbers, call.backward_params, mapped=call.mapped)
        return [*self._backward((x, probabilities, *given, target, weight, peak), backward), None][:2]


TERMS = Terms()
