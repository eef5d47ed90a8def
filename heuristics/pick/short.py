"""Steps for columns or groups with so few rows that one block reads them all."""

from heuristics.arithmetic import cdiv, ceil_pow2, clamp
from heuristics.device import LINE_BYTES, MAX_REGISTERS_PER_THREAD, SECTOR_BYTES, WARP_SIZE
from heuristics.model.resources import REGISTER_BYTES
from heuristics.params import varied
from heuristics.pick.draft import Draft
from heuristics.pick.facts import (
    LARGE_WARPS,
    MEDIUM_WARPS,
    SMALL_WARPS,
    USUAL_REGISTER_LIMIT,
    fits_on_chip,
    is_plain,
)
from heuristics.pick.on_chip import (
    ON_CHIP_LOADS,
    TRANSPOSED_VECTOR,
    choose_registers_to_hold,
    choose_vector_up_to,
    smallest_grid,
)
from heuristics.pick.outer_tile import (
    FEWEST_COLUMN_LOADS,
    Width,
    choose_warps,
    has_columns_to_spare,
    row_bytes,
    widest_vector,
    width_for,
)
from heuristics.pick.residency import choose_usual_registers, most_held_tiles
from heuristics.pick.splits import choose_splits_by_model

# One block reads a narrow strip of this many rows in the 0.5 µs that polling for partials costs.
SHORT_COLUMN = 512
# A plain reduction counts arrivals at a flag instead, which costs twice that.
SHORT_PLAIN_COLUMN = 1024
# A cluster's exchange costs half as much as polling.
SHORT_CLUSTER_COLUMN = 256
# A tile of whole sectors wastes no reads, so one block beats an exchange up to this many rows, of all inputs.
SHORT_WIDE_COLUMN = 1600
# With fewer such tiles than this share of the SMs, too few loads are in flight.
LEAST_WIDE_TILES_SHARE = 0.25


def are_columns_short(draft: Draft, beside_clusters: bool = False) -> bool:
    """With `beside_clusters`, the alternative is a cluster's quick exchange, so fewer rows are short."""
    problem = draft.problem
    if not _may_go_unsplit(draft):
        return False
    longest = SHORT_CLUSTER_COLUMN if beside_clusters else SHORT_COLUMN
    return problem.reduce_size <= (SHORT_PLAIN_COLUMN if is_plain(problem) else longest)


def wide_tile(draft: Draft) -> tuple[int, int] | None:
    """The vector and width with which each SM holds at most one tile of whole columns. None if unsuited."""
    problem, sms, inputs = draft.problem, draft.device.sm_count, len(draft.problem.loaded_itemsizes)
    if not _may_go_unsplit(draft) or problem.reduce_size * inputs > SHORT_WIDE_COLUMN:
        return None
    size, widest = ceil_pow2(cdiv(row_bytes(draft), sms)), problem.max_vectorize_factor()
    too_few = row_bytes(draft) <= LEAST_WIDE_TILES_SHARE * sms * SECTOR_BYTES
    if too_few or size > 2 * SECTOR_BYTES or widest < TRANSPOSED_VECTOR:
        return None
    vector = widest if size > SECTOR_BYTES and inputs == 1 else TRANSPOSED_VECTOR
    width = max(vector, max(size, SECTOR_BYTES) // problem.itemsize)
    block = draft.geometry.varied(
        vectorize_factor=vector,
        tile_width=width,
        num_warps=MEDIUM_WARPS,
        register_limit=MAX_REGISTERS_PER_THREAD,
    )
    return (vector, width) if block.max_splits <= most_held_tiles(problem, block.params) else None


def _may_go_unsplit(draft: Draft) -> bool:
    pins = draft.pins
    waits = pins.get("cooperative") or pins.get("clustered")
    return bool(draft.problem.accumulators) and not waits and pins.get("grid_splits", 1) == 1


def choose_short_vector(draft: Draft) -> int:
    """For a normalization on chip, the narrowest with which a medium block has few enough loads."""
    problem = draft.problem
    if is_plain(problem) or not fits_on_chip(problem, draft.device):
        return draft.choose("vectorize_factor", *widest_vector(draft, may_fold=False))
    tile_elements = problem.reduce_size * cdiv(_spread_bytes(draft), problem.itemsize)
    vector = ceil_pow2(cdiv(tile_elements, MEDIUM_WARPS * WARP_SIZE * ON_CHIP_LOADS))
    grid = smallest_grid(draft, may_fold=False)
    if grid.sms == draft.device.sm_count and not grid.tiny:  # enough data that wide loads begin to pay
        vector = max(vector, grid.vector // 2)
    return choose_vector_up_to(draft, vector, may_fold=False)


def short_width(draft: Draft) -> Width:
    reason = "few rows: narrow tiles spread out with no exchange"
    return width_for(draft, max(_spread_bytes(draft), draft.problem.itemsize), reason, may_fold=False)


def _spread_bytes(draft: Draft) -> int:
    """The width that gives half of the SMs a tile. A plain reduction takes all, if that splits no sector."""
    size = ceil_pow2(cdiv(2 * row_bytes(draft), draft.device.sm_count))
    if is_plain(draft.problem) and size > SECTOR_BYTES:
        size //= 2
    return clamp(size, REGISTER_BYTES, LINE_BYTES)


def choose_short_warps(draft: Draft) -> None:
    problem, p = draft.problem, draft.params
    vectors = problem.reduce_size * p.tile_width // p.vectorize_factor
    loads = FEWEST_COLUMN_LOADS
    if not (is_plain(problem) or p.grouped or fits_on_chip(problem, draft.device)):
        # Many blocks follow each other on an SM. The more that each thread holds, the more is in flight.
        usual = varied(p, {"register_limit": USUAL_REGISTER_LIMIT})
        loads = clamp(most_held_tiles(problem, usual), loads, ON_CHIP_LOADS)
    wanted = ceil_pow2(cdiv(vectors, loads * WARP_SIZE))
    # A block that has its SM to itself needs more warps to keep as many loads in flight.
    alone = is_plain(problem) and draft.geometry.tiles <= draft.device.sm_count
    most = SMALL_WARPS if has_columns_to_spare(draft) else MEDIUM_WARPS
    warps = min(wanted, LARGE_WARPS if alone else most)
    warps = max(warps, cdiv(p.tile_width, p.vectorize_factor * WARP_SIZE))
    reason = f"few rows: the fewest warps that leave a thread at most {loads} loads"
    if warps != wanted:
        reason = "more warps would be slow to merge" if warps < wanted else "as many as span the tile"
    choose_warps(draft, warps, reason)


def choose_short_registers(draft: Draft) -> None:
    if is_plain(draft.problem) or not fits_on_chip(draft.problem, draft.device):
        choose_usual_registers(draft)
    else:
        choose_registers_to_hold(draft)


def choose_no_split(draft: Draft) -> None:
    if draft.params.row_fold > 1 or draft.params.reentrant:  # by a pin
        choose_splits_by_model(draft)
    else:
        draft.choose("grid_splits", 1, "one block reads so few rows sooner than several could exchange")
