"""The regimes of an outer reduction, in which each column gives one result.

A tile is `tile_width` columns wide, and as tall as the block's threads make it. A wider tile reads longer
runs of memory. But it leaves fewer tiles, so more blocks must share each one, and exchange their partials.
"""

from math import gcd

from heuristics.arithmetic import cdiv, ceil_pow2, clamp
from heuristics.device import (
    LINE_BYTES,
    MAX_GRID_Y,
    MAX_REGISTERS_PER_THREAD,
    SECTOR_BYTES,
    WARP_SIZE,
)
from heuristics.display import counted
from heuristics.model.resources import resident_blocks, tile_room
from heuristics.params import varied
from heuristics.pick.draft import Draft
from heuristics.pick.exchange import choose_exchange
from heuristics.pick.facts import (
    LARGE_WARPS,
    LEAN_REGISTER_LIMIT,
    MEDIUM_WARPS,
    SHORT_BLOCK_ROUNDS,
    SMALL_WARPS,
    USUAL_REGISTER_LIMIT,
    fills,
    fits_on_chip,
    is_busy,
    is_widest,
    on_chip_bytes,
    writes_elements,
)
from heuristics.pick.on_chip import TRANSPOSED_VECTOR
from heuristics.pick.outer_tile import (
    Width,
    choose_fold,
    choose_warps,
    choose_width,
    has_columns_to_spare,
    widest_vector,
    width_for,
)
from heuristics.pick.residency import MOST_UNROLLED, choose_residency, choose_usual_registers, most_held_tiles
from heuristics.pick.small import choose_no_split
from heuristics.pick.splits import choose_splits_by_model

# Beyond this many times the L2 nearly every read goes to DRAM, which favours long bursts.
DRAM_BOUND_L2S = 4
# Tiles that share sectors and cache lines with their neighbours take about this much longer to read.
UNFOLDED_SLOWDOWN = 0.1
# The same for rows whose width allows loads of only so many bytes. Issuing those then bounds the time.
NARROW_SLOWDOWNS = {4: 0.4, 2: 2.5, 1: 5.0}
# A wave's input may fill this share of the registers, the shared memory and the L2 together. Pipelines and
# the outputs take the rest.
WAVE_SHARE = 0.5
# With less input than this many waves, the exchanges cost more than the second read that they save.
FEWEST_WAVES = 1.75
# A block of windows loads its channels' values once for this many steps.
MOST_WINDOW_STEPS = 12
# Three small blocks with this many registers a thread share an SM.
WINDOW_REGISTER_LIMIT = 168


def plain_columns(draft: Draft) -> None:
    """A sum, a variance or an argmax down long columns. The last block to finish merges the partials."""
    overloads = _folding_overloads_last_block(draft)
    vector = draft.choose("vectorize_factor", *widest_vector(draft, may_fold=not overloads))
    choose_width(draft, *_plain_width(draft))
    if overloads and draft.problem.keep_size % vector == 0:
        draft.choose("row_fold", 1, "folding would leave one block to merge every result")
    else:
        choose_fold(draft)
    tiles, sms = draft.geometry.tiles, draft.device.sm_count
    room = tile_room(draft.problem, varied(draft.params, {"register_limit": LEAN_REGISTER_LIMIT}))
    if not is_widest(draft.problem, vector) and room >= MOST_UNROLLED:
        warps = LARGE_WARPS if fills(tiles, 2 * sms) else MEDIUM_WARPS
        choose_warps(draft, warps, "narrow loads need many threads, in blocks that fill the card")
        draft.choose("register_limit", LEAN_REGISTER_LIMIT, "so that an SM holds 32 warps")
    elif has_columns_to_spare(draft) or (tiles < 2 * sms and not fills(tiles, 2 * sms)):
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
    choose_width(draft, *_plain_width(draft))
    draft.choose("row_fold", 1, "each pixel has indices of its own")
    choose_warps(draft, SMALL_WARPS, "small blocks keep an SM busy while others start and end")
    if tile_room(draft.problem, varied(draft.params, {"register_limit": USUAL_REGISTER_LIMIT})):
        choose_usual_registers(draft)
    else:
        draft.choose("register_limit", WINDOW_REGISTER_LIMIT, "a whole vector's loads need the room")
    geometry, resident = draft.geometry, resident_blocks(draft.device, draft.params)
    steps = clamp(
        geometry.tiles * geometry.max_splits // (SHORT_BLOCK_ROUNDS * resident), 1, MOST_WINDOW_STEPS
    )
    splits = min(cdiv(geometry.max_splits, steps), MAX_GRID_Y)
    draft.choose("grid_splits", splits, "short blocks that start in order find their neighbours' rows in L2")
    choose_exchange(draft)
    draft.choose("persistent", False, "each tile is used once")
    draft.choose("unroll_factor", 1, "one tile's loads are enough to have in flight")
    draft.choose("cached_tiles", 0, "nothing is read twice")
    draft.choose("num_stages", 1, "a pipeline would copy each load of a window to shared memory")
    draft.choose("shared_tiles", 0, "nothing is read twice")


