"""What params mean for a launch: all that a code generator of one's own needs beside them."""

from dataclasses import dataclass
from typing import Any

from heuristics.arithmetic import cdiv
from heuristics.model.geometry import Exchange, Geometry
from heuristics.params import ReductionParams
from heuristics.problem import Problem


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """How a grid of blocks covers a matrix of `keep_size` kept by `reduce_size` reduced positions.

    Unless `flip_grid` swaps them, block (x, y) takes output tile x, and split y of its reduction. In step s
    it reads the tile at kept position `x × keep_tile` and reduced position `(s × grid_splits + y) ×
    reduce_tile`, masking what lies beyond the matrix. Each further entrance adds the grid's width to x.
    """

    grid: tuple[int, int]
    threads: int
    """In each block."""
    keep_size: int
    reduce_size: int
    """The problem's own, unless `row_fold` or `grouped` moves some reduced positions among the kept ones.
    When `peeled`, it is the longest aligned middle that a row can have: no tile covers a row's two ends."""
    keep_tile: int
    reduce_tile: int
    steps: int
    """Tiles that a block reads along the reduction, in each entrance."""
    exchange: Exchange
    """How blocks combine partial results: "none", "last_arriver", "barrier", "mailbox" or "launches"."""

    @classmethod
    def of(cls, problem: Problem, params: ReductionParams, *, reads_ends: bool = False) -> "Tiling":
        """`params` are a pick, a candidate, or others that pass `check` for this problem.

        `reads_ends` says that the kernel reads the ends of a peeled row itself. Without it, a peeled schedule
        has no `grid` or `steps`, since a launch would leave those elements out.
        """
        geometry = Geometry(problem, params)
        kind = _WithoutEnds if params.peeled and not reads_ends else cls
        return kind(
            grid=geometry.grid,
            threads=geometry.threads,
            keep_size=geometry.columns,
            reduce_size=cdiv(geometry.problem.tiled_length(params.vectorize_factor), params.row_fold),
            keep_tile=geometry.keep_tile,
            reduce_tile=geometry.reduce_tile,
            steps=geometry.steps,
            exchange=geometry.exchange,
        )


class _WithoutEnds(Tiling):
    """A peeled schedule's tiles, for a kernel that knows nothing of peeling. It gives no launch."""

    def __getattribute__(self, name: str) -> Any:
        if name in ("grid", "steps"):
            raise ValueError(
                "the schedule is peeled, so its tiles leave out the ends of each row. Pin peeled=False, or "
                "pass reads_ends=True to Tiling.of if your kernel reads them itself"
            )
        return super().__getattribute__(name)

    def __repr__(self) -> str:
        return f"<Tiling of {self.keep_size} peeled rows, with no launch: see reads_ends of Tiling.of>"
