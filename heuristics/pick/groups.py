"""The regimes of a grouped reduction: an outer tile, in which neighbouring columns merge into one result.

A group may reach into the next tile, whose block must then be resident at the same time. So tiles are
made wide enough, and blocks small enough, for the card to hold them all.
"""

from heuristics.arithmetic import cdiv, ceil_pow2, clamp
from heuristics.device import LINE_BYTES, MAX_REGISTERS_PER_THREAD, WARP_SIZE
from heuristics.model.resources import can_pipeline, resident_blocks
from heuristics.pick import outer, outer_tile
from heuristics.pick.draft import Draft
from heuristics.pick.exchange import choose_exchange, most_polled_per_thread
from heuristics.pick.facts import LARGE_WARPS, MEDIUM_WARPS, SMALL_WARPS, WIDEST_OUTER_TILE
from heuristics.pick.residency import choose_residency
from heuristics.pick.splits import choose_splits_by_model, choose_waves_if_any, waves_for
from heuristics.problem import Problem

# A block merges its warps' columns through shared memory. From this width on, two warps beat four.
WIDE_TILE_BYTES = 4 * LINE_BYTES
# A stream reads its input twice. Beyond this many times the L2, that costs more than waves that each wait.
WAVES_BEYOND_L2S = 1.2
# Up to this many times the L2, half of the input fits in it and on chip.
TWO_ENTRANCES_L2S = 3
# Each wave ends in an exchange. Among more blocks than this, that takes longer than a second read would.
MOST_SPLITS_IN_A_WAVE = 48


def groups_in_waves(draft: Draft) -> None:
    """A large input, taken a few groups at a time. Each wave stays in registers, so memory is read once."""
    draft.choose("vectorize_factor", *outer_tile.widest_vector(draft))
    reason = "one cache line, and no wider, so that a wave's columns fit on chip"
    if draft.problem.transposed:
        reason = "half a cache line, so that the tile is tall enough for whole lines of a transposed operand"
    _choose_width(draft, _wave_width(draft.problem), reason)
    reason = "few threads with many registers make the largest waves"
    outer_tile.choose_warps(draft, warps_in_waves(draft) or MEDIUM_WARPS, reason)
    draft.choose("register_limit", MAX_REGISTERS_PER_THREAD, reason)
    choose_waves_if_any(draft)
    choose_splits_by_model(draft)  # if pins leave no waves
    choose_exchange(draft)
    choose_residency(draft)


def resident_groups(draft: Draft) -> None:
    """All tiles run at once, in small blocks. What these can neither hold nor share is read twice."""
    problem, device = draft.problem, draft.device
    is_wide = _resident_width(draft, SMALL_WARPS) * problem.itemsize >= WIDE_TILE_BYTES
    warps = SMALL_WARPS // 2 if is_wide else SMALL_WARPS
    tile = draft.geometry.varied(tile_width=draft.pins.get("tile_width", _resident_width(draft, warps)))
    partials = tile.tile_results * tile.reach * (device.sm_count * LARGE_WARPS // warps // tile.tiles)
    # A block waits at a barrier for each transposed tile, and needs another on its SM to cover that.
    has_its_own_sm = partials > most_polled_per_thread(device) * warps * WARP_SIZE and not problem.transposed

    # Half of the vector also halves a tile's height, which a wide tile cannot spare.
    is_cramped = (
        not (has_its_own_sm or _is_beyond_l2(draft)) and tile.keep_tile * problem.itemsize == LINE_BYTES
    )
    outer.choose_vector_to_stream(draft, is_cramped)
    _choose_width(draft, tile.keep_tile, "whole cache lines, and all tiles are resident at once")
    if has_its_own_sm:
        outer.choose_one_block_an_sm(draft)
    else:
        outer_tile.choose_warps(draft, warps, "small blocks share out many tiles evenly")
    if draft.geometry.has_many_columns and not can_pipeline(problem, device, draft.params):
        reason = "each thread finishes so many columns that their results and its loads would spill"
        draft.choose("register_limit", MAX_REGISTERS_PER_THREAD, reason)
    outer.choose_registers_to_stream(draft, draft.geometry.tiles)
    _choose_splits_for_two_entrances(draft)
    choose_splits_by_model(draft)
    choose_exchange(draft)
    choose_residency(draft)


def are_many(draft: Draft) -> bool:
    """Whether tiles of one cache line fill the card with small blocks, and no split."""
    return outer_tile.row_bytes(draft) > outer_tile.UNSPLIT_BLOCKS_PER_SM * draft.device.sm_count * LINE_BYTES


def warps_in_waves(draft: Draft) -> int | None:
    """The block with which a wave holds some groups but not all. None if no waves pay.

    A wave takes whole results. Where those span many tiles, or have few rows, only small blocks fit them.
    """
    # A wave loads, computes and waits in turn. Only a stream hides heavy arithmetic behind its loads.
    if not draft.pins.get("persistent", _is_beyond_l2(draft) and not draft.problem.body.extra_instructions):
        return None
    for warps in (MEDIUM_WARPS, SMALL_WARPS // 2):
        geometry = draft.geometry.varied(
            vectorize_factor=draft.pins.get("vectorize_factor", draft.problem.max_vectorize_factor()),
            tile_width=draft.pins.get("tile_width", _wave_width(draft.problem)),
            num_warps=warps,
            register_limit=MAX_REGISTERS_PER_THREAD,
        )
        if waves := waves_for(draft, geometry):
            return warps if waves.splits <= MOST_SPLITS_IN_A_WAVE or "persistent" in draft.pins else None
    return None


def _choose_splits_for_two_entrances(draft: Draft) -> None:
    """Half of the groups at a time, where the L2 then has most of what a gradient reads twice."""
    problem, geometry, device = draft.problem, draft.geometry, draft.device
    is_near_l2 = _is_beyond_l2(draft) and problem.input_bytes <= TWO_ENTRANCES_L2S * device.l2_bytes
    is_light_gradient = problem.has_several_inputs and not problem.body.extra_instructions
    is_free = draft.pins.keys().isdisjoint({"reentrant", "entrances", "cooperative", "persistent"})
    if not (is_near_l2 and is_light_gradient and is_free and device.cooperative_launch):
        return
    at_once = cdiv(geometry.tiles, 2 * geometry.period) * geometry.period
    splits = min(resident_blocks(device, draft.params) // at_once, geometry.max_splits)
    if splits > 1 and at_once < geometry.tiles:
        draft.choose("grid_splits", splits, "half of the groups at a time, so that the L2 keeps their input")


def _is_beyond_l2(draft: Draft) -> bool:
    return draft.problem.input_bytes > WAVES_BEYOND_L2S * draft.device.l2_bytes


def _wave_width(problem: Problem) -> int:
    return LINE_BYTES // problem.itemsize // (2 if problem.transposed else 1)


def _choose_width(draft: Draft, width: int, reason: str) -> None:
    outer_tile.choose_width(draft, width, reason)
    draft.choose("row_fold", 1, "folding would mix the columns of different groups")


def _resident_width(draft: Draft, warps: int) -> int:
    """An SM runs 16 warps of the usual registers."""
    width = ceil_pow2(cdiv(draft.problem.keep_size, draft.device.sm_count * LARGE_WARPS // warps))
    return clamp(width, LINE_BYTES // draft.problem.itemsize, WIDEST_OUTER_TILE)
