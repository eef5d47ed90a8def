"""A lowered region as plain data. A graph carries it as text, since a cached one is never lowered again."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from math import prod
from numbers import Integral
from typing import Any, NamedTuple

from heuristics import Device
from heuristics.arithmetic import cdiv
from heuristics.device import LINE_BYTES, MAX_ACCESS_BYTES
from heuristics.problem.axes import dense_strides
from heuristics.problem.operand import ANY_ITEMSIZE
from schedulers.ir import saving
from schedulers.ir.fusion import Fusion
from schedulers.planning.inference import infer_subject
from schedulers.planning.plans import Plan, plan_for
from schedulers.planning.subject import Subject
from schedulers.planning.tensors import TensorSpec, layout_of
from schedulers.runtime.prepared import KEPT_CALLS

# A shorter row would lose too large a share of its memory to padding.
SHORTEST_PADDED_ROW = 1024

Dims = tuple[tuple[int, ...], ...]
"""For each dimension of a tensor, the numbers of the region's axes that it is made of, outermost first."""
Tables = tuple[tuple[int, int], ...]
"""The dimensions of a tensor that are read at computed indices, each with the axis by which the fusion
gathers from it, whose extent is 1. In `Dims`, these dimensions have the axes that their index follows."""


class Output(NamedTuple):
    dims: Dims
    dtype: str
    order: tuple[int, ...]
    """Its dimensions from the outermost in memory, as traced."""
    free: bool
    """Whether its users take any order as well."""
    multiplied: bool
    """Whether a matrix product reads it, and all its users take gaps between its rows."""

    def padded_row(self, shape: Sequence[Any], order: Sequence[int]) -> int | None:
        """The length of a row with its padding, if it needs any to start at an aligned address."""
        row, itemsize = shape[order[-1]] if order else 0, ANY_ITEMSIZE[self.dtype]
        is_long = isinstance(row, Integral) and int(row) >= SHORTEST_PADDED_ROW
        if not (self.multiplied and is_long and row * itemsize % MAX_ACCESS_BYTES):
            return None
        return cdiv(int(row) * itemsize, LINE_BYTES) * LINE_BYTES // itemsize

    def strides(self, shape: Sequence[Any], order: Sequence[int], pads: bool) -> Sequence[Any]:
        padded = list(shape)
        if pads and (row := self.padded_row(shape, order)):
            padded[order[-1]] = row
        return dense_strides(padded, order)


