"""The tile of an inner reduction: rows are results, and columns are reduced."""

from dataclasses import replace
from functools import cached_property

from heuristics.arithmetic import cdiv, ceil_pow2, clamp, floor_pow2, powers_of_two
from heuristics.backtracking import Options
from heuristics.common import HELD_TILE_COUNTS, USUAL_REGISTER_LIMIT, Heuristic, nearest_first
from heuristics.device import (
    MAX_ACCESS_BYTES,
    MAX_REGISTERS_PER_THREAD,
    MAX_WARPS_PER_BLOCK,
    SECTOR_BYTES,
    WARP_SIZE,
)
from heuristics.geometry import Geometry
from heuristics.resources import blocks_per_sm, resident_blocks, tile_room

# A thread adds this many vectors by itself before lanes combine, which costs a shuffle for each halving.
LOADS_PER_THREAD = 4
# Narrow vectors need more loads to keep as many bytes in flight.
NARROW_LOADS_PER_THREAD = 8
# Each tile has running sums of its own, so more would leave an SM too few threads.
SUMMED_LOADS_PER_THREAD = 3
# The most with which an SM holds four, three and two small blocks.
REGISTER_LIMITS = (USUAL_REGISTER_LIMIT, 168, MAX_REGISTERS_PER_THREAD)
# Smaller blocks cannot fill an SM, which holds only 16 to 32 of them.
FEWEST_WARPS = 4
# Two blocks of this size share an SM, so that one loads while the other waits or stores.
PAIRED_WARPS = 8
# Combining across more warps than this costs more than their loads gain.
MOST_WARPS = 16
# A full SM has 2,048 threads. With this much each, they cover DRAM latency, and a block outlasts its start.
THREAD_BYTES = 2 * MAX_ACCESS_BYTES


