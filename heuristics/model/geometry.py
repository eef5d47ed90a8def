"""How params cut a problem into tiles, steps and blocks."""

from math import gcd, prod
from typing import Any, Literal

from heuristics.arithmetic import cdiv, ceil_pow2
from heuristics.device import WARP_SIZE
from heuristics.params import ReductionParams, varied
from heuristics.problem import Problem

Exchange = Literal["none", "last_arriver", "barrier", "mailbox", "launches"]

# A thread keeps results, weights and addresses for each of its columns. With this many, those alone fill
# 128 registers.
MANY_COLUMNS = 8
# The fields that shape a tile. Two more, `grid_splits` and `entrances`, shape only the grid.
_TILE_FIELDS = {
    "grouped",
    "peeled",
    "realigned",
    "vectorize_factor",
    "tile_width",
    "row_fold",
    "num_warps",
    "rows_per_thread",
}


class Geometry:
    """A tile is `keep_tile` results by `reduce_tile` positions along the reduction.

    In step `s`, split `i` reads tile `s × grid_splits + i` of its reduction, so that the grid as a whole
    moves through memory in order. Group `g` of blocks serves output tiles `g, g + groups, ...`.

    `whole` is the problem as given, and `problem` is how the tiles see it, which differs when `grouped`
    or `peeled`.
    """

    def __init__(self, problem: Problem, params: ReductionParams) -> None:
        self.whole, self.params = problem, params
        view = problem.grouped_view if params.grouped else problem.peeled_view if params.peeled else problem
        self.problem = problem = problem.realigned_view if params.realigned else view
        self.threads = WARP_SIZE * params.num_warps
        self.tile_elements = self.threads * params.vectorize_factor * params.rows_per_thread
        height = max(1, self.tile_elements // params.tile_width)
        inner = problem.fastest_dim
        self.keep_tile = height if inner else params.tile_width
        self.reduce_tile = params.tile_width if inner else height
        self.columns = problem.keep_size * params.row_fold
        self.tiles = cdiv(self.columns, self.keep_tile)
        size, shared = problem.group_size, gcd(problem.group_size, self.keep_tile)
        # A tile and a result start together after this many tiles. An entrance takes whole results.
        self.period = size // shared
        if slab := problem.slab:  # there, a block must meet the same second sums in each entrance
            slabs, each = problem.keep_size // slab.length, cdiv(slab.length, self.keep_tile)
            self.tiles, self.period = slabs * each, each if slab.apart else slabs
        self.max_splits = cdiv(
            problem.tiled_length(params.vectorize_factor), params.row_fold * self.reduce_tile
        )
        # The most tiles that one result touches, and the most results that one tile does.
        span = self.keep_tile - shared + size
        self.reach = min(self.tiles, cdiv(span, self.keep_tile))
        self.tile_results = ceil_pow2(cdiv(span, size))
        self.results = problem.keep_size // size
        self._lay_out_grid()

    def _lay_out_grid(self) -> None:
        params, splits = self.params, self.params.grid_splits
        self.groups = min(self.tiles, cdiv(self.tiles, params.entrances * self.period) * self.period)
        self.blocks = self.groups * splits
        self.steps = cdiv(self.max_splits, splits)
        self.partials = splits * params.row_fold * self.reach if self.problem.accumulators else 1

    def varied(self, **fields: Any) -> "Geometry":
        params = varied(self.params, fields)
        if not _TILE_FIELDS.isdisjoint(fields):
            return Geometry(self.whole, params)
        other = varied(self, {"params": params})
        if "grid_splits" in fields or "entrances" in fields:
            other._lay_out_grid()
        return other

    @property
    def streamed_steps(self) -> int:
        """Steps that every pass reads from memory. They lie between the shared ones and the held ones."""
        return max(0, self.steps - self.params.tiles_on_chip)

    @property
    def columns_per_thread(self) -> int:
        """The columns whose results one thread works out: several, in a grouped tile wider than its block."""
        return cdiv(self.keep_tile, self.threads) if self.params.grouped else 1

    @property
    def has_many_columns(self) -> bool:
        return self.columns_per_thread >= MANY_COLUMNS

    @property
    def partial_sums(self) -> int:
        """The partial second sums that all blocks together leave."""
        problem = self.problem
        if problem.sums_across:
            unsummed = prod(problem.extents[axis] for axis in problem.unsummed_axes)
            each = self.groups // self.period * unsummed * problem.reduce_size
        else:
            each = self.params.grid_splits * problem.keep_size
        return len(problem.summed) * each + len(problem.result_sums) * self.results

    @property
    def grid(self) -> tuple[int, int]:
        splits = self.params.grid_splits
        return (splits, self.groups) if self.params.flip_grid else (self.groups, splits)

    @property
    def exchange(self) -> Exchange:
        """How blocks combine their partial results."""
        if self.partials == 1:
            return "none"
        if self.problem.passes == 1:
            return "last_arriver"
        if not self.params.cooperative:
            return "launches"
        return "mailbox" if self.params.exchange_hops else "barrier"

    @property
    def merged_results(self) -> int:
        """Results whose partials one block merges: its whole tile's, unless they are relayed."""
        if self.params.exchange_hops < 2:
            return self.tile_results
        if self.params.row_fold > 1:
            return ceil_pow2(cdiv(self.problem.keep_size, self.blocks))
        return ceil_pow2(cdiv(self.keep_tile, self.params.grid_splits))
