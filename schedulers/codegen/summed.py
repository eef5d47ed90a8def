"""A block's share of the second sums. It leaves partial sums, each in the buffer that has the sum's name."""

from heuristics.model.resources import adds_vectors_up
from schedulers.codegen.expressions import Expressions
from schedulers.codegen.numbers import triton_type
from schedulers.codegen.state import StageState
from schedulers.ir.fusion import summand
from schedulers.ir.reducers import SUM
from schedulers.ir.value import Value


def store_partials(expressions: Expressions, name: str, total: str) -> None:
    """A block's sum for each of its columns."""
    expressions.write(f"tl.store({name}_ptr + split * columns + column, {total}, in_range)")


def store_factored(expressions: Expressions, sums: dict[str, Value], state: StageState) -> None:
    """For a `factored_form`, once the block's lanes are merged: its sums are in the state already."""
    held = expressions.types.held
    totals = {node: state.parts[node]["total"] for node in state.reductions if node.detail.reducer is SUM}
    by_terms = {node.args[0]: total for node, total in totals.items()}
    for name, value in sums.items():
        terms, factor = summand(value).args
        store_partials(expressions, name, f"{by_terms[terms]} * {expressions.name(factor, held(value))}")
    for node, total in totals.items():
        expressions.write(*(f"{total} = {total} * {expressions.name(f, held(node))}" for f in node.args[1:]))


class SumsAlong:
    """For sums that take in the reduced axes, such as a group norm's weight gradient: one for each column."""

    def __init__(self, expressions: Expressions, sums: dict[str, Value]) -> None:
        self.expressions, self.sums = expressions, sums
        self.indexing, self.write = expressions.indexing, expressions.write
        self.terms = [summand(total) for total in sums.values()]
        self._shape = self.indexing.shape

    def _zeros(self, name: str) -> str:
        return f"tl.full({self._shape}, 0, {triton_type(self.expressions.types.held(self.sums[name]))})"

    def _term(self, name: str) -> str:
        return self.expressions.in_tile(
            summand(self.sums[name]), self.expressions.types.held(self.sums[name])
        )

    def _added(self, name: str, sums: str) -> str:
        return f"tl.where(mask, {sums} + {self._term(name)}, {sums})"

    def _total(self, tile: str, axis: int) -> str:
        lanes = self.indexing.column_lanes
        return f"sum_rows({tile}, {lanes})" if axis == 0 and lanes else f"tl.sum({tile}, {axis})"

    def begin_block(self) -> None:
        pass

    def begin_tile(self) -> None:
        self.write(*(f"{name}_sums = {self._zeros(name)}" for name in self.sums))

    def add(self, step: str, held: bool) -> None:
        self.write(*(f"{name}_sums = {self._added(name, f'{name}_sums')}" for name in self.sums))

    def end_tile(self) -> None:
        for name in self.sums:
            store_partials(self.expressions, name, self._total(f"{name}_sums", self.indexing.reduce_axis))

    def end_block(self) -> None:
        pass


class SumsAcross(SumsAlong):
    """For sums over results, such as a layer norm's weight gradient: one for each position.

    A held tile's stay in registers from one entrance to the next, and a streamed tile's in memory. A block
    has one row of partial sums; or where the results of a slab are summed apart, one for each of a tile's.
    """

    def __init__(self, expressions: Expressions, sums: dict[str, Value]) -> None:
        super().__init__(expressions, sums)
        problem, self._params = self.indexing.problem, self.indexing.params
        self._held = self._params.held_tiles
        self._group = "group" if self._params.reentrant else "tile"
        self._apart = bool(problem.slab and problem.slab.apart)
        self._vector = self._params.vectorize_factor if adds_vectors_up(problem) else 1
        self._shape = (self._shape[0], self._shape[1] // self._vector)

    def _added(self, name: str, sums: str) -> str:
        if self._vector == 1:
            return super()._added(name, sums)
        return f"{sums} + tl.sum(vectors(tl.where(mask, {self._term(name)}, 0), {self._vector}), 2)"

    def begin_block(self) -> None:
        if self._apart:
            width = self.indexing.geometry.keep_tile
            self.write(
                f"sum_lane = {self._group} % period * {width} + tl.arange(0, {width})",
                f"sum_row = {self._group} // period * slab + sum_lane",
            )
        if self._held:
            self.write(*(f"{name}_sums = ()" for name in self.sums))
            with self.write.block(f"for u in tl.static_range({self._held})"):
                self.write(*(f"{name}_sums = {name}_sums + ({self._zeros(name)},)" for name in self.sums))

    def begin_tile(self) -> None:
        if self._held:
            self.write(*(f"{name}_more = ()" for name in self.sums))

    def add(self, step: str, held: bool) -> None:
        if held:
            self.write(*(f"{n}_more = {n}_more + ({self._added(n, f'{n}_sums[u]')},)" for n in self.sums))
            return
        self._locate(step, "streamed_end")
        for name in self.sums:
            total = self._merged(f"tl.where(mask, {self._term(name)}, 0)")
            if self._params.reentrant:
                total += f" + tl.load({name}_ptr + sum_place, sum_wanted & (tile != group), 0)"
            self.write(f"tl.store({name}_ptr + sum_place, {total}, sum_wanted)")

    def end_tile(self) -> None:
        if self._held:
            self.write(*(f"{name}_sums = {name}_more" for name in self.sums))
        if self._params.reentrant and not self._params.persistent:
            self.write("tl.debug_barrier()  # the next entrance reads these sums")

    def end_block(self) -> None:
        if not self._held:
            return
        with self.write.block(f"for u in tl.static_range({self._held})"):
            self._locate("u" if self._params.persistent else "(streamed + u)", "end")
            self.write(
                *(
                    f"tl.store({n}_ptr + sum_place, {self._merged(f'{n}_sums[u]')}, sum_wanted)"
                    for n in self.sums
                )
            )

    def _merged(self, tile: str) -> str:
        return tile if self._apart else self._total(tile, 1 - self.indexing.reduce_axis)

    def _locate(self, step: str, end: str) -> None:
        position = f"(lane + {step} * span)"
        if not self._apart:
            self.write(f"sum_place, sum_wanted = {self._group} * end + {position}, {position} < {end}")
            return
        position, per_result = self.indexing.per_position(position), self.indexing.per_result
        self.write(
            f"sum_place = {per_result('sum_row')} * end + {position}",
            f"sum_wanted = {per_result('(sum_lane < slab)')} & ({position} < {end})",
        )
