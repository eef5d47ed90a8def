"""Rows that lie anywhere in memory, and have lengths of their own. They may be parts of many tensors."""

from collections.abc import Sequence

from heuristics import Operand
from schedulers.codegen.addressing.tiles import Addressing

# The operand that has each row's length. In memory, each length is followed by the row's offset in the main
# input. Both are multiples of any vector that the main input's alignment allows.
ROW_LIST = "_rows"
# An operand of one number, by which the rows are scaled in place. If it is 1, they all count as empty.
ROW_FACTOR = "factor"


class ListedRows(Addressing):
    """The problem's rows are as long as the longest, and only its main input varies along them."""

    counts_are_even = False

    @property
    def _scales(self) -> bool:
        return any(operand.name == ROW_FACTOR for operand in self.problem.operands)

    def locate_results(self, tile: str, lanes: str | None = None) -> None:
        super().locate_results(tile, lanes)
        code, at, vector = self.code, self.code.names, self.vector
        entry = f"{ROW_LIST}_ptr + 2 * {at.keep}"
        # The divisions are exact. They only show the compiler that vectors are whole and aligned.
        length = f"tl.load({entry}, {at.in_range}, 0).to(tl.int32) // {vector} * {vector}"
        start = f"tl.load({entry} + 1, {at.in_range}, 0) // {vector} * {vector}"
        if self._scales:
            length = f"tl.where(tl.load({ROW_FACTOR}_ptr) == 1, 0, {length})"
        code.let(row_length=self.per_result(f"({length})"), row_start=self.per_result(f"({start})"))
        for part in self._parts:
            code.let(**{f"{part}_length": f"tl.minimum({at.row_length}, {part}_end)"})

    def end_of(self, part: str | None) -> str:
        return self.code.names[f"{part}_length" if part else "row_length"]

    def _offsets(
        self, operands: Sequence[Operand], position: str, in_vectors: bool = True, keep: str | None = None
    ) -> dict[str, str]:
        main = self.problem.operands[0]
        return (
            {self.strides.name(main): f"{self.code.names.row_start} + {position}"} if main in operands else {}
        )
