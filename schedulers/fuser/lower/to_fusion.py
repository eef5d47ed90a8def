"""From a region's nodes to a fusion."""

import math
import operator
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from schedulers.fuser import aten, size_fractions
from schedulers.fuser.aten import op_of, value_of
from schedulers.fuser.lower import gradient_layouts
from schedulers.fuser.lower.call import Call, Dims, Output, Tables
from schedulers.fuser.lower.moving import Moving
from schedulers.fuser.lower.pooling import Pooling
from schedulers.fuser.lower.spots import Arithmetic, AxesChanged, Spot, along, axes_in
from schedulers.fuser.lower.turning import traced_order
from schedulers.fuser.regions import moves, placing
from schedulers.fuser.regions.boundary import Boundary
from schedulers.fuser.regions.domain import Axis, Extent, Place, leaves, moved, same
from schedulers.fuser.regions.growth import MOST_LARGE_INPUTS
from schedulers.fuser.regions.region import Region
from schedulers.ir.fusion import Fusion
from schedulers.ir.graph import walk
from schedulers.ir.places import guarded
from schedulers.ir.value import Value, constant, index, rand, scalar, tensor, where
from schedulers.torch_internals import compiling

# Each is in flight at once, in registers of its own. A 3×3 window on a sum of two tensors takes 18.
MOST_LOADS = 24


