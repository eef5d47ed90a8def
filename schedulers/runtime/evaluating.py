"""A fusion worked out with torch's own ops, on any device and for any shape. A tracer can follow it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from math import inf, nan, prod

import torch
from torch import Tensor

from heuristics.problem.operand import FLOAT8_ITEMSIZE, INDEX
from schedulers.ir.fusion import Fusion
from schedulers.ir.graph import walk
from schedulers.ir.pointwise import POINTWISE
from schedulers.ir.reducers import EXPONENTIALS, PRODUCT, SUM, WELFORD, Reducer
from schedulers.ir.types import FLOATS, WHOLE, Types
from schedulers.ir.value import OVERFLOWS, SHARE, Value, index_axes, overflows
from schedulers.planning.shape_rewrites import broadcast_shapes

Dims = tuple[int, ...]


def _flattened(x: Tensor, dims: Dims) -> Tensor:
    """With the reduced axes as one last axis, and a length of 1 in the place of each."""
    kept = [1 if axis in dims else n for axis, n in enumerate(x.shape)]
    last = tuple(range(x.dim() - len(dims), x.dim()))
    return x.movedim(dims, last).reshape(*kept, prod(x.shape[axis] for axis in dims))


def _exponentials(x: Tensor, dims: Dims) -> tuple[Tensor, ...]:
    peak = x.amax(dims, keepdim=True)
    return peak, (x - peak).exp().sum(dims, keepdim=True).masked_fill(peak.isinf(), 1)


def _moments(x: Tensor, dims: Dims) -> tuple[Tensor, ...]:
    (var, mean), count = torch.var_mean(x, dims, correction=0, keepdim=True), prod(x.shape[d] for d in dims)
    return torch.full_like(var, count), mean, var * count


_REDUCERS: dict[str, Callable[[Tensor, Dims], tuple[Tensor, ...]]] = {
    "sum": lambda x, dims: (x.sum(dims, keepdim=True) if dims else x,),
    "product": lambda x, dims: (_flattened(x, dims).prod(-1),),
    "max": lambda x, dims: (x.amax(dims, keepdim=True),),
    "welford": _moments,
    "argmax": lambda x, dims: (x.amax(dims, keepdim=True), _flattened(x, dims).argmax(-1)),
    "exponentials": _exponentials,
}


def _reduced(reducer: Reducer, x: Tensor, dims: Dims) -> tuple[Tensor, ...]:
    if reducer.name.startswith("top"):
        return tuple(_flattened(x, dims).topk(len(reducer.state)).values.unbind(-1))
    if reducer in (SUM, PRODUCT) or all(n != 0 for n in x.shape):
        return _REDUCERS[reducer.name](x, dims)
    zeros = x.sum(dims, keepdim=True)
    if reducer is WELFORD:
        return zeros, zeros + nan, zeros + nan
    if reducer is EXPONENTIALS:
        return zeros - inf, zeros
    # A softmax that is written out has a maximum in it, even where its rows are empty.
    lowest = -inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    return torch.full_like(zeros, lowest, dtype=x.dtype), zeros.long()


class Evaluator:
    """It follows the fusion as written, without planning's rewrites. No float is narrower than `dtype`."""

    def __init__(
        self,
        fusion: Fusion,
        axis_sets: Sequence[Dims],
        inputs: Mapping[str, Tensor],
        scalars: Mapping[str, float],
        dtype: torch.dtype,
        shape: Sequence[int] | None,
    ) -> None:
        self.axis_sets, self.inputs, self.dtype = axis_sets, inputs, dtype
        shapes = broadcast_shapes(fusion, {name: tuple(tensor.shape) for name, tensor in inputs.items()})
        self.shape = tuple(torch.broadcast_shapes(*shapes.values()) if shape is None else shape)
        self.device = next(iter(inputs.values())).device
        self.scalars = scalars
        self.types = Types(fusion, {name: str(t.dtype).removeprefix("torch.") for name, t in inputs.items()})

    def run(
        self, roots: Sequence[Value], piece: Mapping[int, range], given: Mapping[Value, Tensor]
    ) -> list[Tensor]:
        """For the elements in `piece`, which has a range for some axes."""
        moves = [value for value in walk(roots, leaves=given) if value.op in ("gather", "roll")]
        known: dict[Value, tuple[Tensor, ...]] = {value: (tensor,) for value, tensor in given.items()}
        known |= {
            value: (self._moved(value, piece),)
            for value in walk(roots, leaves=[*given, *moves])
            if value in moves
        }
        values = [value for value in walk(roots, leaves=known) if value not in known]
        uses = Counter([*(arg for value in values for arg in value.args), *roots])
        for value in values:
            known[value] = self._evaluate(value, [known[arg] for arg in value.args], piece)
            for arg in value.args:  # pieces are large
                uses[arg] -= 1
                if not uses[arg]:
                    del known[arg]
        return [known[root][0] for root in roots]

    def _type(self, held: str) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, held)
        return torch.promote_types(self.dtype, dtype) if held in FLOATS else dtype

    def _as(self, tensor: Tensor, held: str) -> Tensor:
        return tensor.to(self._type(held))

    def _evaluate(
        self, value: Value, args: list[tuple[Tensor, ...]], piece: Mapping[int, range]
    ) -> tuple[Tensor, ...]:
        stored, held = self.types.stored[value], self.types.held(value)
        if value.op == "input":
            return (self._as(self._input(value.detail, piece), held),)
        if value.op == "state":
            return (self._as(args[0][value.detail], held),)
        if not args:
            return (self._number(value),)
        taken = [
            self._as(arg[0], dtype) for arg, dtype in zip(args, self.types.arguments[value], strict=False)
        ]
        if value.op == "reduce":
            shape = [len(piece[axis]) if axis in piece else n for axis, n in enumerate(self.shape)]
            dims = self.axis_sets[value.detail.axis_set]
            for axis in set(self.axis_sets[0]).difference(dims):  # one value for each result stays one
                shape[axis] = taken[0].shape[axis] if taken[0].dim() else 1
            return _reduced(value.detail.reducer, taken[0].expand(shape), dims)
        if value.op == "view":
            bits = taken[0].to(getattr(torch, self.types.stored[value.args[0]]))
            return (self._as(bits.view(getattr(torch, stored)), held),)
        if value.op != "cast":
            result = POINTWISE[value.op].reference(*taken)
            return (self._as(result.to(getattr(torch, stored)) if "int" in stored else result, held),)
        narrow = getattr(torch, stored)
        if stored not in FLOAT8_ITEMSIZE:
            return (self._as(taken[0].to(narrow), held),)
        given = taken[0].float()
        result = self._as(given.clamp(torch.finfo(narrow).min, torch.finfo(narrow).max).to(narrow), held)
        if overflows(value):
            result = torch.where(given.abs() > OVERFLOWS[stored][0], given * taken[1], result)
        return (result,)

    def _number(self, value: Value) -> Tensor:
        whole = self.types.stored[value] in (WHOLE, "int64")
        dtype = torch.int64 if whole else self._type(self.types.held(value))
        if value.detail == SHARE:  # which is infinite for no elements, so that their mean is NaN
            count = prod(self.shape[axis] for axis in self.axis_sets[0])
            return 1 / torch.full((), count, dtype=dtype, device=self.device)
        number = value.detail if value.op == "constant" else self.scalars[value.detail]
        return torch.full((), number, dtype=dtype, device=self.device)

    def _input(self, name: str, piece: Mapping[int, range]) -> Tensor:
        if not name.startswith(INDEX):
            return narrowed(self.inputs[name], piece)
        axes = [axis % len(self.shape) for axis in index_axes(name) or self.axis_sets[0]]
        number = torch.zeros([1] * len(self.shape), dtype=torch.int64, device=self.device)
        for axis in axes:
            start, stop = (piece[axis].start, piece[axis].stop) if axis in piece else (0, self.shape[axis])
            along = [stop - start if each == axis else 1 for each in range(len(self.shape))]
            number = number * self.shape[axis] + torch.arange(start, stop, device=self.device).view(along)
        return number

    def _moved(self, value: Value, piece: Mapping[int, range]) -> Tensor:
        rank = len(self.shape)
        axis = (value.detail if value.op == "gather" else value.detail[1]) % rank
        (source,) = self.run(value.args[:1], {a: part for a, part in piece.items() if a != axis}, {})
        if not source.dim() or source.shape[axis] == 1:
            return source
        if value.op == "roll":
            return narrowed(source.roll(value.detail[0], axis), {a: p for a, p in piece.items() if a == axis})
        (place,) = self.run(value.args[1:], piece, {})
        return source.take_along_dim(place.long().reshape(place.shape or [1] * rank), axis)


def narrowed(tensor: Tensor, piece: Mapping[int, range]) -> Tensor:
    for axis, part in piece.items():
        tensor = tensor if tensor.shape[axis] == 1 else tensor.narrow(axis, part.start, len(part))
    return tensor


def evaluate(
    fusion: Fusion,
    axis_sets: Sequence[Dims],
    inputs: Mapping[str, Tensor],
    scalars: Mapping[str, float],
    dtype: torch.dtype,
    shape: Sequence[int] | None = None,
) -> dict[str, Tensor]:
    """With floats in `dtype`, or in fp64 where the fusion has them so. The inputs have one rank.

    An output is left broadcast along the axes in which it does not vary, and is not cast to a stored type.
    """
    results = Evaluator(fusion, axis_sets, inputs, scalars, dtype, shape).run(
        [*fusion.outputs.values()], {}, {}
    )
    return dict(zip(fusion.outputs, results, strict=True))
