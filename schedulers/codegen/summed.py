"""Sums over a second set of axes. Blocks leave partial sums, and a second small launch adds those up."""

from dataclasses import replace

from heuristics import Operand, Problem
from heuristics.axes import dense_strides
from schedulers.codegen.expressions import Expressions
from schedulers.codegen.indexing import Indexing
from schedulers.ir.fusion import Fusion
from schedulers.ir.value import Value


def partials_name(output: str) -> str:
    return f"_{output}"


def finishing(fusion: Fusion, indexing: Indexing) -> tuple[Fusion, Problem]:
    """The reduction of the partial sums, which lie as [group, position] or as [split, column]."""
    problem, across = indexing.problem, indexing.problem.sums_across
    axes = [axis for axis, reduced in enumerate(problem.reduced) if reduced == across]
    parts = indexing.geometry.groups if across else indexing.params.grid_splits
    shape = [parts, *(problem.extents[axis] for axis in axes)]
    strides = dense_strides(shape, range(len(shape)))
    inputs = [Operand(partials_name(o.name), problem.accumulator_dtype, strides) for o in problem.summed]
    outputs = [replace(o, strides=(0, *(o.strides[a] for a in axes)), summed=False) for o in problem.summed]
    dims = [axis for axis, stride in enumerate(outputs[0].strides) if not stride]
    sums = {o.name: Value("input", detail=partials_name(o.name)).sum() for o in outputs}
    tail = Fusion(f"{fusion.name}_sums", **sums)
    return tail, Problem.fused(shape, dims, [*inputs, *outputs], tail.accumulators, op=tail.name)


class SumsAlong:
    """For sums that take in the reduced axes, such as a group norm's weight gradient: one for each column."""

    def __init__(self, expressions: Expressions, values: dict[str, Value]) -> None:
        self.expressions, self.values = expressions, values
        self.indexing, self.write = expressions.indexing, expressions.write
        self.zeros = f"tl.full({self.indexing.shape}, 0.0, {expressions.acc})"

    def _terms(self) -> list[tuple[str, str]]:
        return [
            (name, f"tl.where(mask, {self.expressions.in_tile(v)}, 0.0)") for name, v in self.values.items()
        ]

    def begin_block(self) -> None:
        pass

    def begin_tile(self) -> None:
        self.write(*(f"{name}_sums = {self.zeros}" for name in self.values))

    def add(self, step: str, held: bool) -> None:
        self.write(*(f"{name}_sums = {name}_sums + {term}" for name, term in self._terms()))

    def end_tile(self) -> None:
        for name in self.values:
            total = f"tl.sum({name}_sums, {self.indexing.reduce_axis})"
            self.write(f"tl.store({partials_name(name)}_ptr + split * columns + column, {total}, in_range)")

    def end_block(self) -> None:
        pass


class SumsAcross(SumsAlong):
    """For sums over all results, such as a layer norm's weight gradient: one for each position.

    A held tile's stay in registers from one entrance to the next, and a streamed tile's in memory.
    """

    @property
    def _held(self) -> int:
        return self.indexing.params.held_tiles

    @property
    def _group(self) -> str:
        return "group" if self.indexing.params.reentrant else "tile"

    def begin_block(self) -> None:
        if self._held:
            self.write(*(f"{name}_sums = ()" for name in self.values))
            with self.write.block(f"for u in tl.static_range({self._held})"):
                self.write(*(f"{name}_sums = {name}_sums + ({self.zeros},)" for name in self.values))

    def begin_tile(self) -> None:
        if self._held:
            self.write(*(f"{name}_more = ()" for name in self.values))

    def add(self, step: str, held: bool) -> None:
        if held:
            self.write(*(f"{n}_more = {n}_more + ({n}_sums[u] + {term},)" for n, term in self._terms()))
            return
        self.write(f"place = lane + {step} * span")
        for name, term in self._terms():
            address, total = self._address(name), f"tl.sum({term}, {1 - self.indexing.reduce_axis})"
            if self.indexing.params.reentrant:
                total += f" + tl.load({address}, (place < streamed_end) & (tile != group), 0.0)"
            self.write(f"tl.store({address}, {total}, place < streamed_end)")

    def end_tile(self) -> None:
        if self._held:
            self.write(*(f"{name}_sums = {name}_more" for name in self.values))
        if self.indexing.params.reentrant and not self.indexing.params.persistent:
            self.write("tl.debug_barrier()  # the next entrance reads these sums")

    def end_block(self) -> None:
        if not self._held:
            return
        with self.write.block(f"for u in tl.static_range({self._held})"):
            self.write(
                f"place = lane + {'u' if self.indexing.params.persistent else '(streamed + u)'} * span"
            )
            for name in self.values:
                total = f"tl.sum({name}_sums[u], {1 - self.indexing.reduce_axis})"
                self.write(f"tl.store({self._address(name)}, {total}, place < end)")

    def _address(self, name: str) -> str:
        return f"{partials_name(name)}_ptr + {self._group} * end + place"
