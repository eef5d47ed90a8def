"""The regimes of a grouped reduction: an outer tile, in which neighbouring columns merge into one result.

A group may reach into the next tile, whose block must then be resident at the same time. So tiles are
made wide enough, and blocks small enough, for the card to hold them all.
"""

from heuristics.arithmetic import cdiv, is_pow2, powers_of_two
from heuristics.device import LINE_BYTES, MAX_REGISTERS_PER_THREAD, WARP_SIZE
from heuristics.model.resources import can_pipeline
from heuristics.pick import on_chip, outer, outer_tile, short
from heuristics.pick.draft import Draft
from heuristics.pick.exchange import choose_exchange, most_polled_per_thread
from heuristics.pick.facts import (
    LARGE_WARPS,
    MEDIUM_WARPS,
    SMALL_WARPS,
    USUAL_REGISTER_LIMIT,
    WIDEST_OUTER_TILE,
    fits_on_chip,
)
from heuristics.pick.residency import choose_residency, choose_usual_registers, most_held_tiles
from heuristics.pick.splits import choose_splits_by_model, choose_waves_if_any, waves_for
from heuristics.problem import Problem

# The warps that an SM holds with 255 registers a thread, and with 128.
WARPS_PER_SM_HOLDING = 8
WARPS_PER_SM_STREAMING = 16
# A block merges its warps' columns through shared memory. From this width on, two warps beat four.
WIDE_TILE_BYTES = 4 * LINE_BYTES
# A wider tile fills more of the card, but has more groups to merge. This share of the blocks is enough.
ENOUGH_FILL = 2 / 3
# A stream reads its input twice. Beyond this many times the L2, that costs more than waves that each wait.
WAVES_BEYOND_L2S = 1.2
# Each wave ends in an exchange. Among more blocks than this, that takes longer than a second read would.
MOST_SPLITS_IN_A_WAVE = 48


def short_groups(draft: Draft) -> None:
    """Few rows, and groups that lie within a tile. No block needs another's result."""
    problem, fits = draft.problem, fits_on_chip(draft.problem, draft.device)
    vector = short.choose_short_vector(draft)
    least = short.short_width(draft)[0] if fits else LINE_BYTES // problem.itemsize
    reason = "few rows: narrow tiles of whole groups need no exchange"
    _choose_width(draft, max(vector, least, problem.group_size), reason)
    short.choose_short_warps(draft)
    short.choose_short_registers(draft)
    short.choose_no_split(draft)
    choose_exchange(draft)
    choose_residency(draft)


