"""Peeled rows whose tiles start at their first element, so that a row's address changes no result's bits."""

from collections.abc import Sequence
from functools import cached_property

from heuristics import Operand
from schedulers.codegen.addressing.peeled import PeeledRows
from schedulers.codegen.addressing.tiles import Tile

VECTOR_WORDS = 4


class RealignedRows(PeeledRows):
    """No row has a `head`. Its tiles are put together in registers, from the aligned vectors around them."""

    @cached_property
    def _longest_end(self) -> int:
        return self.vector

    def _start_of_middle(self, row_start: str) -> str:
        return row_start

    def offsets(self, shape: tuple[int, ...], operands: Sequence[Operand]) -> Tile:
        return self._tile(shape, operands, self._offsets(operands, self.code.names.position))

    def load(self, operand: Operand, tile: Tile, policy: str) -> str:
        if operand not in self.problem.full_size or tile.shape != self.shape:
            return super().load(operand, tile, policy)
        at = self.code.names
        return f"load_realigned({operand.name}_ptr, {self._row_start(operand)}, {at.word}, {at.word_mask})"

    def _mask(self, lane: str, step: str, part: str | None) -> None:
        super()._mask(lane, step, part)
        code, at, each = self.code, self.code.names, self.vector // VECTOR_WORDS
        words = self.shape[1] // each
        code.let(word=self.per_position(f"(({step} * splits + split) * {words} + tl.arange(0, {words}))"))
        end = f"{self.end_of(part)} // {self.vector} * {VECTOR_WORDS}"
        code.let(word_mask=f"({at.word} < {end}) & {self.per_result(at.in_range)}")