def streamed_columns(draft: Draft) -> None:
    """A normalization too large for the registers. The card holds a part, and the rest is read twice.

    If it can, it takes a few columns at a time, so that the L2 still has that rest.
    """
    problem, sms = draft.problem, draft.device.sm_count
    at_once = _tiles_in_a_wave(draft)
    choose_vector_to_stream(draft)
    if at_once:
        choose_width(draft, LINE_BYTES // problem.itemsize, "one cache line, so that a wave fits on chip")
    elif not problem.has_several_inputs:
        choose_width(draft, *width_for(draft, 2 * LINE_BYTES, "two cache lines wide, for long DRAM bursts"))
    else:
        choose_width(draft, *_stream_width(draft))
    choose_fold(draft)

    tiles = at_once or draft.geometry.tiles
    if fills(tiles, sms):
        choose_one_block_an_sm(draft)
    else:
        choose_warps(draft, MEDIUM_WARPS, "with one block on each SM, many would be idle")
    choose_registers_to_stream(draft, tiles)
    if at_once:
        splits = min(resident_blocks(draft.device, draft.params) // at_once, draft.geometry.max_splits)
        draft.choose("grid_splits", splits, f"waves of {counted(at_once, 'tile')} read DRAM only once")
    choose_splits_by_model(draft)
    choose_exchange(draft)
    choose_residency(draft)


def columns_with_a_second_sum(draft: Draft) -> None:
    """The backward of a layer norm over the channels of a contiguous image.

    A small block loops over tiles of whole columns, with running sums in its registers. Several blocks share
    an SM, so that one loads while another merges its columns.
    """
    tile = summing_tile(draft)
    assert tile, "a problem is in this regime only if it has such a tile"
    draft.choose("vectorize_factor", tile[0], "each element of a vector has statistics, which take registers")
    choose_width(draft, tile[1], "narrow enough for whole columns to fit on chip")
    draft.choose("row_fold", 1, "a second sum needs each row by itself")
    draft.choose("num_warps", tile[2], "the fewest that hold whole columns")
    draft.choose("rows_per_thread", 1, "an outer tile's rows are reduced, so unrolling gives a thread more")
    draft.choose("register_limit", MAX_REGISTERS_PER_THREAD, "for the columns, and their running sums")
    choose_no_split(draft)
    choose_exchange(draft)
    choose_residency(draft)


def summing_tile(draft: Draft) -> tuple[int, int, int] | None:
    """The vector, width and warps with which a block holds whole columns. None if no medium block does."""
    problem, widest = draft.problem, draft.problem.max_vectorize_factor()
    # Each element of a vector has statistics of its own. But a transposed operand needs a tall tile.
    vector = widest if problem.transposed else min(TRANSPOSED_VECTOR, widest)
    width = max(vector, min(2 * SECTOR_BYTES // problem.itemsize, ceil_pow2(problem.keep_size)))
    if (
        _warps_to_hold(draft, vector, width) > MEDIUM_WARPS
        and problem.keep_size >= width * draft.device.sm_count
    ):
        width = max(vector, width // 2)
    warps = _warps_to_hold(draft, vector, width)
    # A medium block has its SM to itself, and takes a tile of twice the size if that fits.
    has_room = widest > vector and problem.keep_size >= 2 * width * draft.device.sm_count
    if has_room and warps == MEDIUM_WARPS == _warps_to_hold(draft, 2 * vector, 2 * width):
        return 2 * vector, 2 * width, warps
    return (vector, width, warps) if warps <= MEDIUM_WARPS else None


def _warps_to_hold(draft: Draft, vector: int, width: int) -> int:
    params = varied(draft.params, {"vectorize_factor": vector, "register_limit": MAX_REGISTERS_PER_THREAD})
    rows_per_warp = most_held_tiles(draft.problem, params) * WARP_SIZE * vector // width
    return max(2, ceil_pow2(cdiv(draft.problem.reduce_size, rows_per_warp)))


# Steps for a stream


def _stream_width(draft: Draft) -> Width:
    if draft.problem.input_bytes <= DRAM_BOUND_L2S * draft.device.l2_bytes:
        return width_for(draft, LINE_BYTES, "a large input: whole cache lines")
    return width_for(draft, 2 * LINE_BYTES, "a long stream: two cache lines wide, for long DRAM bursts")


def _tiles_in_a_wave(draft: Draft) -> int | None:
    """For tiles of one cache line. None where waves do not pay."""
    problem, device, pins = draft.problem, draft.device, draft.pins
    may_loop = pins.get("reentrant", True) and pins.keys().isdisjoint({"grid_splits", "entrances"})
    may_wait = device.cooperative_launch and pins.get("cooperative", True)
    # Waves that shared a line would each read all of it. And narrower ones waste most of DRAM's time.
    tiles, rest = divmod(problem.keep_size, pins.get("tile_width", LINE_BYTES // problem.itemsize))
    room = WAVE_SHARE * (
        on_chip_bytes(device) + device.sm_count * device.shared_memory_per_sm + device.l2_bytes
    )
    can_share = problem.kept_itemsizes == problem.loaded_itemsizes
    if rest or not (may_loop and may_wait and can_share) or problem.input_bytes < FEWEST_WAVES * room:
        return None
    most = int(room * tiles / problem.input_bytes)
    at_once = most and cdiv(tiles, cdiv(tiles, most))  # as even as can be
    return at_once if at_once and fills(at_once, device.sm_count) else None


def choose_vector_to_stream(draft: Draft, is_cramped: bool = False) -> None:
    """Each element has running state. With several inputs, that leaves few registers for loads."""
    problem, (vector, reason) = draft.problem, widest_vector(draft)
    # Long arithmetic needs registers too. Two inputs leave enough, unless their columns merge in groups.
    has_few_left = len(problem.loaded_itemsizes) > 2 or problem.group_size > 1
    needs_room = is_cramped or (problem.body.extra_instructions and has_few_left)
    if needs_room and problem.has_several_inputs and vector > TRANSPOSED_VECTOR and not problem.transposed:
        vector, reason = vector // 2, "several inputs: with half the state, a thread has room for more loads"
    draft.choose("vectorize_factor", vector, reason)


def choose_one_block_an_sm(draft: Draft) -> None:
    """It takes all of the SM's registers: as more threads, unless each needs them for several wide inputs.

    With much arithmetic it takes more threads even then, so that some work while others wait.
    """
    problem = draft.problem
    needs_registers = problem.has_several_inputs and is_widest(problem, draft.params.vectorize_factor)
    warps = MEDIUM_WARPS if needs_registers and not is_busy(problem) else LARGE_WARPS
    choose_warps(draft, warps, "one block an SM leaves the fewest partials")


def choose_registers_to_stream(draft: Draft, tiles: int) -> None:
    """For a grid that serves `tiles` output tiles at once."""
    # Transposed tiles wait at barriers, so they gain more from a second block on the SM than from registers.
    needs_registers = draft.problem.has_several_inputs and not draft.problem.transposed
    if needs_registers and draft.params.num_warps == MEDIUM_WARPS and fills(tiles, draft.device.sm_count):
        reason = "with several inputs, running state would take half of fewer registers"
        draft.choose("register_limit", MAX_REGISTERS_PER_THREAD, reason)
    else:
        choose_usual_registers(draft)


def _plain_width(draft: Draft) -> Width:
    problem = draft.problem
    if fits_on_chip(problem, draft.device):
        width, reason = width_for(
            draft, 2 * SECTOR_BYTES, "a small input: two sectors leave few partials", may_fold=False
        )
    elif writes_elements(problem):
        width, reason = width_for(draft, 2 * LINE_BYTES, "DRAM turns between reads and writes: long bursts")
    else:
        width, reason = _stream_width(draft)
    whole = gcd(width, problem.keep_size)
    if whole * problem.itemsize >= 2 * SECTOR_BYTES and any(operand.table for operand in problem.tiled):
        return whole, "tiles divide a row exactly, since idle lanes would work out indices like the rest"
    return width, reason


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
