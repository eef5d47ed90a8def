"""The regime of a normalization of columns whose input fits in the card's registers."""

from math import gcd
from typing import NamedTuple

from heuristics.arithmetic import cdiv, clamp, powers_of_two
from heuristics.device import LINE_BYTES, MAX_ACCESS_BYTES, MAX_REGISTERS_PER_THREAD, SECTOR_BYTES, WARP_SIZE
from heuristics.model.resources import MOST_SLOTS_IN_FLIGHT
from heuristics.pick.draft import Draft
from heuristics.pick.exchange import choose_exchange, most_polled_per_thread
from heuristics.pick.facts import (
    MEDIUM_WARPS,
    SMALL_WARPS,
    WIDEST_OUTER_TILE,
    fills,
    is_busy,
    is_variance,
    is_widest,
)
from heuristics.pick.outer_tile import (
    Width,
    choose_fold,
    choose_warps,
    choose_width,
    row_bytes,
    widest_vector,
    width_for,
)
from heuristics.pick.residency import choose_residency, choose_usual_registers
from heuristics.pick.splits import choose_splits_by_model

# A thread's loads all fly at once, and it adds them up by itself. Threads merge through shuffles, shared
# memory and L2, which is slower. So an input on chip gets the fewest threads that need at most this many.
ON_CHIP_LOADS = 14
# Beyond this many tiles a kernel takes seconds to compile. Only the widest loads are worth that, and only
# with little arithmetic.
MOST_COSTLY_TILES = 20
# From this vector on, a block transposes its tile in shared memory, so that one warp merges each column.
# Narrower vectors merge across warps, which is slower.
TRANSPOSED_VECTOR = 4
# For a thread to poll for more partials than this costs more than merging twice the warps.
FEW_PARTIALS = 2.5
# With this few tiles, each is split over a third of the SMs or more. So many partials are slow to merge.
FEW_TILES = 3
# A wider tile fills more of the card, but has more groups to merge. This share of the blocks is enough.
ENOUGH_FILL = 2 / 3


class Grid(NamedTuple):
    """A size of grid. It is taken for an input that gives each of its threads at most `loads` loads."""

    vector: int
    warps: int
    sms: int
    loads: int

    @property
    def elements(self) -> int:
        return self.vector * self.warps * WARP_SIZE * self.sms * self.loads


