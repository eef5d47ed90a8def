"""The rewrites that need to know shapes. After them, a fusion is ready for the generator."""

from collections.abc import Collection, Mapping, Sequence
from math import prod

from heuristics.problem.axes import checked_dims, dense_strides
from heuristics.problem.operand import INDEX
from schedulers.ir.fusion import Fusion, axis_set, is_second_sum, reducer_of, summand
from schedulers.ir.graph import operand_of, rebuilt, substituted, varying, walk
from schedulers.ir.places import unguarded
from schedulers.ir.reducers import MAX, SUM
from schedulers.ir.rewrites import simplified
from schedulers.ir.types import Types, in_float64
from schedulers.ir.value import Load, Value, constant, index, index_axes, where
from schedulers.planning.tables import Access

Shape = tuple[int, ...]
# Up to this, fp32 tells all whole numbers apart.
EXACT_IN_FP32 = 2**24


def tensor_behind(operand: str) -> tuple[str, Shape]:
    """An operand's tensor, and the axes along which that is gathered from."""
    return Access.of(operand)[:2]


def broadcast_shapes(fusion: Fusion, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Each input's shape, with 1 along an axis in which it is only ever gathered from."""
    rank = len(next(iter(shapes.values())))
    gathered: dict[Value, set[int]] = {value: set() for value in fusion.outputs.values()}
    for value in reversed(fusion.values):
        for position, arg in enumerate(value.args):
            axes = set() if value.op == "reduce" else set(gathered[value])
            if value.op == "gather" and position == 0:
                axes.add(_checked_axis(value.detail, rank))
            gathered[arg] = gathered.get(arg, axes) & axes
    return {
        value.detail: tuple(1 if axis in axes else n for axis, n in enumerate(shapes[value.detail]))
        for value, axes in gathered.items()
        if value.op == "input" and value.detail in shapes
    }


def indexed_axes(value: Value) -> tuple[int, ...]:
    """The arguments of an `index`, and nothing for any other value."""
    return index_axes(value.detail) if value.op == "input" and value.detail.startswith(INDEX) else ()


class Resolver:
    """`shapes` has every tensor's, in one rank, and `shape` is what they broadcast to."""

    def __init__(self, shapes: Mapping[str, Shape], shape: Shape, dims: Sequence[int]) -> None:
        self.shapes, self.shape, self.dims = shapes, shape, dims
        self._long_dims = {axis for axis in dims if shape[axis] > 1}
        self._count = prod(shape[axis] for axis in dims)

    def resolve(self, fusion: Fusion, dtypes: Mapping[str, str]) -> Fusion:
        """`dtypes` has the type of each input, and of any outputs."""
        types, outputs = Types(fusion, dtypes), self.placed(fusion)
        # An output that is given as fp64 asks for more digits than maths in fp32 would fill it with.
        asked = (value for name, value in outputs.items() if dtypes.get(name) == "float64")
        if any(types.held(value) == "float32" and value.op not in ("cast", "input") for value in asked):
            outputs = in_float64(outputs, types)
        outputs = rebuilt(outputs, lambda value: self._cheaper_sum(value, types))
        return Fusion(fusion.name, **self._with_walks(simplified(outputs, types)))

    def placed(self, fusion: Fusion) -> dict[str, Value]:
        """Its outputs, with axes counted from 0, and with loads for its gathers and rolls."""
        return rebuilt(fusion.outputs, self._placed)

    def axes_of(self, operand: str) -> set[int]:
        """Those along which it varies."""
        if operand.startswith(INDEX):
            return {axis for axis in index_axes(operand) or self.dims if self.shape[axis] > 1}
        tensor, gathered, walks = Access.of(operand)
        own = {axis for axis, n in enumerate(self.shapes[tensor]) if n > 1 and axis not in gathered}
        return own.union(*walks)

    def tiled(self, values: Sequence[Value]) -> set[Value]:
        """Those that vary along the reduction. `values` are in the order of `walk`."""
        operands = filter(None, map(operand_of, values))
        return varying(values, {name for name in operands if self.axes_of(name) & self._long_dims})

    def varies(self, value: Value) -> bool:
        return value in self.tiled(list(walk([value], through_reductions=False)))

    def _axis(self, axis: int) -> int:
        return _checked_axis(axis, len(self.shape))

    def _placed(self, value: Value) -> Value | None:
        if axes := indexed_axes(value):
            placed = [*map(self._axis, axes)]
            checked_dims(placed, len(self.shape))  # none may come twice
            return index(*placed)
        if value.op == "gather":
            return self._at(value.args[0], self._axis(value.detail), value.args[1], checked=True)
        if value.op == "roll":
            axis = self._axis(value.detail[1])
            length = self.shape[axis]
            place = Value("wrap", (index(axis) + -value.detail[0] % length, constant(length)))
            return self._at(value.args[0], axis, place, checked=False)
        return None

    def _at(self, source: Value, axis: int, place: Value, checked: bool) -> Value:
        """`source` at another place: the same maths, on its inputs at that place."""
        moved: dict[Value, Value] = {}
        for value in walk([source], through_reductions=False):
            name, args = operand_of(value), tuple(moved.get(arg, arg) for arg in value.args)
            if value.op == "state":
                if axis not in self.dims:
                    raise ValueError(f"cannot gather or roll a reduction's results along their axis {axis}")
            elif name and name.startswith(INDEX):
                if axis in (axes := index_axes(name)):
                    steps = dense_strides(self.shape, axes)
                    terms = [_repeated(place if each == axis else index(each), steps[each]) for each in axes]
                    moved[value] = sum(terms[1:], terms[0])
            elif name and (axis in self.axes_of(name) or (value is source and value.op == "input")):
                moved[value] = self._load(Value(value.op, args, value.detail), axis, place, checked)
            else:
                moved[value] = Value(value.op, args, value.detail)
        return moved.get(source, source)

    def _load(self, read: Value, axis: int, place: Value, checked: bool) -> Value:
        """An input, or a load that has other indices already, at `place` along `axis`."""
        tensor, axes, _ = Access.of(operand_of(read) or "")
        known, length = place.op == "constant", self.shapes[tensor][axis]
        if known and not 0 <= place.detail < length:
            raise ValueError(
                f"index {place.detail} is out of bounds for axis {axis} of {tensor}, "
                f"whose places are 0 to {length - 1}"
            )
        checked = (checked and not known and place.op != "guarded") or bool(axes and read.detail.checked)
        return Value(
            "load", (*read.args, place), Load(Access(tensor, (*axes, axis)).operand, tensor, checked)
        )

    def _with_walks(self, outputs: Mapping[str, Value]) -> dict[str, Value]:
        """With each load's operand named for the axes along which its indices vary."""

        def axes_in(root: Value) -> set[int]:
            found: dict[Value, set[int]] = {}
            for value in walk([root]):
                own = self.axes_of(name) if (name := operand_of(value)) else set()
                found[value] = own.union(*(found[arg] for arg in value.args))
                found[value] -= self._long_dims if value.op == "reduce" else set()
            return found[root]

        def named(value: Value) -> Value | None:
            if value.op != "load":
                return None
            access, walks = Access.of(value.detail.operand), []
            seen = self.axes_of(access.operand)
            for place in value.args:
                walks.append(tuple(sorted(axes_in(unguarded(place)[0]) - seen)))
                seen.update(walks[-1])
            operand = access._replace(walks=tuple(walks) if any(walks) else ()).operand
            return Value("load", value.args, value.detail._replace(operand=operand))

        return rebuilt(outputs, named)

    def _cheaper_sum(self, value: Value, types: Types) -> Value | None:
        if value.op == "state" and value.args[0].detail == (MAX, 0) and self._count > 1:
            return None if self.varies(summand(value)) else summand(value)
        if value.op in ("div", "mul") and _is_sum(value.args[0]) and value.args[1].op == "constant":
            is_mean = value.args[1].detail == (self._count if value.op == "div" else 1 / self._count)
            is_mean = is_mean and self._count > 1 and types.counts_as_float(value.args[0])
            return summand(value.args[0]).mean() if is_mean else None
        return self._one_hot_sum(summand(value), types) if _is_sum(value) else None

    def _one_hot_sum(self, term: Value, types: Types) -> Value | None:
        """A term that varies only where `index == target`, as in cross-entropy's gradient, needs no pass."""
        if len(self._long_dims) != 1:
            return None
        place, values = index(*self._long_dims), list(walk([term], through_reductions=False))
        tiled = self.tiled(values)
        hits = [v for v in values if v.op == "eq" and [arg for arg in v.args if arg in tiled] == [place]]
        if len(hits) != 1:
            return None
        target = next(arg for arg in hits[0].args if arg is not place)
        if types.counts_as_float(target) and self._count > EXACT_IN_FP32:
            return None  # several places could equal it
        if any(value.op in ("load", "bounded") and not tiled.isdisjoint(value.args) for value in values):
            return None  # it would be read at a place that no element reads, which might be out of range
        # An earlier reduction inside the term still sees the whole row.
        terms = [
            substituted({"": term}, {hits[0]: constant(n).to("bool")}, through_reductions=False)[""]
            for n in (1, 0)
        ]
        if self.tiled(list(walk(terms, through_reductions=False))):
            return None
        present = (target >= 0) & (target < self._count) & target.floor().eq(target)
        return where(
            present, terms[0] + _repeated(terms[1], self._count - 1), _repeated(terms[1], self._count)
        )

    def by_results(
        self, fusion: Fusion, sets: Sequence[Collection[int]], names: Collection[str], always: bool = False
    ) -> Fusion:
        """Where that is free, or `always`, has the second sums in `names` add up one value for each row."""
        if not names:
            return fusion
        tiled, depth = self.tiled(fusion.values), len(fusion.stages)
        last = [
            v for n, v in fusion.outputs.items() if n not in fusion.summed and v in tiled and v.stage == depth
        ]

        def change(total: Value) -> Value:
            term, number = summand(total), axis_set(total)
            if reducer_of(total) is not SUM:
                return total
            if term not in tiled:
                copies = prod(self.shape[axis] for axis in self.dims if axis in sets[number - 1])
                return total if copies == 1 else _repeated(term, copies).sum(axis_set=number)
            # A running sum is cheaper than a last pass that nothing else needs.
            free = always or term.sum() in fusion.values or (term.stage < depth and not last)
            return term.sum().sum(axis_set=number) if free else total

        outputs = dict(fusion.outputs)
        for name in names:
            sums = {total: change(total) for total in fusion.summed[name]}
            if not self.tiled(list(walk(map(summand, sums.values()), through_reductions=False))):
                outputs |= substituted({name: outputs[name]}, sums)
        return Fusion(fusion.name, **outputs)


def _repeated(term: Value, times: int) -> Value:
    """The sum of that many copies. Like any sum of integers it is int64, since a narrower type would wrap."""
    return term * constant(times).to("int64")


def _checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"an index, a gather or a roll names axis {axis}, but the tensors have {rank} axes")
    return axis % rank


def _is_sum(value: Value) -> bool:
    return value.op == "state" and value.args[0].detail.reducer is SUM and not is_second_sum(value)
