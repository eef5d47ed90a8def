"""The regimes of an outer reduction, in which each column gives one result.

A tile is `tile_width` columns wide, and as tall as the block's threads make it. A wider tile reads longer
runs of memory. But it leaves fewer tiles, so more blocks must share each one, and exchange their partials.
"""

from math import gcd

from heuristics.arithmetic import cdiv, ceil_pow2, clamp, powers_of_two
from heuristics.device import (
    KIB,
    LINE_BYTES,
    MAX_CLUSTER_BLOCKS,
    MAX_GRID_Y,
    MAX_REGISTERS_PER_THREAD,
    SECTOR_BYTES,
    WARP_SIZE,
)
from heuristics.model.resources import resident_blocks, tile_room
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
    is_variance,
    writes_elements,
)
from heuristics.pick.on_chip import (
    TRANSPOSED_VECTOR,
    choose_on_chip_splits,
    choose_on_chip_warps,
    choose_registers_to_hold,
    choose_vector_up_to,
    on_chip_width,
    smallest_grid,
)
from heuristics.pick.outer_tile import (
    Width,
    choose_fold,
    choose_warps,
    choose_width,
    fills,
    has_columns_to_spare,
    widest_vector,
    width_for,
)
from heuristics.pick.residency import (
    choose_residency,
    choose_shared_tiles,
    choose_usual_registers,
    most_held_tiles,
)
from heuristics.pick.short import (
    choose_no_split,
    choose_short_registers,
    choose_short_vector,
    choose_short_warps,
    short_width,
    wide_tile,
)
from heuristics.pick.splits import choose_splits_by_model

# Beyond this many times the L2 nearly every read goes to DRAM, which favours long bursts.
DRAM_BOUND_L2S = 4
# Tiles that share sectors and cache lines with their neighbours take about this much longer to read.
UNFOLDED_SLOWDOWN = 0.1
# The same for rows whose width allows loads of only so many bytes. Issuing those then bounds the time.
NARROW_SLOWDOWNS = {4: 0.4, 2: 2.5, 1: 5.0}
# A cluster saves a trip to L2, but its tiles cannot fold. With more input than this for each SM, their ragged
# reads cost more than that trip. A variance, which is slow to merge, gains for longer.
CLUSTERED_BYTES_PER_SM, CLUSTERED_VARIANCE_BYTES_PER_SM = 6 * KIB, 9 * KIB
# A cluster's thread should have this few loads. Twice as many still pay, if they read whole sectors.
CLUSTERED_LOADS = 4
# A block of windows loads its channels' values once for this many steps. It takes fewer, if the card would
# otherwise have less than this many waves of blocks, and so be idle for much of the last.
MOST_WINDOW_STEPS, WINDOW_WAVES = 12, 8
# Three small blocks with this many registers a thread share an SM.
WINDOW_REGISTER_LIMIT = 168


def short_columns(draft: Draft) -> None:
    """Few rows. One block reduces whole columns, and tiles are narrow, so that many SMs get one."""
    choose_short_vector(draft)
    choose_width(draft, *short_width(draft))
    draft.choose("row_fold", 1, "folding would need an exchange between blocks")
    choose_short_warps(draft)
    choose_short_registers(draft)
    choose_no_split(draft)
    choose_exchange(draft)
    choose_residency(draft)


def plain_columns(draft: Draft) -> None:
    """A sum, a variance or an argmax down long columns. The last block to finish merges the partials."""
    overloads = _folding_overloads_last_block(draft)
    vector = draft.choose("vectorize_factor", *widest_vector(draft, may_fold=not overloads))
    choose_width(draft, *_plain_width(draft))
    if overloads and draft.problem.keep_size % vector == 0:
        draft.choose("row_fold", 1, "folding would leave one block to merge every result")
    else:
        choose_fold(draft)
    if has_columns_to_spare(draft):
        choose_warps(draft, SMALL_WARPS, "small blocks fill the card, and have fewer rows to merge")
    else:
        choose_warps(draft, MEDIUM_WARPS, "a block of this size keeps enough loads in flight")
    choose_usual_registers(draft)
    choose_splits_by_model(draft)
    choose_exchange(draft)
    choose_residency(draft)