class Lowering:
    """Floats stay in fp32 from op to op, as in Inductor's own kernels, except where `_rounds` says so."""

    def __init__(self, region: Region, boundary: Boundary) -> None:
        self.region, self.boundary, self._table_axes = region, boundary, 0
        self._computed: dict[Node, set[int]] = {}
        """Of what is read in a window, the dimensions with a computed index in any of those reads.
        They all go through one operand, so that the cost model sees one tensor."""
        self._begin()

    def _begin(self) -> None:
        self.axes = self.region.domain.axes
        self.inputs: list[tuple[Node, Place]] = [
            (node, place)
            for node, place in self.boundary.inputs
            if not moved(place) and not self._computed.get(node)
        ]
        self.sizes: list[Extent] = [*(axis.extent for axis in self.axes), *[1] * self._table_axes]
        """The extent of each axis, and then the whole numbers that the maths takes."""
        self._second_dims: list[tuple[int, ...]] = []
        self._values: dict[Node, Any] = {}
        self._elsewhere: dict[tuple[Node, Spot], Any] = {}
        self._tables: dict[int, Tables] = {}
        self._loads: set[Value] = set()
        """Those at computed indices that each element makes, outside windows."""
        self._arithmetic, self._in_a_window = Arithmetic(self.axes, self._integer), False

    def call(self, name: str, cooperative: bool) -> Call:
        while True:
            try:
                return self._call(name, cooperative)
            except AxesChanged:
                self._begin()

    def _call(self, name: str, cooperative: bool) -> Call:
        members, updates = self.region.members, self.boundary.updates
        for node in dict.fromkeys([*self.boundary.computed, *updates]):
            if not moved(members[node].place):
                value = self._lowered(node, None)
                self._values[node] = value if isinstance(value, tuple) else self._typed(node, value)
        fresh = [node for node in self.boundary.outputs if node not in updates]
        read = [arg for arg, _ in self.inputs]
        if any(read.count(copy.all_input_nodes[0]) > 1 for copy in updates.values()):
            raise ValueError("it would update a tensor that it also reads elsewhere")
        values = {f"y{number}": self._values[node] for number, node in enumerate(fresh)}
        values |= {f"x{read.index(copy.all_input_nodes[0])}": self._values[n] for n, copy in updates.items()}
        fusion = Fusion(name, **values)
        loads = sum(value.op == "gather" and value.args[0].op == "input" for value in fusion.values)
        if loads > MOST_LOADS or len(self._loads) > MOST_LARGE_INPUTS:
            raise ValueError("its moves take too many loads")
        return Call(
            fusion=fusion,
            dims=self._numbers(self.region.domain.reduced),
            second_dims=tuple(self._second_dims),
            inputs=tuple(self._dims(place) for _, place in self.inputs),
            outputs=tuple(self._output(node, members[node].place) for node in fresh),
            rank=len(self.axes) + self._table_axes,
            cooperative=cooperative,
            tables=tuple(self._tables.get(number, ()) for number in range(len(read))) if self._tables else (),
        )

    def _numbers(self, axes: tuple[Axis, ...]) -> tuple[int, ...]:
        return tuple(map(self.axes.index, leaves(axes)))

    def _dims(self, place: Place) -> Dims:
        return tuple(map(self._numbers, place))

    def _output(self, node: Node, place: Place) -> Output:
        result, users = value_of(node), [u for u in aten.final_users(node) if u not in self.boundary.computed]
        wanted = gradient_layouts.wanted_order(node, users)
        order = wanted or traced_order(result)
        free = not wanted and all(aten.is_inlining(u) or op_of(u) in aten.CONVOLUTIONS for u in users)
        others = [op_of(user) for user in users if not aten.is_inlining(user)]
        multiplied = bool(others) and aten.MATRIX_PRODUCTS.issuperset(others)
        dtype = str(result.dtype).removeprefix("torch.")
        return Output(self._dims(place), dtype, tuple(order), free, multiplied)

    def _read(self, node: Node, place: Place, tables: Tables = ()) -> Value:
        for number, (other, at) in enumerate(self.inputs):
            if other is node and same(place, at) and self._tables.get(number, ()) == tables:
                return tensor(f"x{number}")
        self._tables |= {len(self.inputs): tables} if tables else {}
        self.inputs.append((node, place))
        return tensor(f"x{len(self.inputs) - 1}")

    def _load(self, node: Node, spot: Spot) -> Value:
        """Along each dimension whose index only counts, and never past its end, this is a plain read."""
        computed = [dim for dim, index in enumerate(spot.indices) if not spot.is_plain(dim)]
        known = self._computed.setdefault(node, set()) if self._in_a_window else self._computed.get(node)
        known = set(computed) if known is None else known
        if len(computed) > self._table_axes or not known.issuperset(computed):
            known.update(computed)
            self._table_axes = max(self._table_axes, len(known))
            raise AxesChanged
        computed = sorted(known)
        place = [axes_in(index) for index in spot.indices]
        taken = {axis for dim, axes in enumerate(place) if dim not in computed for axis in axes}
        for dim in computed:
            place[dim] = tuple(axis for axis in place[dim] if axis not in taken)
            taken.update(place[dim])
        tables = tuple((dim, axis) for axis, dim in enumerate(computed, len(self.axes)))
        value = self._read(node, tuple(place), tables)
        for dim, axis in tables:
            value = value.gather(axis, guarded(self._arithmetic.number(spot.indices[dim]), spot.wanted))
        if tables and not self._in_a_window and any(axis.reduced for axis in taken):
            self._loads.add(value)
        return value

    def _at(self, node: Node, spot: Spot) -> Any:
        """The value of a node that lies behind a move."""
        if aten.is_constant(node):
            return self._argument(node, node, None)
        if (node, spot) not in self._elsewhere:
            value = self._lowered(node, spot) if node in self.region.members else self._load(node, spot)
            if isinstance(value, Value) and node in self.region.members:
                value = self._typed(node, value)
            self._elsewhere[node, spot] = value
        return self._elsewhere[node, spot]

    def _integer(self, number: Extent) -> Value:
        if isinstance(number, int):
            return constant(number)
        if number not in self.sizes:
            self.sizes.append(number)
        return scalar(f"n{self.sizes.index(number)}", integer=True)

    def _argument(self, node: Node, arg: Any, spot: Spot | None = None) -> Any:
        """A `spot` is that of the node, if it lies behind a move."""
        if isinstance(arg, bool):
            return constant(int(arg)).to("bool")
        if isinstance(arg, int | float):
            return constant(arg)
        if not isinstance(arg, Node):
            return arg
        if aten.is_constant(arg):
            return _element(arg.args[-1], value_of(arg).dtype, _has_float64(node))
        if isinstance(value_of(arg), int | torch.SymInt):
            return self._integer(compiling.expression(value_of(arg)))
        if size_fractions.is_fraction(arg, node):
            return size_fractions.spelled(arg, self._integer, "float64" if _has_float64(node) else "float32")
        if spot:
            return self._at(arg, spot.broadcast_from(aten.shape_of(arg)))
        if arg in self._values:
            return self._values[arg]
        return self._load(arg, Spot.of(self.region.members[node].arguments[arg]))

    def _lowered(self, node: Node, spot: Spot | None) -> Value | tuple[Value, ...]:
        """At a `spot`, or else in the node's own place."""
        op, member = op_of(node), self.region.members[node]
        args: Any = node.args
        if op is operator.getitem:
            part: Value = (self._at(args[0], spot) if spot else self._values[args[0]])[args[1]]
            return part
        if op is aten.prims.iota:
            places = self._place_number(spot or Spot.of(member.place))
            start, step = (self._argument(node, node.kwargs[name]) for name in ("start", "step"))
            return places if (start.detail, step.detail) == (0, 1) else places * step + start
        if compiling.is_uniform_random(node):
            return rand(self._read(args[1], ()), self._place_number(spot or Spot.of(member.place)))
        if aten.is_reduction(node):
            results = self._reduced(node, spot)
            return results if isinstance(value_of(node), tuple | list) else results[0]
        if aten.is_pointwise(node):
            given = [self._argument(node, arg, spot) for arg in args]
            if op in aten.COMPARISONS or op in aten.CHOICES:
                dtype = torch.result_type(*map(_type_example, args))
                given = [_narrowed(v, _type_of(arg), dtype) for v, arg in zip(given, args, strict=True)]
                given = self._as_compared(given, dtype) if op in aten.COMPARISONS else given
            if op is aten.aten.view.dtype:  # it takes the bits that memory would have
                given[0] = _cast(given[0], value_of(args[0]).dtype)
            given = _promoted(node, given)
            if op is aten.aten.add and value_of(node).dtype == torch.bool:
                return given[0] | given[1] if node.kwargs.get("alpha", True) else given[0]
            factors = {k: v for k, v in node.kwargs.items() if k != "rounding_mode"}
            if not value_of(node).is_floating_point():  # torch cuts a factor down to the result's type
                factors = {k: int(v) if isinstance(v, float) else v for k, v in factors.items()}
            named = {k: self._argument(node, v) for k, v in factors.items()}
            return aten.spelling(node)(*given, **named)
        is_move = op in moves.MOVES and all(map(moved, member.arguments.values()))
        if not (spot or is_move):
            return self._in_its_row(node)
        spot = spot or Spot.of(member.place)
        if op in moves.POOLS:
            outside, self._in_a_window = self._in_a_window, True
            pooled = Pooling(node, self._arithmetic, self._at).value(spot)
            self._in_a_window = outside
            return pooled
        return Moving(self._arithmetic, self._at, _element).value(node, spot)

    def _in_its_row(self, node: Node) -> Value:
        """A view, a gather, or half of a row. Unlike a move, these may follow a reduction."""
        member, args = self.region.members[node], node.args
        if (dim := placing.joined_dim(node)) is not None:
            pieces: Any = map_arg(args[0], lambda piece: self._argument(node, piece))
            return where(index(self._numbers(member.place[dim])[0]).eq(0), *pieces)
        first: Value = self._argument(node, args[0])
        source = member.arguments.get(node.all_input_nodes[0])
        if op_of(node) is aten.aten.gather:
            assert source is not None and isinstance(args[1], int)  # noqa: PT018
            along = self._numbers(source[args[1]])
            if len(along) > 1:
                raise ValueError("it gathers along a dimension that a view splits")
            return first.gather(along[0], self._argument(node, args[2]))
        if not (half := aten.half_taken(node)):
            assert op_of(node) in aten.VIEWS, f"{node.target} has no spelling in a fusion"
            return first
        if op_of(node) is aten.aten.slice:
            return first if source is None else first.gather(self._numbers(source[half.dim])[0], half.which)
        inside = index(self._numbers(member.place[half.dim])[0]).eq(half.which)
        return where(inside, self._argument(node, args[1]), first)

    def _place_number(self, spot: Spot) -> Value:
        return self._arithmetic.number(tuple(chain(*spot.indices)), wide=True)

    def _whole_row(self, reduction: Node, result: Spot) -> Spot:
        """The spot in the input of a reduction that lies behind a pad of the kept axes."""
        shape, dims = aten.shape_of(reduction.all_input_nodes[0]), aten.reduced_dims(reduction)
        row = iter(self._arithmetic.reshaped(along(self.region.domain.reduced), [shape[dim] for dim in dims]))
        kept = iter(
            each
            for dim, each in enumerate(result.indices)
            if len(result.indices) < len(shape) or dim not in dims
        )
        return Spot(tuple(next(row if dim in dims else kept) for dim in range(len(shape))), result.wanted)

    def _reduced(self, node: Node, spot: Spot | None) -> tuple[Value, ...]:
        member, x = (
            self.region.members[node],
            self._argument(node, node.args[0], spot and self._whole_row(node, spot)),
        )
        if dtype := node.kwargs.get("dtype"):
            x = _converted(x, value_of(node.args[0]).dtype, dtype, rounds=True)  # type: ignore[arg-type]
        axes = leaves(member.summed or self.region.domain.reduced)

        def count() -> Value:
            return self._integer(math.prod(axis.extent for axis in axes))

        if member.summed is None:
            options = {name: node.kwargs[name] for name in ("correction", "k") if name in node.kwargs}
            return aten.REDUCERS[op_of(node)].results(x, count, **options)
        if (numbers := tuple(sorted(self._numbers(axes)))) not in self._second_dims:
            self._second_dims.append(numbers)
        total = aten.SECOND_REDUCERS[op_of(node)](x, axis_set=1 + self._second_dims.index(numbers))
        return (total / count() if op_of(node) is aten.aten.mean else total,)

    def _as_compared(self, given: list[Value], dtype: torch.dtype) -> list[Value]:
        """torch compares in the tensors' type. Unrounded, `x == x.amax()` could hold nowhere."""
        if dtype not in aten.SIXTEEN_BITS:
            return given
        if any(value.op == "random" for value in walk(given, through_reductions=False) if value in given):
            # Dropout must keep the very elements that Inductor would.
            return [
                constant(_rounded(v.detail, dtype))
                if v.op == "constant" and compiling.rounds_compared_numbers()
                else v
                for v in given
            ]
        if any(value.op == "constant" and value.detail == 0 for value in given):  # rounding keeps the sign
            return given
        return [
            constant(_rounded(v.detail, dtype))
            if v.op == "constant"
            else v
            if v.op == "input"
            else v.to(dtype)
            for v in given
        ]

    def _typed(self, node: Node, value: Value) -> Value:
        dtype = value_of(node).dtype
        if aten.is_view(node) or (op_of(node) is aten.prims.iota and dtype == torch.int64):
            return value
        if compiling.is_uniform_random(node):  # an fp32 already, which `_as_compared` must still recognize
            return value
        if op_of(node) is aten.prims.convert_element_type:
            return _converted(value, value_of(node.args[0]).dtype, dtype, self._rounds(node, value))
        if not dtype.is_floating_point:
            return _cast(value, dtype)
        given = [value_of(arg).dtype for arg in aten.tensor_arguments(node)]
        if (
            given
            and dtype not in given
            and (dtype == torch.float64 or not any(t.is_floating_point for t in given))
        ):
            value = _cast(value, torch.promote_types(dtype, torch.float32))  # as in `integers * 1.0`
        narrow = dtype.itemsize == 1 or (dtype in aten.SIXTEEN_BITS and self._rounds(node, value))
        return _cast(value, dtype) if narrow else value

    def _rounds(self, node: Node, value: Value) -> bool:
        """Whether a float is rounded to its node's type before the kernel uses it further."""
        if value.op == "random":
            return False
        return (
            compiling.rounds_every_result() or compiling.is_users_cast(node) or node in self.boundary.rounded
        )


