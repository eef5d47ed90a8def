"""Several rows of an outer reduction read as one. A result then has a column in each of those rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from heuristics import Operand
from schedulers.codegen.addressing.columns import Columns, Team
from schedulers.codegen.addressing.tiles import Addressing, Tile
from schedulers.codegen.signature import Size


class FoldedRows(Addressing):
    """The last row may be cut short, so masks compare offsets and not positions. All operands share those."""

    def offsets(self, shape: tuple[int, ...], operands: Sequence[Operand]) -> Tile:
        return self._tile(shape, operands, {})

    def _within(self, step: str, end: str) -> str:
        at, offset = self.code.names, self.strides.name(self.problem.operands[0])
        self.code.let(**{offset: f"{at.position} * columns + {at.column}[None, :]"})
        return f"({at[offset]} < {end})"

    def _end_and_step(self) -> tuple[Size, int]:
        return self.strides.along_vector(self.problem.elements), self.grid.span * self.geometry.columns

    def _result_of(self, column: str) -> str:
        return f"{column} % keep_size"


class FoldedColumns(Columns):
    """A result's columns may lie in any tile, so the whole grid is one team."""

    part = "split * (columns // keep_size) + column // keep_size"
    team = Team(1, None, "splits * tiles", "(split == 0) & (tile == 0)")
    stored = "column < keep_size"

    @contextmanager
    def each_tile_of_team(self, moved: Callable[[], None]) -> Iterator[None]:
        with self.code.loop("start", 0, "keep_size", self.geometry.keep_tile):
            self.addressing.locate_columns("start.to(tile.dtype)", "keep_size")
            moved()
            yield

    def share_of_team(self, count: int) -> tuple[str, str]:
        return f"(split * tiles + tile) * {count}", "keep_size"

    def rows_in_last_step(self) -> str:
        rows = "(last_step_size + (~part & ((1 << fold_bits) - 1))) >> fold_bits"
        return f"({rows}) - (part >> fold_bits) * {self.geometry.reduce_tile}"
