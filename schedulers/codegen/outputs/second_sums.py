"""A block's share of the second sums. It leaves partial sums, each in the buffer that has the sum's name."""

from typing import NamedTuple

from heuristics.model.resources import adds_vectors_up
from schedulers.codegen.addressing.tiles import Steps
from schedulers.codegen.maths.dtypes import triton_type
from schedulers.codegen.maths.expressions import Expressions
from schedulers.codegen.maths.state import StageState
from schedulers.ir.fusion import reducer_of, summand
from schedulers.ir.reducers import MAX, SUM
from schedulers.ir.value import Value


class _Kind(NamedTuple):
    """How a second sum or a second maximum is spelled."""

    identity: str
    of_two: str
    along_axis: str
    of_rows: str


_KINDS = {
    SUM: _Kind("0", "{} + {}", "tl.sum", "sum_rows"),
    MAX: _Kind('float("-inf")', "maximum({}, {})", "largest", "largest_of_rows"),
}


def _store_partials(expressions: Expressions, name: str, total: str) -> None:
    """A block's sum for each of its columns."""
    expressions.code.do(f"tl.store({name}_ptr + split * columns + column, {total}, in_range)")


def store_factored(expressions: Expressions, sums: dict[str, Value], state: StageState) -> None:
    """For a `factored_form`, once the block's lanes are merged: its sums are in the state already."""
    held = expressions.types.held
    totals = {node: state.parts[node]["total"] for node in state.reductions if node.detail.reducer is SUM}
    by_terms = {node.args[0]: total for node, total in totals.items()}
    for name, value in sums.items():
        terms, factor = summand(value).args
        _store_partials(expressions, name, f"{by_terms[terms]} * {expressions.name(factor, held(value))}")
    for node, total in totals.items():
        for factor in node.args[1:]:
            expressions.code.assign(total, f"{total} * {expressions.name(factor, held(node))}")


class SumsAlong:
    """For sums that take in the reduced axes, such as a group norm's weight gradient: one for each column."""

    def __init__(self, expressions: Expressions, sums: dict[str, Value]) -> None:
        self.expressions, self.sums = expressions, sums
        self.addressing, self.code = expressions.addressing, expressions.code
        self.terms = [summand(total) for total in sums.values()]
        self._shape = self.addressing.shape

    def hold(self, steps: Steps) -> None:
        """Says that these steps' tiles stay in registers."""

    def begin_block(self) -> None:
        pass

    def begin_tile(self) -> None:
        for name in self.sums:
            self.code.assign(f"{name}_sums", self._zeros(name))

    def add(self, steps: Steps, mask: str) -> None:
        """The terms of tile number `u` of `steps`."""
        for name in self.sums:
            self.code.assign(f"{name}_sums", self._added(name, f"{name}_sums", mask))

    def end_tile(self) -> None:
        for name in self.sums:
            total = self._total(name, f"{name}_sums", self.addressing.reduce_axis)
            _store_partials(self.expressions, name, total)

    def end_block(self) -> None:
        pass

    def _kind(self, name: str) -> _Kind:
        return _KINDS[reducer_of(self.sums[name])]

    def _zeros(self, name: str) -> str:
        dtype = triton_type(self.expressions.types.held(self.sums[name]))
        return f"tl.full({self._shape}, {self._kind(name).identity}, {dtype})"

    def _term(self, name: str) -> str:
        total = self.sums[name]
        return self.expressions.in_tile(summand(total), self.expressions.types.held(total))

    def _added(self, name: str, sums: str, mask: str) -> str:
        return f"tl.where({mask}, {self._kind(name).of_two.format(sums, self._term(name))}, {sums})"

    def _masked(self, name: str, mask: str) -> str:
        return f"tl.where({mask}, {self._term(name)}, {self._kind(name).identity})"

    def _total(self, name: str, tile: str, axis: int) -> str:
        kind, lanes = self._kind(name), self.addressing.column_lanes
        return (
            f"{kind.of_rows}({tile}, {lanes})"
            if axis == 0 and lanes
            else f"{kind.along_axis}({tile}, {axis})"
        )