def _element(number: Any, dtype: torch.dtype, beside_float64: bool = True) -> Value:
    """A number as a tensor of this type holds it."""
    if not dtype.is_floating_point:
        return constant(int(bool(number) if dtype == torch.bool else number)).to(dtype)
    as_it_is = dtype == torch.float32 and not beside_float64  # maths in fp32 rounds it to that by itself
    return constant(float(number) if as_it_is else _rounded(number, dtype))


def _cast(value: Value, dtype: torch.dtype) -> Value:
    cast = value.to(dtype, saturate=_saturates(dtype))
    return value if (value.op, value.detail) == ("cast", cast.detail) else cast


@cache
def _saturates(dtype: torch.dtype) -> bool:
    """Whether torch's cast of an infinity is finite. For float8_e4m3fn, its versions differ in that."""
    return dtype.is_floating_point and math.isfinite(_rounded(math.inf, dtype))


def _has_float64(node: Node) -> bool:
    results = map(value_of, (node, *node.all_input_nodes))
    return any(isinstance(each, torch.Tensor) and each.dtype == torch.float64 for each in results)


def _promoted(node: Node, given: list[Value]) -> list[Value]:
    """A pointwise op's arguments, cast wherever the fusion would not by itself promote them as torch does.

    That is so in an op of several steps, such as `x + k * alpha`, whose first step sees only some of them.
    It is also so beside fp64, since a tensor with no dimensions does not widen one that has some.
    """
    op, dtype = op_of(node), value_of(node).dtype
    if op in aten.COMPARISONS:
        dtype = torch.result_type(*map(_type_example, node.args))
    in_steps = op in aten.IN_STEPS or "alpha" in node.kwargs
    if op is aten.prims.convert_element_type or dtype == torch.bool or not (in_steps or _has_float64(node)):
        return given

    def worked_in(dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if dtype.is_floating_point and dtype != torch.float64 else dtype

    promoted = list(given)
    for number, arg in enumerate(node.args):
        is_condition = op is aten.aten.where and not number
        is_tensor = isinstance(value_of(arg), torch.Tensor) and given[number].op != "constant"
        if is_tensor and not is_condition and worked_in(_type_of(arg)) != worked_in(dtype):
            promoted[number] = _cast(given[number], worked_in(dtype))
    return promoted


def _type_example(argument: Any) -> Any:
    """What `torch.result_type` takes in its place."""
    value = value_of(argument)
    return 0 if isinstance(value, torch.SymInt) else value


def _type_of(argument: Any) -> torch.dtype:
    value = value_of(argument)
    if isinstance(value, torch.Tensor):
        return value.dtype
    return torch.float64 if isinstance(value, float) else torch.int64


def _narrowed(value: Value, given: torch.dtype, common: torch.dtype) -> Value:
    """An operand in the type that torch compares in. Beside uint8, for one, -1 is 255."""
    if value.op == "constant":
        if common.is_floating_point or common == torch.bool:
            return value
        limits = torch.iinfo(common)
        return constant((value.detail - limits.min) % 2**limits.bits + limits.min)
    fits = given == common or given.itemsize < common.itemsize
    return value if fits else _cast(value, common)


def _converted(value: Value, given: torch.dtype, wanted: torch.dtype, rounds: bool) -> Value:
    if given == wanted and wanted.is_floating_point:
        return value
    if not (given.is_floating_point and wanted.is_floating_point) or wanted.itemsize == 1:
        return _cast(value, wanted)
    if wanted in aten.SIXTEEN_BITS and rounds:
        return _cast(value, wanted)
    return (
        _cast(value, torch.promote_types(wanted, torch.float32))
        if torch.float64 in (given, wanted)
        else value
    )


def _rounded(number: float, dtype: torch.dtype) -> float:
    with compiling.without_modes():
        return float(torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).double())
