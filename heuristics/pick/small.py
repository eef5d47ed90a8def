"""The regimes of columns so short that an exchange through the L2 would take longer than reading them."""

from heuristics.arithmetic import cdiv, ceil_pow2, clamp, is_pow2, powers_of_two
from heuristics.device import KIB, LINE_BYTES, MAX_CLUSTER_BLOCKS, SECTOR_BYTES, WARP_SIZE
from heuristics.model.resources import REGISTER_BYTES
from heuristics.params import varied
from heuristics.pick.clusters import clusters_at_once, obstacle_to_any_cluster
from heuristics.pick.draft import Draft
from heuristics.pick.exchange import choose_exchange
from heuristics.pick.facts import (
    LARGE_WARPS,
    MEDIUM_WARPS,
    SMALL_WARPS,
    USUAL_REGISTER_LIMIT,
    fits_on_chip,
    is_costly_plain,
    is_narrow,
    is_plain,
)
from heuristics.pick.on_chip import (
    ON_CHIP_LOADS,
    TRANSPOSED_VECTOR,
    choose_block_to_hold,
    choose_vector_up_to,
    smallest_grid,
)
from heuristics.pick.outer_tile import (
    FEWEST_COLUMN_LOADS,
    choose_warps,
    choose_width,
    has_columns_to_spare,
    row_bytes,
    widest_vector,
    width_for,
)
from heuristics.pick.residency import choose_residency, choose_usual_registers, most_held_tiles
from heuristics.pick.splits import choose_splits_by_model

# One block reads a narrow strip of this many rows in the time that polling for partials costs. A plain
# reduction's exchange takes longer, and a cluster's less.
SHORT_COLUMN = 512
# A tile of whole sectors wastes no reads. In a normalization, one block then beats an exchange up to this
# many rows, of all inputs.
SHORT_WIDE_COLUMN = 1600
# A cluster saves a trip to L2, but its tiles cannot fold. With more input than this for each SM, their ragged
# reads cost more than that trip.
CLUSTERED_BYTES_PER_SM = 9 * KIB
# A cluster's thread should have this few loads. Twice as many still pay, if they read whole sectors.
CLUSTERED_LOADS = 4