class InnerHeuristic(Heuristic):
    # Widths such as 768, 1280 and 197 are three, five and seven tiles.
    held_tile_counts = tuple(sorted({*HELD_TILE_COUNTS, 3, 5, 7, 10, 13}))

    @cached_property
    def _filling_threads(self) -> int:
        """With fewer than a small block on each SM, time is latency, and more lanes shorten it."""
        return self.device.sm_count * FEWEST_WARPS * WARP_SIZE

    @cached_property
    def _spans_blocks(self) -> bool:
        """Whether a normalization's row is too long for the registers of one SM."""
        row_bytes = self.problem.input_bytes // self.problem.keep_size
        return self.problem.passes > 1 and row_bytes > self.on_chip_bytes / self.device.sm_count

    def vectorize_factor(self, draft: Geometry) -> Options:
        most = self.problem.max_vectorize_factor()
        return self.vectors(most, "the widest access that types, alignment, strides and the row length allow")

    def _narrow(self, vector: int) -> bool:
        return vector * self.problem.itemsize < MAX_ACCESS_BYTES // 2

    def _loads(self, vector: int) -> int:
        if self._narrow(vector):
            return NARROW_LOADS_PER_THREAD
        return SUMMED_LOADS_PER_THREAD if self.problem.sums_across else LOADS_PER_THREAD

    def tile_width(self, draft: Geometry) -> Options:
        problem, vector = self.problem, draft.params.vectorize_factor
        length = problem.reduce_size
        lanes_at_most = problem.keep_size * length // vector
        loads = clamp(lanes_at_most // self._filling_threads, 1, self._loads(vector))
        paired = problem.sums_across or (self._spans_blocks and not self._narrow(vector))
        warps = self.pins.get("num_warps", PAIRED_WARPS if paired else MOST_WARPS)
        narrowest = max(vector, min(ceil_pow2(length), 2 * SECTOR_BYTES // problem.itemsize))
        wanted = clamp(ceil_pow2(cdiv(length, loads)), narrowest, warps * WARP_SIZE * vector)
        if wanted * loads < length:
            yield wanted, "long rows: a whole block reads along one"
        else:
            yield wanted, f"a row takes a thread {cdiv(length, wanted)} loads, in whole sectors"
        yield from nearest_first(wanted, powers_of_two(vector, MAX_WARPS_PER_BLOCK * WARP_SIZE * vector))

    def row_fold(self, draft: Geometry) -> Options:
        yield 1, "only outer reductions fold rows"

    def num_warps(self, draft: Geometry) -> Options:
        p = draft.params
        lanes = p.tile_width // p.vectorize_factor
        # Larger blocks leave fewer partial sums, but fit an SM only with few registers.
        light = cdiv(self.problem.reduce_size, p.tile_width) < SUMMED_LOADS_PER_THREAD
        most = PAIRED_WARPS if self.problem.sums_across and light else FEWEST_WARPS
        if lanes >= most * WARP_SIZE:
            return self.warps(lanes // WARP_SIZE, "one row a block")
        spread = floor_pow2(self.problem.keep_size * lanes // (self.device.sm_count * WARP_SIZE))
        warps = clamp(spread, cdiv(lanes, WARP_SIZE), most)
        return self.warps(warps, "short rows share a block, as far as that leaves a block for every SM")

    def rows_per_thread(self, draft: Geometry) -> Options:
        problem, p = self.problem, draft.params
        each = p.vectorize_factor * problem.input_bytes // (problem.keep_size * problem.reduce_size)
        wanted = floor_pow2(THREAD_BYTES // (each * cdiv(problem.reduce_size, p.tile_width)))
        lanes = problem.keep_size * p.tile_width // p.vectorize_factor
        rows = min(wanted, floor_pow2(lanes // (self.device.sm_count * self.device.max_threads_per_sm)))
        if rows > 1 and not problem.sums_across:
            yield rows, f"very short rows: a thread takes {rows}, to keep enough bytes in flight"
        yield 1, "one row gives a thread enough to load, or rows are too few to share out"

    def register_limit(self, draft: Geometry) -> Options:
        problem, p = self.problem, draft.params
        for limit in REGISTER_LIMITS if problem.sums_across else ():
            # A lower limit is worth its risk of spills only if more blocks are then resident.
            blocks = [blocks_per_sm(self.device, p.num_warps, n) for n in (limit, MAX_REGISTERS_PER_THREAD)]
            limit = limit if blocks[0] > blocks[1] else MAX_REGISTERS_PER_THREAD
            if tile_room(problem, replace(p, register_limit=limit)) >= draft.max_splits:
                yield limit, f"holds a row's {draft.max_splits} tiles and their running sums"
        if self.mostly_on_chip and self._spans_blocks and p.num_warps <= PAIRED_WARPS:
            yield MAX_REGISTERS_PER_THREAD, "few threads with many registers keep the most data on chip"
        yield from super().register_limit(draft)

    def _wants_waves(self, vector: int) -> bool:
        """Whether to take a few rows at a time, each spread over the registers of several blocks."""
        if self.problem.passes == 1 or not self.device.cooperative_launch:
            return False
        # A narrow vector wastes most of a register, and a smaller input is read again from L2.
        worthwhile = self.problem.sums_across or not (self._narrow(vector) or self.mostly_on_chip)
        return bool(self.pins.get("persistent", worthwhile))

    def grid_splits(self, draft: Geometry) -> Options:
        p = draft.params
        holding, resident = cdiv(draft.max_splits, self._room(draft)), resident_blocks(self.device, p)
        most = resident // (holding * draft.period) * draft.period
        if holding > 1 and 0 < most < draft.tiles and self._wants_waves(p.vectorize_factor):
            rows = cdiv(draft.tiles, cdiv(draft.tiles, most) * draft.period) * draft.period
            splits = min(resident // rows, draft.max_splits)
            yield splits, f"{splits} blocks hold a row, so that waves of {rows} rows read memory once"
        yield from super().grid_splits(draft)
