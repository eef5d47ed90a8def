"""The tile of an outer reduction: columns are results, and rows are reduced."""

from math import gcd

from heuristics.arithmetic import cdiv, ceil_pow2, clamp, is_pow2, powers_of_two
from heuristics.backtracking import Options
from heuristics.common import EXCHANGE_BYTES, Heuristic, nearest_first
from heuristics.device import KIB, LINE_BYTES, MAX_ACCESS_BYTES, SECTOR_BYTES
from heuristics.geometry import Geometry

WIDEST_TILE = 1024
# Masked lanes below this share of a row cost less than the extra partials of folding.
TOLERATED_WASTE = 1 / 16
# Below this an SM's time is latency, not bandwidth, and fewer warps combine their results sooner.
LATENCY_BOUND_BYTES = 16 * KIB


class OuterHeuristic(Heuristic):
    @property
    def _short(self) -> bool:
        """Whether one block can read a sector-wide strip of all rows in the time of an exchange."""
        problem = self.problem
        return problem.reduce_size * MAX_ACCESS_BYTES * len(problem.loaded_itemsizes) <= EXCHANGE_BYTES

    def vectorize_factor(self, draft: Geometry) -> Options:
        problem = self.problem
        plain = problem.max_vectorize_factor()
        folded = problem.max_vectorize_factor(self.pins.get("row_fold", MAX_ACCESS_BYTES))
        fold_fits = problem.keep_size * (folded // plain) * problem.itemsize <= self.device.sm_count * LINE_BYTES
        if folded > plain and ("row_fold" in self.pins or (fold_fits and not self._short)):
            return self.vectors(folded, "the widest access that alignment allows once rows are folded")
        return self.vectors(plain, "the widest access that types, alignment, strides and the row length allow")

    def tile_width(self, draft: Geometry) -> Options:
        problem, vector = self.problem, draft.params.vectorize_factor
        row_bytes = problem.keep_size * problem.itemsize
        if row_bytes >= self.device.sm_count * LINE_BYTES:
            # Few rows leave a narrow tile's lanes idle.
            size = max(LINE_BYTES, 128 * vector * problem.itemsize // ceil_pow2(problem.reduce_size))
            reason = "whole cache lines, and still a tile for every SM"
        elif self._short:
            size = clamp(ceil_pow2(cdiv(row_bytes, self.device.sm_count)), MAX_ACCESS_BYTES, LINE_BYTES)
            reason = "few rows: narrow tiles spread the columns over SMs with no exchange"
        elif self.bytes_per_sm <= LATENCY_BOUND_BYTES:
            size, reason = SECTOR_BYTES, "a small input: one sector wide, since a block reads its tile's partials"
        elif self.fits_on_chip:
            size, reason = 2 * SECTOR_BYTES, "two sectors wide: a balance of DRAM bursts and partials to read"
        else:
            size, reason = LINE_BYTES, "a large input: whole cache lines"
        whole_row = ceil_pow2(problem.keep_size)
        if problem.foldable and not is_pow2(problem.keep_size):
            whole_row = max(2 * whole_row, 2 * SECTOR_BYTES // problem.itemsize)
        if whole_row < size // problem.itemsize:
            reason = "short rows: a wider tile would only repeat or mask columns"
        wanted = max(vector, min(size // problem.itemsize, whole_row))
        yield wanted, reason
        yield from nearest_first(wanted, powers_of_two(vector, WIDEST_TILE))

    def row_fold(self, draft: Geometry) -> Options:
        problem, p = self.problem, draft.params
        row = problem.keep_size
        if not problem.foldable:
            yield 1, "rows do not follow each other in memory"
            return
        exact = p.tile_width // gcd(row, p.tile_width)
        waste = 1 - row / (draft.tiles * p.tile_width)
        ragged = waste > TOLERATED_WASTE or row * problem.itemsize % SECTOR_BYTES
        if exact == 1:
            yield 1, "tiles divide a row exactly"
        elif self._short or p.grid_splits == self.pins.get("grid_splits") == 1:
            yield 1, "folding would need an exchange between blocks"
        elif ragged and row * exact // p.tile_width <= self.device.sm_count:
            yield exact, f"{exact} rows make a whole number of tiles: no masked lanes, and whole sectors"
        yield 1, "folding would save too few masked lanes, or make too many tiles"
        yield p.vectorize_factor // gcd(row, p.vectorize_factor), "the fewest rows that hold whole vectors"

    def num_warps(self, draft: Geometry) -> Options:
        if self._short:
            vectors = self.problem.reduce_size * draft.params.tile_width // draft.params.vectorize_factor
            return self.warps(clamp(ceil_pow2(cdiv(vectors, 32 * 4)), 1, 16), "about four loads a thread")
        if self.bytes_per_sm <= LATENCY_BOUND_BYTES:
            return self.warps(4, "a small input: few warps combine their results sooner")
        return self.warps(8, "two blocks an SM, so that one loads while the other computes")