def are_columns_short(draft: Draft, beside_clusters: bool) -> bool:
    """With `beside_clusters`, the alternative is a cluster's quick exchange."""
    problem, pins, sms = draft.problem, draft.pins, draft.device.sm_count
    is_split = pins.get("cooperative") or pins.get("clustered") or pins.get("grid_splits", 1) > 1
    # A narrow tile holds whole groups only if they divide a cache line.
    cuts_groups = not is_pow2(problem.group_size) or problem.group_size * problem.itemsize > LINE_BYTES
    if is_split or cuts_groups or not problem.accumulators:
        return False
    if is_plain(problem):
        return problem.reduce_size <= 2 * SHORT_COLUMN
    # Whether a quarter of the SMs or more get a tile of one or two whole sectors.
    is_wide = sms * SECTOR_BYTES // 4 < row_bytes(draft) <= 2 * sms * SECTOR_BYTES
    if is_wide and problem.max_vectorize_factor() >= TRANSPOSED_VECTOR:
        return problem.reduce_size * len(problem.loaded_itemsizes) <= SHORT_WIDE_COLUMN
    return problem.reduce_size <= (SHORT_COLUMN // 2 if beside_clusters else SHORT_COLUMN)


def short_columns(draft: Draft) -> None:
    """One block reduces whole columns, and tiles are narrow, so that many SMs get one."""
    problem = draft.problem
    is_held = not is_plain(problem) and fits_on_chip(problem, draft.device)
    # Half of the SMs get a tile; or all, if that splits no sector.
    size = ceil_pow2(cdiv(2 * row_bytes(draft), draft.device.sm_count))
    size = clamp(
        size // 2 if size > SECTOR_BYTES else size, max(REGISTER_BYTES, problem.itemsize), LINE_BYTES
    )
    if is_held:
        choose_vector_up_to(draft, _narrowest_vector(draft, size // problem.itemsize), may_fold=False)
    else:
        draft.choose("vectorize_factor", *widest_vector(draft, may_fold=False))
    width, reason = width_for(
        draft, size, "few rows: narrow tiles spread out with no exchange", may_fold=False
    )
    is_slow = is_costly_plain(problem) or is_narrow(problem, draft.params.vectorize_factor)
    is_one_line = width * problem.itemsize == LINE_BYTES
    if (
        is_plain(problem)
        and is_slow
        and is_one_line
        and problem.keep_size < 2 * width * draft.device.sm_count
    ):
        width, reason = width // 2, "instructions bound it, and narrower tiles share those out more evenly"
    choose_width(draft, max(width, problem.group_size), reason)
    draft.choose("row_fold", 1, "folding would need an exchange between blocks")
    if is_held:
        choose_block_to_hold(draft, *_warps(draft, is_held))
    else:
        choose_warps(draft, *_warps(draft, is_held))
        choose_usual_registers(draft)
    choose_no_split(draft)
    choose_exchange(draft)
    choose_residency(draft)


def _narrowest_vector(draft: Draft, width: int) -> int:
    """With which a medium block has few enough loads."""
    if (
        SECTOR_BYTES <= width * draft.problem.itemsize <= 2 * SECTOR_BYTES
        and draft.problem.reduce_size > SHORT_COLUMN // 4
    ):
        return TRANSPOSED_VECTOR
    vector = ceil_pow2(cdiv(draft.problem.reduce_size * width, MEDIUM_WARPS * WARP_SIZE * ON_CHIP_LOADS))
    grid = smallest_grid(draft, may_fold=False)
    is_large = grid.sms == draft.device.sm_count  # so that wide loads begin to pay
    return max(vector, grid.vector // 2) if is_large else vector


def _warps(draft: Draft, is_held: bool) -> tuple[int, str]:
    problem, p, loads = draft.problem, draft.params, FEWEST_COLUMN_LOADS
    if not (is_held or is_plain(problem) or p.grouped):
        # Many blocks follow each other on an SM. The more that each thread holds, the more is in flight.
        usual = varied(p, {"register_limit": USUAL_REGISTER_LIMIT})
        loads = clamp(most_held_tiles(problem, usual), loads, ON_CHIP_LOADS)
    lanes = p.tile_width // p.vectorize_factor
    wanted = ceil_pow2(cdiv(problem.reduce_size * lanes, loads * WARP_SIZE))
    most = SMALL_WARPS if has_columns_to_spare(draft) else MEDIUM_WARPS
    if is_plain(problem) and draft.geometry.tiles <= draft.device.sm_count:
        most = LARGE_WARPS  # a block that has its SM to itself must keep as many loads in flight
    warps = max(min(wanted, most), cdiv(lanes, WARP_SIZE))
    reason = f"few rows: the fewest warps that leave a thread at most {loads} loads"
    if warps != wanted:
        reason = "more warps would be slow to merge" if warps < wanted else "as many as span the tile"
    return warps, reason


def choose_no_split(draft: Draft) -> None:
    if draft.params.row_fold > 1 or draft.params.reentrant:  # by a pin
        choose_splits_by_model(draft)
    else:
        draft.choose("grid_splits", 1, "one block reads so few rows sooner than several could exchange")


def cluster_tile(draft: Draft) -> tuple[int, int] | None:
    """The narrowest vector, and its width, with which clusters hold the input. None if they should not."""
    problem, device = draft.problem, draft.device
    is_small = problem.input_bytes <= CLUSTERED_BYTES_PER_SM * device.sm_count
    most_tiles = clusters_at_once(device, MAX_CLUSTER_BLOCKS)
    if (
        not (is_small and most_tiles)
        or is_plain(problem)
        or problem.sums_across
        or obstacle_to_any_cluster(draft)
    ):
        return None
    # A quarter of a sector wastes most of each request, which only a few SMs can afford.
    sector, widest = SECTOR_BYTES // problem.itemsize, problem.max_vectorize_factor()
    narrowest = sector // 4 if problem.keep_size <= 2 * sector else sector // 2
    width = ceil_pow2(max(cdiv(problem.keep_size, most_tiles), min(narrowest, problem.keep_size)))
    threads = MAX_CLUSTER_BLOCKS * SMALL_WARPS * WARP_SIZE
    for vector in powers_of_two(min(TRANSPOSED_VECTOR, widest), widest):
        reads_whole_sectors = vector == widest and width >= sector
        loads = 2 * CLUSTERED_LOADS if reads_whole_sectors else CLUSTERED_LOADS
        if problem.reduce_size * max(vector, width) <= loads * threads * vector:
            return vector, max(vector, width)
    return None


def clustered_columns(draft: Draft) -> None:
    """One cluster holds each tile."""
    tile = cluster_tile(draft)
    assert tile, "a problem is in this regime only if it has such a tile"
    draft.choose(
        "vectorize_factor", tile[0], "the narrowest that leaves a cluster's threads few enough loads"
    )
    choose_width(draft, tile[1], "the narrowest with which all clusters run at once")
    draft.choose("row_fold", 1, "a cluster serves one tile, and folding would spread a result over several")
    choose_block_to_hold(draft, SMALL_WARPS, "a small input: few warps merge sooner", MAX_CLUSTER_BLOCKS)
    splits = min(MAX_CLUSTER_BLOCKS, draft.geometry.max_splits)
    draft.choose("grid_splits", splits, "as many blocks as a cluster can have, and keep busy")
    choose_exchange(draft)
    choose_residency(draft)