def groups_on_chip(draft: Draft) -> None:
    """As `outer.columns_on_chip`, but with more tiles than SMs, blocks shrink until all are resident."""
    grid, sms = on_chip.smallest_grid(draft), draft.device.sm_count
    warps = _small_block_warps(draft, WARPS_PER_SM_HOLDING)
    vector = on_chip.choose_vector_up_to(draft, grid.vector)
    least = max(vector, on_chip.on_chip_width(draft, grid)[0])
    _choose_width(draft, *_resident_width(draft, least, sms * WARPS_PER_SM_HOLDING // warps))

    if draft.geometry.tiles <= sms:
        on_chip.choose_on_chip_warps(draft, grid)
    elif warps < SMALL_WARPS and _is_held_in_half_the_registers(draft):
        outer_tile.choose_warps(
            draft, SMALL_WARPS, "half of the registers hold the tile, so it gets more threads"
        )
    else:
        outer_tile.choose_warps(draft, warps, "small blocks share out many tiles evenly")
    on_chip.choose_registers_to_hold(draft)
    on_chip.choose_on_chip_splits(draft, grid)
    choose_exchange(draft)
    choose_residency(draft)


def groups_in_waves(draft: Draft) -> None:
    """A large input, taken a few groups at a time. Each wave stays in registers, so memory is read once."""
    draft.choose("vectorize_factor", *outer_tile.widest_vector(draft))
    reason = "one cache line, and no wider, so that a wave's columns fit on chip"
    if draft.problem.transposed:
        reason = "half a cache line, so that the tile is tall enough for whole lines of a transposed operand"
    _choose_width(draft, _wave_width(draft.problem), reason)
    reason = "few threads with many registers make the largest waves"
    outer_tile.choose_warps(draft, MEDIUM_WARPS, reason)
    draft.choose("register_limit", MAX_REGISTERS_PER_THREAD, reason)
    choose_waves_if_any(draft)
    choose_splits_by_model(draft)  # if pins leave no waves
    choose_exchange(draft)
    choose_residency(draft)


def streamed_groups(draft: Draft) -> None:
    """A large input with all of its tiles resident at once. What registers cannot hold is read twice."""
    problem, device = draft.problem, draft.device
    one_input = len(problem.loaded_itemsizes) == 1
    warps = _small_block_warps(draft, WARPS_PER_SM_STREAMING)
    blocks, line = device.sm_count * WARPS_PER_SM_STREAMING // warps, LINE_BYTES // problem.itemsize

    # Each element of a vector has running state, which for several inputs leaves few registers for loads.
    # Half of the vector frees them. But it also halves a tile's height, which a wide tile cannot spare.
    vector, reason = outer_tile.widest_vector(draft)
    narrow_tiles = cdiv(problem.keep_size, line) * SMALL_WARPS <= device.sm_count * WARPS_PER_SM_STREAMING
    may_halve = narrow_tiles and vector > on_chip.TRANSPOSED_VECTOR and not problem.transposed
    halved = may_halve and not one_input and not _pays_for_waves(draft)
    if halved:
        vector, reason = vector // 2, "several inputs: with half the state, a thread has room for more loads"
    draft.choose("vectorize_factor", vector, reason)
    _choose_width(draft, *_resident_width(draft, line, blocks))

    geometry = draft.geometry
    partials = geometry.tile_results * geometry.reach * (blocks // geometry.tiles)
    if partials > most_polled_per_thread(device) * warps * WARP_SIZE:
        reason = "one block an SM, or each would have too many partials to poll for"
        outer_tile.choose_warps(draft, LARGE_WARPS if one_input else MEDIUM_WARPS, reason)
    else:
        outer_tile.choose_warps(draft, warps, "small blocks share out many tiles evenly")
    if draft.geometry.has_many_columns and _affords_all_registers(draft):
        reason = "each thread finishes so many columns that their results would spill from 128 registers"
        draft.choose("register_limit", MAX_REGISTERS_PER_THREAD, reason)
    elif halved:
        choose_usual_registers(draft)
    else:
        outer.choose_registers_to_stream(draft)
    choose_splits_by_model(draft)
    choose_exchange(draft)
    choose_residency(draft)


def divide_a_cache_line(problem: Problem) -> bool:
    """Whether groups do. Then a narrow tile holds whole groups, and none reaches into the next tile."""
    return is_pow2(problem.group_size) and problem.group_size * problem.itemsize <= LINE_BYTES


def need_more_threads(draft: Draft) -> bool:
    """Few rows cannot be split, so on a large input the few threads of `groups_on_chip` queue many loads."""
    rows, columns = draft.problem.reduce_size, draft.problem.keep_size
    return rows < MEDIUM_WARPS * WARP_SIZE and rows * columns > on_chip.smallest_grid(draft).elements


def can_run_in_waves(draft: Draft) -> bool:
    """Whether waves pay, and the blocks of `groups_in_waves` can hold some groups but not all."""
    if not _pays_for_waves(draft):
        return False
    geometry = draft.geometry.varied(
        vectorize_factor=draft.pins.get("vectorize_factor", draft.problem.max_vectorize_factor()),
        tile_width=draft.pins.get("tile_width", _wave_width(draft.problem)),
        num_warps=MEDIUM_WARPS,
        register_limit=MAX_REGISTERS_PER_THREAD,
    )
    waves = waves_for(draft, geometry)
    return waves is not None and (waves.splits <= MOST_SPLITS_IN_A_WAVE or "persistent" in draft.pins)


def _wave_width(problem: Problem) -> int:
    return LINE_BYTES // problem.itemsize // (2 if problem.transposed else 1)


def _pays_for_waves(draft: Draft) -> bool:
    beyond_l2 = draft.problem.input_bytes > WAVES_BEYOND_L2S * draft.device.l2_bytes
    # A wave loads, computes and waits in turn. Only a stream hides heavy arithmetic behind its loads.
    return bool(draft.pins.get("persistent", beyond_l2 and not draft.problem.body.extra_instructions))


def _choose_width(draft: Draft, width: int, reason: str) -> None:
    outer_tile.choose_width(draft, width, reason)
    draft.choose("row_fold", 1, "folding would mix the columns of different groups")


def _is_held_in_half_the_registers(draft: Draft) -> bool:
    """Whether small blocks are all resident only with 128 registers, and then still hold their tiles."""
    small = draft.geometry.varied(num_warps=SMALL_WARPS, register_limit=USUAL_REGISTER_LIMIT)
    needs_half = _is_resident_only_in_half_the_registers(draft, SMALL_WARPS)
    return needs_half and small.max_splits <= most_held_tiles(draft.problem, small.params)


def _affords_all_registers(draft: Draft) -> bool:
    """Not if a pipelined grid would stop being resident. Waves would then be slower, by the cost model."""
    needs_half = _is_resident_only_in_half_the_registers(draft, draft.params.num_warps)
    return not (needs_half and can_pipeline(draft.problem, draft.device, draft.params))


def _is_resident_only_in_half_the_registers(draft: Draft, warps: int) -> bool:
    """Whether the card runs a block for every tile at once with 128 registers a thread, but not with 255."""
    sms = draft.device.sm_count
    return sms * WARPS_PER_SM_HOLDING < draft.geometry.tiles * warps <= sms * WARPS_PER_SM_STREAMING


def _small_block_warps(draft: Draft, warps_per_sm: int) -> int:
    """Four warps; or two, if blocks of four would be so few that their tiles had to be wide."""
    itemsize, blocks = draft.problem.itemsize, draft.device.sm_count * warps_per_sm // SMALL_WARPS
    width, _ = _resident_width(draft, LINE_BYTES // itemsize, blocks)
    return SMALL_WARPS // 2 if width * itemsize >= WIDE_TILE_BYTES else SMALL_WARPS


def _resident_width(draft: Draft, least: int, blocks: int) -> outer_tile.Width:
    """The narrowest, from `least` up, with which `blocks` resident blocks cover all tiles."""
    columns, widths = draft.problem.keep_size, powers_of_two(least, WIDEST_OUTER_TILE)
    for width in widths:
        if outer_tile.fills(cdiv(columns, width), blocks, ENOUGH_FILL):
            return width, "the narrowest whose tiles are all resident, and whose splits fill the card"
    width = next((width for width in widths if cdiv(columns, width) <= blocks), WIDEST_OUTER_TILE)
    return width, "wide enough for all tiles to be resident at once"