class SumsAcross(SumsAlong):
    """For sums over results, such as a layer norm's weight gradient: one for each position.

    A held tile's stay in registers from one entrance to the next, and any other tile's in memory. A block
    has one row of partial sums; or where the results of a slab are summed apart, one for each of a tile's.
    """

    def __init__(self, expressions: Expressions, sums: dict[str, Value]) -> None:
        super().__init__(expressions, sums)
        problem, self._grid = self.addressing.problem, self.addressing.grid
        self._apart = bool(problem.slab and problem.slab.apart)
        self._vector = self.addressing.vector if adds_vectors_up(problem) else 1
        self._shape = (self._shape[0], self._shape[1] // self._vector)
        self._held: Steps | None = None
        self._adds_to_memory = False

    def hold(self, steps: Steps) -> None:
        self._held = steps

    def begin_block(self) -> None:
        code, group, width = self.code, self._grid.group, self.addressing.geometry.keep_tile
        if self._apart:
            code.let(sum_lane=f"{group} % period * {width} + tl.arange(0, {width})")
            code.let(sum_row=f"{group} // period * slab + sum_lane")
        if self._held:
            for name in self.sums:
                code.assign(f"{name}_sums", "()")
            with code.unrolled("u", self._held.length):
                for name in self.sums:
                    code.append(f"{name}_sums", self._zeros(name))

    def begin_tile(self) -> None:
        for name in self.sums if self._held else ():
            self.code.assign(f"{name}_more", "()")

    def add(self, steps: Steps, mask: str) -> None:
        if steps is self._held:
            for name in self.sums:
                self.code.append(f"{name}_more", self._added(name, f"{name}_sums[u]", mask))
            return
        self._locate(steps)
        self._adds_to_memory = self._grid.reentrant
        for name in self.sums:
            kind, total = self._kind(name), self._merged(name, self._masked(name, mask))
            if self._adds_to_memory:
                earlier = f"tl.load({name}_ptr + sum_place, sum_wanted & (tile != group), {kind.identity})"
                total = kind.of_two.format(total, earlier)
            self._store(name, total)

    def end_tile(self) -> None:
        for name in self.sums if self._held else ():
            self.code.assign(f"{name}_sums", f"{name}_more")
        if self._adds_to_memory:
            self.code.barrier("the next entrance reads these sums")

    def end_block(self) -> None:
        if self._held:
            with self.code.unrolled("u", self._held.length):
                self._locate(self._held)
                for name in self.sums:
                    self._store(name, self._merged(name, f"{name}_sums[u]"))

    def _added(self, name: str, sums: str, mask: str) -> str:
        if self._vector == 1:
            return super()._added(name, sums, mask)
        kind, terms = self._kind(name), f"vectors({self._masked(name, mask)}, {self._vector})"
        return kind.of_two.format(sums, f"{kind.along_axis}({terms}, 2)")

    def _store(self, name: str, total: str) -> None:
        self.code.do(f"tl.store({name}_ptr + sum_place, {total}, sum_wanted)")

    def _merged(self, name: str, tile: str) -> str:
        return tile if self._apart else self._total(name, tile, 1 - self.addressing.reduce_axis)

    def _locate(self, steps: Steps) -> None:
        position, end = f"(lane + {steps.at('u')} * span)", self.addressing.end_of(steps.part)
        if not self._apart:
            place = f"{self._grid.group} * end + {position}"
            self.code.let(sum_place=place, sum_wanted=f"{position} < {end}")
            return
        position, per_result = self.addressing.per_position(position), self.addressing.per_result
        self.code.let(sum_place=f"{per_result('sum_row')} * end + {position}")
        self.code.let(sum_wanted=f"{per_result('(sum_lane < slab)')} & ({position} < {end})")
