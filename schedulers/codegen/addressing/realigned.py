"""Peeled rows with inputs that start between two vectors. Their tiles are put together in registers."""

from collections.abc import Sequence
from functools import cached_property

from heuristics import Operand
from heuristics.device import MAX_ACCESS_BYTES
from schedulers.codegen.addressing.peeled import PeeledRows
from schedulers.codegen.addressing.tiles import Tile

VECTOR_WORDS = 4


class RealignedWeights(PeeledRows):
    """A row's middle meets its weights at any address. They would otherwise be read one by one."""

    @cached_property
    def _realigned(self) -> Sequence[Operand]:
        return [
            o
            for o in self.problem.tiled
            if o.is_read and o.strides[-1] == 1 and not o.table and self._takes(o)
            if o.itemsize in (2, 4) and o.itemsize * self.vector == MAX_ACCESS_BYTES
        ]

    def _takes(self, operand: Operand) -> bool:
        return operand not in self.problem.full_size

    def load(self, operand: Operand, tile: Tile, policy: str) -> str:
        if operand not in self._realigned or tile.shape != self.shape:
            return super().load(operand, tile, policy)
        at = self.code.names
        start = f"{self._row_start(operand)} + {at.head}"
        return f"load_realigned({operand.name}_ptr, {start}, {at.word}, {at.word_mask})"

    def _mask(self, lane: str, step: str, part: str | None) -> None:
        super()._mask(lane, step, part)
        if self._realigned:
            code, at, words = self.code, self.code.names, self.shape[1] // self.vector * VECTOR_WORDS
            code.let(word=self.per_position(f"(({step} * splits + split) * {words} + tl.arange(0, {words}))"))
            end = f"{self.end_of(part)} // {self.vector} * {VECTOR_WORDS}"
            code.let(word_mask=f"({at.word} < {end}) & {self.per_result(at.in_range)}")


class RealignedRows(RealignedWeights):
    """No row has a `head`: tiles start at its first element, so that its address changes no result's bits."""

    def _takes(self, operand: Operand) -> bool:
        """Weights too, or the compiler would add their products up in another order than a lone row's."""
        return True

    @cached_property
    def _longest_end(self) -> int:
        return self.vector

    def _start_of_middle(self, row_start: str) -> str:
        return row_start

    def offsets(self, shape: tuple[int, ...], operands: Sequence[Operand]) -> Tile:
        return self._tile(shape, operands, self._offsets(operands, self.code.names.position))