def columns_on_chip(draft: Draft) -> None:
    """Merging bounds its time, so it gets few threads."""
    grid = smallest_grid(draft)
    choose_vector_up_to(draft, grid.vector)
    width = _width(draft, grid)
    choose_width(draft, *(_resident_width(draft, width) if draft.problem.group_size > 1 else width))
    choose_fold(draft)
    warps, reason = _warps(draft, grid)
    blocks = grid.sms * cdiv(grid.warps, draft.pins.get("num_warps", warps))
    choose_block_to_hold(draft, warps, reason, splits=max(1, blocks // draft.geometry.tiles))
    _choose_splits(draft, blocks)
    choose_exchange(draft)
    choose_residency(draft)


def smallest_grid(draft: Draft, may_fold: bool = True) -> Grid:
    """The first size that is large enough. SMs and warps grow first, and the vector last."""
    problem, all_sms, widest = draft.problem, draft.device.sm_count, widest_vector(draft, may_fold)[0]
    half, vector = cdiv(all_sms, 2), min(TRANSPOSED_VECTOR, widest)
    grids = [Grid(vector, warps, half, ON_CHIP_LOADS // 2) for warps in (SMALL_WARPS, MEDIUM_WARPS)]
    grids += [Grid(wider, MEDIUM_WARPS, all_sms, ON_CHIP_LOADS) for wider in powers_of_two(vector, widest)]
    return next((grid for grid in grids if problem.elements <= grid.elements), grids[-1])


def choose_vector_up_to(draft: Draft, wanted: int, may_fold: bool = True) -> int:
    widest, reason = widest_vector(draft, may_fold)
    if wanted < widest:
        reason = f"a small input: {widest} would be legal, but each element of a vector adds state to merge"
    return draft.choose("vectorize_factor", min(wanted, widest), reason)


def _width(draft: Draft, grid: Grid) -> Width:
    """Each block reads all the partials of its tile, so the smaller the input, the narrower the tile."""
    problem = draft.problem
    if is_widest(problem, grid.vector):
        if problem.elements <= grid.elements and _has_few_wide_tiles(draft):
            return width_for(
                draft, SECTOR_BYTES, "short rows: wider tiles would have too many partials to poll"
            )
        return width_for(draft, 2 * SECTOR_BYTES, "two sectors wide: a balance of DRAM bursts and partials")
    is_ragged = row_bytes(draft) % MAX_ACCESS_BYTES > 0  # so that a narrow tile may lie across two sectors
    if problem.foldable and (is_ragged if is_variance(problem) else grid.warps == MEDIUM_WARPS):
        width = 2 * SECTOR_BYTES // problem.itemsize
        splits = grid.sms * width / problem.keep_size
        if splits * width <= MOST_SLOTS_IN_FLIGHT * grid.warps * WARP_SIZE:  # one round of polling
            return width_for(draft, 2 * SECTOR_BYTES, "long rows leave few partials, even two sectors wide")
    return width_for(draft, SECTOR_BYTES, "a small input: one sector wide, which leaves few partials")


def _has_few_wide_tiles(draft: Draft) -> bool:
    """Whether tiles that are two sectors wide would be so few that each had too many splits.

    Only rows of under a cache line count. Longer ones lose more by narrow tiles than they gain.
    """
    problem = draft.problem
    size = row_bytes(draft)
    tiles = size // gcd(size, 2 * SECTOR_BYTES)  # once rows are folded
    return size < LINE_BYTES and tiles <= FEW_TILES and problem.foldable and not draft.params.grouped


def _resident_width(draft: Draft, least: Width) -> Width:
    """Tiles that share a group wait for each other. Two small blocks with all of the registers fill an SM."""
    blocks = draft.device.sm_count * MEDIUM_WARPS // SMALL_WARPS
    for width in powers_of_two(least[0], WIDEST_OUTER_TILE):
        if fills(cdiv(draft.problem.keep_size, width), blocks, ENOUGH_FILL):
            return width, "the narrowest whose tiles are all resident, and whose splits fill the card"
    return least


def _warps(draft: Draft, grid: Grid) -> tuple[int, str]:
    p, tiles, all_sms = draft.params, draft.geometry.tiles, draft.device.sm_count
    polled_per_thread = grid.sms // tiles * p.row_fold * p.tile_width / (grid.warps * WARP_SIZE)
    if grid.warps == SMALL_WARPS and polled_per_thread <= FEW_PARTIALS:
        return SMALL_WARPS, "a small input: few warps merge their results sooner"
    if grid.sms == all_sms and not fills(tiles, all_sms):
        return SMALL_WARPS, "two small blocks an SM: one each would leave many SMs idle"
    if grid.sms == all_sms and polled_per_thread > most_polled_per_thread(draft.device):
        return SMALL_WARPS, "two small blocks an SM share out the merging of many partials"
    return MEDIUM_WARPS, "one block an SM, which leaves the fewest partials"


def choose_block_to_hold(draft: Draft, warps: int, reason: str, splits: int = 1) -> None:
    """Settles the warps and their registers. Usually few threads have all that they can."""
    steps = cdiv(draft.geometry.varied(num_warps=warps).max_splits, splits)
    is_cheap = is_widest(draft.problem, draft.params.vectorize_factor) and not is_busy(draft.problem)
    is_doubled = steps > MOST_COSTLY_TILES and not is_cheap
    if is_doubled:
        warps, reason = 2 * warps, f"{warps} warps would each have {steps} tiles, too narrow or too busy"
    choose_warps(draft, warps, reason)
    geometry, warps = draft.geometry, draft.params.num_warps
    # Tiles that share a group must be resident together, which many registers could prevent.
    too_many_tiles = geometry.reach > 1 and geometry.tiles * warps > draft.device.sm_count * MEDIUM_WARPS
    if is_doubled or too_many_tiles or warps > MEDIUM_WARPS:
        choose_usual_registers(draft)
    else:
        reason = "few threads with many registers keep the most data on chip"
        draft.choose("register_limit", MAX_REGISTERS_PER_THREAD, reason)


def _choose_splits(draft: Draft, blocks: int) -> None:
    if "reentrant" in draft.pins or "entrances" in draft.pins:
        choose_splits_by_model(draft)
        return
    splits = clamp(blocks // draft.geometry.tiles, 1, draft.geometry.max_splits)
    reason = f"{splits * draft.geometry.tiles} blocks have threads enough; more would only add partials"
    draft.choose("grid_splits", splits, reason)
