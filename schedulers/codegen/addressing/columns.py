"""Which results a tile's columns belong to, and so which blocks share a result. Here each column is one."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from schedulers.codegen.addressing.tiles import Addressing
from schedulers.codegen.maths.state import StageState
from schedulers.codegen.signature import Size


class Team(NamedTuple):
    """The blocks that must all have published before any of their results is known."""

    teams: int
    """How many the grid has."""
    number: str | None
    """Source for the number of this block's team, unless there is only ever one."""
    members: str
    is_leader: str


class Columns:
    """A block has a *partial* for each result that it has a share in. Blocks exchange those."""

    results, valid = "keep", "in_range"
    """In the source: the results that this block has a share in, and which of them exist."""
    part = "split"
    """Source for the number of this block's partial, among those of its result."""
    keeps_group_states = False
    """Whether results also have variables of their own, beside those of their columns."""

    def __init__(self, addressing: Addressing) -> None:
        self.addressing, self.code, self.geometry = addressing, addressing.code, addressing.geometry
        self.fold = self.geometry.columns // self.geometry.problem.keep_size

    def sizes(self) -> dict[str, Size]:
        return {}

    def locate(self) -> None:
        """Defines `results` and `valid`, once the tile's columns are located."""

    def to_partials(self, state: StageState) -> None:
        """From a state for each column to one for each of `results`."""

    def to_columns(self, state: StageState) -> None:
        """From a state for each of `results` back to one for each column."""

    @property
    def team(self) -> Team:
        return Team(self.geometry.tiles, "tile", "splits", "split == 0")

    def each_tile_of_team(self, moved: Callable[[], None]) -> AbstractContextManager[None]:
        """Locates the team's results, a tile at a time, for one block that finishes them all.

        It calls `moved` if those are not the block's own.
        """
        return nullcontext()

    def share_of_team(self, count: int) -> tuple[str, str]:
        """Where this block's results begin and must end, if the team's are dealt out `count` to a block."""
        end = f"tl.minimum(column_end, first_column + {self.geometry.keep_tile})"
        return f"first_column + split * {count}", end

    @property
    def partial_lanes(self) -> int | None:
        """The threads that have each of the block's partials; None if they still have the tile's layout."""
        return None if self.addressing.inner else self.addressing.column_lanes

    def exists(self, result: str) -> str | None:
        """Source for whether a block has partial number `part` of `result`; None if all are had."""
        return None

    def rows_in_last_step(self) -> str:
        """Source for how many rows are left for partial number `part` after the full steps, unclamped."""
        return f"last_step_size - part * {self.geometry.reduce_tile}"

    def elements(self, rows: str) -> str:
        """Source for the elements in so many rows of partial number `part`. It follows `exists`."""
        return rows

    @property
    def stored(self) -> str:
        """The mask of the columns whose results a block stores."""
        geometry = self.geometry
        # A thread has only seven predicate registers. If `in_range` stayed alive for several rows, it would
        # take them all, and the assembler would issue the loads one by one.
        many_rows = geometry.tile_elements > geometry.threads * self.addressing.vector
        return "column < keep_size" if many_rows and not geometry.problem.slab else "in_range"

    def is_one_a_group(self, output: str) -> bool:
        """Whether several columns share each value of an output that does not vary along the reduction."""
        return False