@dataclass(frozen=True, eq=False)
class Call:
    """The inputs are x0, x1, ... and the outputs y0, y1, ... in the fusion.

    A call's `sizes` are the extents of the `rank` axes, and then other whole numbers. Size i is scalar ni.
    """

    fusion: Fusion
    dims: tuple[int, ...]
    second_dims: tuple[tuple[int, ...], ...]
    inputs: tuple[Dims, ...]
    outputs: tuple[Output, ...]
    rank: int
    cooperative: bool
    batch_invariant: bool = False
    tables: tuple[Tables, ...] = ()
    """For each input, if any is read at computed indices."""

    @cached_property
    def text(self) -> str:
        rest = [getattr(self, field.name) for field in fields(self)[1:]]
        return json.dumps([saving.to_data(self.fusion), *rest], separators=(",", ":"))

    @cached_property
    def key(self) -> str:
        """A short name for its text."""
        return hashlib.sha256(self.text.encode()).hexdigest()[:16]

    @staticmethod
    @lru_cache(KEPT_CALLS)
    def read(text: str) -> "Call":
        fusion, *rest = json.loads(text)
        dims, second_dims, inputs, outputs, *others = _as_tuples(rest)
        outputs = tuple(Output(*output) for output in outputs)
        return Call(saving.from_data(fusion), dims, second_dims, inputs, outputs, *others)

    @cached_property
    def names(self) -> list[str]:
        return [*(f"x{n}" for n in range(len(self.inputs))), *(f"y{n}" for n in range(len(self.outputs)))]

    @cached_property
    def updated(self) -> list[int]:
        """The inputs that it writes."""
        return [number for number in range(len(self.inputs)) if self.names[number] in self.fusion.outputs]

    @property
    def pins(self) -> dict[str, Any]:
        pins = {} if self.cooperative else {"cooperative": False}
        return pins | {"batch_invariant": True} if self.batch_invariant else pins

    def output_shapes(self, sizes: Sequence[Any]) -> list[list[Any]]:
        return [[prod(sizes[axis] for axis in axes) for axes in output.dims] for output in self.outputs]

    def main_input(self, inputs: Sequence[TensorSpec], preferred: Sequence[bool] = ()) -> int:
        """Of those that vary along the most axes, the first that is laid out as most of them are."""
        orders = [axis_order(dims, spec.strides) for dims, spec in zip(self.inputs, inputs, strict=True)]
        wishes = preferred or [True] * len(orders)
        votes = Counter(tuple(order) for order, wish in zip(orders, wishes, strict=True) if wish)
        return max(range(len(orders)), key=lambda n: (len(orders[n]), wishes[n], votes[tuple(orders[n])]))

    def following(self, inputs: Sequence[TensorSpec]) -> "Call":
        """With each output that is free to do so laid out like the main input."""
        main = self.main_input(inputs)
        axes = axis_order(self.inputs[main], inputs[main].strides)
        outputs = (
            o._replace(order=tuple(turned(o.dims, o.order, axes))) if o.free else o for o in self.outputs
        )
        return replace(self, outputs=tuple(outputs))

    def along_axes(self, sizes: Sequence[int], tensors: Sequence[TensorSpec]) -> dict[str, TensorSpec]:
        """Takes the inputs and the outputs, each in its own dimensions. Gives them with one for each axis."""
        along, tables = {}, dict(zip(self.names, self.tables, strict=False))
        for name, dims, spec in zip(
            self.names, [*self.inputs, *(o.dims for o in self.outputs)], tensors, strict=True
        ):
            shape, strides = [1] * self.rank, [0] * self.rank
            gathered = dict(tables.get(name, ()))
            for dim, (axes, stride) in enumerate(zip(dims, spec.strides or (), strict=True)):
                if dim in gathered:
                    shape[gathered[dim]], strides[gathered[dim]] = spec.shape[dim], stride
                    continue
                for axis in reversed(axes):
                    shape[axis], strides[axis] = sizes[axis], stride
                    stride *= sizes[axis]
            if name in self.fusion.inputs or name in self.fusion.outputs:
                along[name] = TensorSpec(tuple(shape), spec.dtype, tuple(strides), spec.alignment)
        return along

    def subject(self, sizes: Sequence[int], tensors: Sequence[TensorSpec]) -> Subject:
        along = self.along_axes(sizes, tensors)
        # The first of the largest inputs sets the tile's direction, so it should run as most tensors do.
        kinds = {name: _kind(spec) for name, spec in along.items()}
        alike = Counter(kinds.values())
        along = {name: along[name] for name in sorted(along, key=lambda name: -alike[kinds[name]])}
        shape = tuple(sizes[: self.rank])
        subject = infer_subject(self.fusion, along, self.dims, list(self.second_dims) or None, shape)
        varied = set[int]().union(*map(subject.resolver.axes_of, subject.resolved.inputs))
        if subject.extents and any(n > 1 and axis not in varied for axis, n in enumerate(shape)):
            raise ValueError("no tensor varies along one of its axes")
        named = ((f"n{number}", int(size)) for number, size in enumerate(sizes))
        return replace(subject, integers=tuple(each for each in named if each[0] in self.fusion.integers))

    def plan(self, sizes: Sequence[int], tensors: Sequence[TensorSpec], device: Device) -> Plan:
        return plan_for(_subject(self.text, tuple(sizes), tuple(tensors)), device, None, self.pins)


def _kind(spec: TensorSpec) -> tuple[Any, ...]:
    """Tensors of one kind are contiguous along the same axis, and aligned along the same others."""
    layout = layout_of("a tensor", spec)
    return spec.shape, *((s == 1, s * layout.itemsize % MAX_ACCESS_BYTES == 0) for s in layout.strides)


def dim_order(strides: Any) -> list[int]:
    """A tensor's dimensions, from the outermost in memory."""
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def axis_order(dims: Dims, strides: Any) -> list[int]:
    """The axes along which a tensor varies, from the outermost in memory."""
    return [axis for dim in dim_order(strides) if strides[dim] for axis in dims[dim]]


def turned(dims: Dims, order: Sequence[int], axes: Sequence[int]) -> Sequence[int]:
    """The order of dimensions nearest to `axes`, for a tensor that has just those. Else `order`."""
    own = [axis for dim in order for axis in dims[dim]]
    if own == list(axes) or sorted(own) != sorted(axes):
        return order
    return sorted(range(len(dims)), key=lambda dim: axes.index(dims[dim][-1]) if dims[dim] else -1)


@lru_cache(KEPT_CALLS)
def _subject(text: str, sizes: tuple[int, ...], tensors: tuple[TensorSpec, ...]) -> Subject:
    """A model's layers repeat."""
    return Call.read(text).subject(sizes, tensors)


def _as_tuples(data: Any) -> Any:
    return tuple(map(_as_tuples, data)) if isinstance(data, list) else data