def windows(draft: Draft) -> None:
    """Pooling over channels-last images. Arithmetic bounds it, so it needs many warps and no more loads."""
    draft.choose("vectorize_factor", *widest_vector(draft, may_fold=False))
    width, reason = _plain_width(draft)
    if (whole := gcd(width, draft.problem.keep_size)) * draft.problem.itemsize >= 2 * SECTOR_BYTES:
        width, reason = whole, "tiles divide a row exactly, since idle lanes would cost as much as the rest"
    choose_width(draft, width, reason)
    draft.choose("row_fold", 1, "each pixel has indices of its own")
    choose_warps(draft, SMALL_WARPS, "small blocks keep an SM busy while others start and end")
    if tile_room(draft.problem, varied(draft.params, {"register_limit": USUAL_REGISTER_LIMIT})):
        choose_usual_registers(draft)
    else:
        draft.choose("register_limit", WINDOW_REGISTER_LIMIT, "a whole vector's loads need the room")
    geometry, resident = draft.geometry, resident_blocks(draft.device, draft.params)
    steps = clamp(geometry.tiles * geometry.max_splits // (WINDOW_WAVES * resident), 1, MOST_WINDOW_STEPS)
    splits = min(cdiv(geometry.max_splits, steps), MAX_GRID_Y)
    draft.choose("grid_splits", splits, "short blocks that start in order find their neighbours' rows in L2")
    choose_exchange(draft)
    draft.choose("persistent", False, "each tile is used once")
    draft.choose("unroll_factor", 1, "one tile's loads are enough to have in flight")
    draft.choose("cached_tiles", 0, "nothing is read twice")
    draft.choose("num_stages", 1, "a pipeline would copy each load of a window to shared memory")
    choose_shared_tiles(draft)


def clustered_columns(draft: Draft) -> None:
    """A normalization so small that its exchange would take longest. One cluster holds each tile."""
    _choose_unfolded_tile(draft, cluster_tile(draft), "the narrowest with which all clusters run at once")
    draft.choose("row_fold", 1, "a cluster serves one tile, and folding would spread a result over several")
    choose_warps(draft, SMALL_WARPS, "a small input: few warps merge their results sooner")
    choose_registers_to_hold(draft)
    splits = min(MAX_CLUSTER_BLOCKS, draft.geometry.max_splits)
    draft.choose("grid_splits", splits, "as many blocks as a cluster can have, and keep busy")
    choose_exchange(draft)
    choose_residency(draft)


def wide_columns(draft: Draft) -> None:
    """A small normalization with so many columns that they keep the card busy with no split."""
    _choose_unfolded_tile(draft, wide_tile(draft), "whole sectors, and at most one tile for each SM")
    draft.choose("row_fold", 1, "folding would need an exchange between blocks")
    choose_warps(draft, MEDIUM_WARPS, "one block an SM, which holds whole columns")
    choose_registers_to_hold(draft)
    choose_no_split(draft)
    choose_exchange(draft)
    choose_residency(draft)


def columns_on_chip(draft: Draft) -> None:
    """A normalization that fits in the card's registers. Merging bounds its time, so it gets few threads."""
    grid = smallest_grid(draft)
    choose_vector_up_to(draft, grid.vector)
    choose_width(draft, *on_chip_width(draft, grid))
    choose_fold(draft)
    choose_on_chip_warps(draft, grid)
    choose_registers_to_hold(draft)
    choose_on_chip_splits(draft, grid)
    choose_exchange(draft)
    choose_residency(draft)


def streamed_columns(draft: Draft) -> None:
    """A normalization too large for the registers. They hold a part, and the rest is read twice."""
    draft.choose("vectorize_factor", *widest_vector(draft))
    one_input = len(draft.problem.loaded_itemsizes) == 1
    if one_input:
        width, reason = width_for(draft, 2 * LINE_BYTES, "two cache lines wide, for long DRAM bursts")
    else:
        width, reason = _stream_width(draft)
    choose_width(draft, width, reason)
    choose_fold(draft)

    # One block an SM leaves the fewest partials. It takes all of the SM's registers: as more threads if
    # there is one input, and otherwise as more registers for each thread.
    if one_input and fills(draft.geometry.tiles, draft.device.sm_count):
        choose_warps(draft, LARGE_WARPS, "one large block an SM, which leaves the fewest partials")
    else:
        choose_warps(draft, MEDIUM_WARPS, "a block of this size keeps enough loads in flight")
    choose_registers_to_stream(draft)
    choose_splits_by_model(draft)
    choose_exchange(draft)
    choose_residency(draft)


def columns_with_a_second_sum(draft: Draft) -> None:
    """The backward of a layer norm over the channels of a contiguous image.

    A small block loops over tiles of whole columns, with running sums in its registers. Several blocks share
    an SM, so that one loads while another merges its columns.
    """
    vector, width = _summing_tile(draft)
    reason = "each element of a vector has statistics of its own, which take registers from the tiles"
    if vector == draft.problem.max_vectorize_factor():
        reason = widest_vector(draft, may_fold=False)[1]
    draft.choose("vectorize_factor", vector, reason)
    choose_width(draft, width, "narrow enough for whole columns to fit on chip")
    draft.choose("row_fold", 1, "a second sum needs each row by itself")
    choose_warps(draft, fewest_warps_to_hold(draft) or MEDIUM_WARPS, "the fewest that hold whole columns")
    draft.choose("register_limit", MAX_REGISTERS_PER_THREAD, "for the columns, and their running sums")
    choose_no_split(draft)
    choose_exchange(draft)
    choose_residency(draft)


# Steps for clustered and wide columns


def _choose_unfolded_tile(draft: Draft, tile: tuple[int, int] | None, reason: str) -> None:
    """`tile` is a vector and a width, and `reason` is for the width."""
    assert tile is not None, "a problem is in its regime only if it has such a tile"
    choose_vector_up_to(draft, tile[0], may_fold=False)
    choose_width(draft, tile[1], reason)


def cluster_tile(draft: Draft) -> tuple[int, int] | None:
    """The narrowest vector, and its width, with which clusters hold the input. None if they should not."""
    problem, device = draft.problem, draft.device
    each = CLUSTERED_VARIANCE_BYTES_PER_SM if is_variance(problem) else CLUSTERED_BYTES_PER_SM
    if problem.input_bytes > each * device.sm_count or problem.sums_across or obstacle_to_any_cluster(draft):
        return None
    if not (most_tiles := clusters_at_once(device, MAX_CLUSTER_BLOCKS)):
        return None
    # A quarter of a sector wastes most of each request, which only a few SMs can afford.
    sector, widest = SECTOR_BYTES // problem.itemsize, problem.max_vectorize_factor()
    narrowest = sector // (4 if problem.keep_size <= 2 * sector else 2)
    width = ceil_pow2(max(cdiv(problem.keep_size, most_tiles), min(narrowest, problem.keep_size)))
    threads = MAX_CLUSTER_BLOCKS * SMALL_WARPS * WARP_SIZE
    for vector in powers_of_two(min(TRANSPOSED_VECTOR, widest), widest):
        loads = CLUSTERED_LOADS * (2 if vector == widest and width >= sector else 1)
        if problem.reduce_size * max(vector, width) <= loads * threads * vector:
            return vector, max(vector, width)
    return None


# Steps for columns with a second sum


def _summing_tile(draft: Draft) -> tuple[int, int]:
    """A vector and a width: two sectors. A block that has its SM to itself takes twice that, if it fits."""
    problem, widest = draft.problem, draft.problem.max_vectorize_factor()
    vector = min(TRANSPOSED_VECTOR, widest)
    width = max(vector, min(2 * SECTOR_BYTES // problem.itemsize, ceil_pow2(problem.keep_size)))
    has_room = widest > vector and problem.keep_size >= 2 * width * draft.device.sm_count
    if has_room and _warps_to_hold(draft, vector, width) == MEDIUM_WARPS:
        fits = _warps_to_hold(draft, 2 * vector, 2 * width) == MEDIUM_WARPS
        return (2 * vector, 2 * width) if fits else (vector, width)
    return vector, width


def _warps_to_hold(draft: Draft, vector: int, width: int) -> int:
    params = varied(draft.params, {"vectorize_factor": vector, "register_limit": MAX_REGISTERS_PER_THREAD})
    rows_per_warp = most_held_tiles(draft.problem, params) * WARP_SIZE * vector // width
    return max(2, ceil_pow2(cdiv(draft.problem.reduce_size, rows_per_warp)))


def fewest_warps_to_hold(draft: Draft) -> int | None:
    """None if not even a medium block holds whole columns."""
    warps = _warps_to_hold(draft, *_summing_tile(draft))
    return warps if warps <= MEDIUM_WARPS else None


# Steps for a stream


def _stream_width(draft: Draft) -> Width:
    if draft.problem.input_bytes <= DRAM_BOUND_L2S * draft.device.l2_bytes:
        return width_for(draft, LINE_BYTES, "a large input: whole cache lines")
    return width_for(draft, 2 * LINE_BYTES, "a long stream: two cache lines wide, for long DRAM bursts")


def choose_registers_to_stream(draft: Draft) -> None:
    several_inputs = len(draft.problem.loaded_itemsizes) > 1
    medium_block = draft.params.num_warps == MEDIUM_WARPS
    if several_inputs and medium_block and fills(draft.geometry.tiles, draft.device.sm_count):
        reason = "with several inputs, running state would take half of fewer registers"
        draft.choose("register_limit", MAX_REGISTERS_PER_THREAD, reason)
    else:
        choose_usual_registers(draft)


def _plain_width(draft: Draft) -> Width:
    if fits_on_chip(draft.problem, draft.device):
        return width_for(draft, 2 * SECTOR_BYTES, "a small input: two sectors leave few partials")
    if writes_elements(draft.problem):
        return width_for(draft, 2 * LINE_BYTES, "DRAM turns between reads and writes: long bursts")
    return _stream_width(draft)


def _folding_overloads_last_block(draft: Draft) -> bool:
    """With folded rows, a plain reduction's last block merges every result, a tile's width at a time."""
    problem, device = draft.problem, draft.device
    width = draft.pins.get("tile_width") or _plain_width(draft)[0]
    if not problem.foldable or problem.keep_size % width == 0:
        return False
    extra_merges = (cdiv(problem.keep_size, width) - 1) * problem.state_size
    merging_us = extra_merges * device.costs.arrival_us / 2  # of an arrival's two trips to L2, each takes one
    reading_us = 1e6 * problem.input_bytes / device.dram_bandwidth
    load_bytes = problem.max_vectorize_factor() * problem.itemsize
    return merging_us > NARROW_SLOWDOWNS.get(load_bytes, UNFOLDED_SLOWDOWN) * reading_us
