"""The tile of an inner reduction: rows are results, and columns are reduced."""

from heuristics.arithmetic import cdiv, ceil_pow2, clamp, floor_pow2, powers_of_two
from heuristics.backtracking import Options
from heuristics.common import Heuristic, nearest_first
from heuristics.device import MAX_WARPS_PER_BLOCK, SECTOR_BYTES, WARP_SIZE
from heuristics.geometry import Geometry

# A thread adds this many vectors by itself before lanes combine, which costs a shuffle for each halving.
LOADS_PER_THREAD = 4
# Smaller blocks cannot fill an SM, which holds only 16 to 32 of them.
FEWEST_WARPS = 4
# Combining across more warps than this costs more than their loads gain.
MOST_WARPS = 16


class InnerHeuristic(Heuristic):
    def vectorize_factor(self, draft: Geometry) -> Options:
        most = self.problem.max_vectorize_factor()
        return self.vectors(most, "the widest access that types, alignment, strides and the row length allow")

    def tile_width(self, draft: Geometry) -> Options:
        problem, vector = self.problem, draft.params.vectorize_factor
        length = problem.reduce_size
        warps = self.pins.get("num_warps", MOST_WARPS)
        narrowest = max(vector, min(ceil_pow2(length), SECTOR_BYTES // problem.itemsize))
        wanted = clamp(ceil_pow2(cdiv(length, LOADS_PER_THREAD)), narrowest, warps * WARP_SIZE * vector)
        if wanted * LOADS_PER_THREAD < length:
            yield wanted, "long rows: a whole block reads along one"
        else:
            yield wanted, f"a row takes a thread up to {LOADS_PER_THREAD} loads, in whole sectors"
        yield from nearest_first(wanted, powers_of_two(vector, MAX_WARPS_PER_BLOCK * WARP_SIZE * vector))

    def row_fold(self, draft: Geometry) -> Options:
        yield 1, "only outer reductions fold rows"

    def num_warps(self, draft: Geometry) -> Options:
        p = draft.params
        lanes = p.tile_width // p.vectorize_factor
        if lanes >= FEWEST_WARPS * WARP_SIZE:
            return self.warps(lanes // WARP_SIZE, "one row a block")
        spread = floor_pow2(self.problem.keep_size * lanes // (self.device.sm_count * WARP_SIZE))
        warps = clamp(spread, cdiv(lanes, WARP_SIZE), FEWEST_WARPS)
        return self.warps(warps, "short rows share a block, as far as that leaves a block for every SM")
