"""The regimes of an inner reduction, in which each row gives one result.

A tile is `tile_width` elements of one row or of several. A block steps along its rows, a tile at a time,
and each thread loads one vector in each step. So a narrower tile means more loads for each thread.
"""

from math import ceil

from heuristics.arithmetic import cdiv, ceil_pow2, clamp, floor_pow2, is_pow2
from heuristics.device import (
    MAX_ACCESS_BYTES,
    MAX_GRID_Y,
    MAX_REGISTERS_PER_THREAD,
    MAX_WARPS_PER_BLOCK,
    SECTOR_BYTES,
    WARP_SIZE,
)
from heuristics.display import counted
from heuristics.model.resources import register_demand, resident_blocks
from heuristics.model.sectors import is_a_wide_table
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
    has_weights_along_rows,
    is_costly_plain,
    is_narrow,
    is_plain,
    is_variance,
    spans_axes,
    tile_across,
    writes_elements,
)
from heuristics.pick.pipelines import obstacle_to_loading_rows_ahead
from heuristics.pick.residency import choose_residency, choose_usual_registers, most_held_tiles
from heuristics.pick.splits import choose_splits_by_model, choose_waves_if_any
from heuristics.problem import Problem
from heuristics.problem.body import LIGHT_INSTRUCTIONS

# These are counts of a thread's loads in one row. A thread adds up its own loads, which is quick. Then the
# row's lanes merge by shuffles, which is slow. So more loads, and fewer lanes, are better up to a point.

# Few enough to leave an SM many threads, and enough that under half of the lanes are masked.
FEW_LOADS = 3
# Enough that the shuffles are a small part of a thread's work.
USUAL_LOADS = 4
# As many as a thread keeps in flight at once.
MANY_LOADS = 8
# Where each load has running sums of its own, 128 registers hold this many loads of single elements.
SUMMING_LOADS = 12
# Two such batches are still quicker than a barrier between two warps that share a row.
MOST_LOADS = 16

# A full SM has 2,048 threads. With this much each, they cover DRAM latency, and a block outlasts its start.
THREAD_BYTES = 2 * MAX_ACCESS_BYTES
# With fewer lanes along a row, a warp's narrow load touches too many cache lines.
FEWEST_NARROW_LANES = 8
# An SM holds four to eight small blocks, and must have rows for all of them.
ROWS_FOR_SMALL_BLOCKS = 8
_ALL_REGISTERS = {"register_limit": MAX_REGISTERS_PER_THREAD}


def elementwise_rows(draft: Draft) -> None:
    """Rows with nothing to reduce, as in cross-entropy's backward. Each block does one batch of loads.

    Blocks start in order, so the card then moves through memory as one stream. Long blocks would each
    have a stream of their own, and the last of them would leave most SMs idle.
    """
    problem, vector = draft.problem, _choose_vector(draft)
    _choose_tile(draft, most_warps=SMALL_WARPS)
    wanted = cdiv(THREAD_BYTES, max(1, _bytes_per_load(problem, vector)))
    if problem.body.extra_instructions and wanted == 1:  # a second tile shares the work on the row's values
        (fixed, each), wanted = register_demand(problem, draft.params), 2
        limit = clamp(fixed + wanted * each, LEAN_REGISTER_LIMIT, USUAL_REGISTER_LIMIT)
        draft.choose(
            "register_limit", limit, "the assembler spends all that it gets, and arithmetic needs threads"
        )
    choose_usual_registers(draft)
    geometry, resident = draft.geometry, resident_blocks(draft.device, draft.params)
    tiles_each = geometry.tiles * geometry.max_splits / resident
    loads = min(ceil(tiles_each), wanted, MANY_LOADS)
    is_light = not problem.has_several_inputs and 2 * problem.body.instructions <= LIGHT_INSTRUCTIONS
    if problem.peeled and is_light and all(map(problem.is_peeled_alike, problem.full_size)):
        # Every block also works through the row's two ends.
        rounds = 1 if geometry.max_splits < MANY_LOADS else SHORT_BLOCK_ROUNDS
        loads = clamp(ceil(tiles_each) // rounds, loads, MANY_LOADS)
    splits = min(cdiv(geometry.max_splits, loads), MAX_GRID_Y)
    draft.choose("grid_splits", splits, f"a block takes {counted(loads, 'tile')}, and makes room for another")
    choose_exchange(draft)
    if draft.geometry.steps <= min(loads, most_held_tiles(problem, draft.params)):
        draft.choose("persistent", True, "with no loop, all of a block's loads start at once")
    choose_residency(draft)


def plain_rows(draft: Draft) -> None:
    """A sum, a variance or an argmax along rows. A short row is loaded at once, and a long one streams."""
    _choose_vector(draft)
    problem = draft.problem
    # Where a block has work of its own at each end of a row, several share an SM to cover it.
    has_slow_ends = problem.peeled or writes_elements(problem) or is_costly_plain(problem)
    _choose_tile(draft, most_warps=SMALL_WARPS if has_slow_ends and _has_many_rows(draft) else LARGE_WARPS)
    choose_usual_registers(draft)
    choose_splits_by_model(draft)
    choose_exchange(draft)
    choose_residency(draft)


def normalized_rows(draft: Draft) -> None:
    """A layer norm or a softmax. A block holds a row in its registers, so that memory is read once.

    A row that is too long for that is held by several blocks, in waves, or part of it is read twice.
    """
    _choose_tile(draft, _most_warps_to_normalize(draft, _choose_vector(draft)))
    choose_usual_registers(draft)
    if draft.pins.get("persistent"):  # otherwise waves are one of the model's options
        choose_waves_if_any(draft)
    elif _hides_a_second_read(draft):
        draft.choose("grid_splits", 1, "arithmetic hides a second read, but not the waits of an exchange")
    choose_splits_by_model(draft)
    choose_exchange(draft)
    choose_residency(draft)


def rows_with_a_second_sum(draft: Draft) -> None:
    """A layer norm's backward, whose weight gradient adds up all rows.

    Each block loops over many rows with running sums in its registers, and leaves one partial sum for each
    column. A second launch adds those up, so the fewer blocks, the better.
    """
    problem = draft.problem
    # Loads of single elements take many threads to keep enough bytes in flight.
    needs_threads = _choose_vector(draft) == 1 and _has_many_rows(draft)
    _choose_width(draft, most_warps=LARGE_WARPS if needs_threads or is_plain(problem) else MEDIUM_WARPS)
    narrow = is_narrow(problem, draft.params.vectorize_factor)
    warps = SMALL_WARPS if narrow else MEDIUM_WARPS
    # A tile cannot cross the end of a slab, such as one token's heads. Any further rows would be masked.
    if slab := problem.slab:
        lanes = cdiv(draft.params.tile_width, draft.params.vectorize_factor)
        warps = min(warps, cdiv(ceil_pow2(slab.length) * lanes, WARP_SIZE))
    _choose_warps(draft, shared_by_rows=warps)
    draft.choose("rows_per_thread", 1, "each row that a thread takes would need running sums of its own")

    usual = varied(draft.params, {"register_limit": USUAL_REGISTER_LIMIT})
    holds_a_row = draft.geometry.max_splits <= most_held_tiles(problem, usual)
    one_an_sm = resident_blocks(draft.device, varied(draft.params, _ALL_REGISTERS))
    if holds_a_row and obstacle_to_loading_rows_ahead(draft):
        reason = "with no pipeline, only a second block on the SM can cover the wait for the next rows"
        draft.choose("register_limit", USUAL_REGISTER_LIMIT, reason)
    elif holds_a_row and not fills(draft.geometry.period, one_an_sm):
        reason = f"blocks come in sets of {draft.geometry.period}, and with one on each SM many would be idle"
        draft.choose("register_limit", USUAL_REGISTER_LIMIT, reason)
    else:
        reason = "the fewer blocks an SM holds, the fewer partial sums there are to add up"
        draft.choose("register_limit", MAX_REGISTERS_PER_THREAD, reason)

    if draft.pins.get("persistent", True):  # running sums stay in registers only beside a held row
        choose_waves_if_any(draft)
    choose_splits_by_model(draft)
    choose_exchange(draft)
    choose_residency(draft)


# The steps that these regimes share


def _most_warps_to_normalize(draft: Draft, vector: int) -> int:
    """The block's size matters only for rows of thousands of elements."""
    problem, rows_per_sm = draft.problem, draft.problem.keep_size / draft.device.sm_count
    params = varied(draft.params, {"vectorize_factor": vector, "register_limit": USUAL_REGISTER_LIMIT})
    warps = problem.reduce_size / (most_held_tiles(problem, params) * WARP_SIZE * vector)  # to hold a row
    if warps > LARGE_WARPS and is_narrow(problem, vector) and rows_per_sm > 1:
        return MAX_WARPS_PER_BLOCK  # only so many threads keep enough narrow loads in flight
    if warps > MEDIUM_WARPS:
        # A large block has its SM to itself, which waits while it merges. That pays only if there are SMs to
        # spare, or much to read for each merge.
        is_held = warps <= LARGE_WARPS and (rows_per_sm <= 1 or problem.has_several_inputs)
        return LARGE_WARPS if is_held else MEDIUM_WARPS
    if not is_variance(problem):
        # Two medium blocks share an SM, and one reads while the other merges, or works on a row's ends.
        has_waits = problem.has_several_inputs or problem.peeled
        return MEDIUM_WARPS if has_waits and rows_per_sm > 1 else LARGE_WARPS
    # A variance is slow to merge across warps, so it gets few, unless SMs would then be idle.
    loads = cdiv(problem.reduce_size, SMALL_WARPS * WARP_SIZE * vector)
    return SMALL_WARPS if warps <= SMALL_WARPS and loads < MOST_LOADS and rows_per_sm > 2 else MEDIUM_WARPS


def _hides_a_second_read(draft: Draft) -> bool:
    """Whether many rows take much arithmetic and give only results, as in a Jensen-Shannon divergence."""
    problem = draft.problem
    is_heavy = problem.body.extra_instructions >= LIGHT_INSTRUCTIONS and not writes_elements(problem)
    is_free = draft.pins.keys().isdisjoint({"persistent", "cooperative", "clustered", "reentrant"})
    return is_heavy and is_free and _has_many_rows(draft)


def _has_many_rows(draft: Draft) -> bool:
    return draft.problem.keep_size >= ROWS_FOR_SMALL_BLOCKS * draft.device.sm_count


def _choose_tile(draft: Draft, most_warps: int) -> None:
    _choose_width(draft, most_warps)
    _choose_warps(draft, shared_by_rows=SMALL_WARPS)
    _choose_rows_per_thread(draft)


def _choose_vector(draft: Draft) -> int:
    problem, vector = draft.problem, draft.problem.max_vectorize_factor()
    half, reason = (
        max(1, vector // 2),
        "the widest access that types, alignment, strides and the row length allow",
    )
    if spans_axes(problem, vector) and not spans_axes(problem, half):
        vector, reason = half, "a wider one would span two axes, and each element would need a division"
    elif problem.extents[-1] > vector and any(
        is_a_wide_table(problem, operand, vector) for operand in problem.tiled
    ):
        vector, reason = half, "a wider one would take two loads of a table, each of half-used sectors"
    elif problem.peeled:
        reason = "the widest access for a row's aligned middle"
    return draft.choose("vectorize_factor", vector, reason)


def _choose_width(draft: Draft, most_warps: int) -> None:
    """A row's length over the loads that a thread should have, between a sector or two and a whole block."""
    problem, vector = draft.problem, draft.params.vectorize_factor
    length, wanted = problem.tiled_length(vector), _wanted_loads(draft)
    # On a small input time is latency. Threads then take fewer loads, so that every SM gets a small block.
    available = problem.keep_size * length // vector // (draft.device.sm_count * SMALL_WARPS * WARP_SIZE)
    loads = clamp(available, min(wanted, _fewest_loads(problem)), wanted)

    narrowest, across = _narrowest_width(problem, vector), tile_across(problem, vector)
    widest = draft.pins.get("num_warps", most_warps) * WARP_SIZE * vector
    width = clamp(
        ceil_pow2(cdiv(length, loads)), narrowest, max(narrowest, across.widest) if across else widest
    )
    if (
        width > narrowest
        and length <= max(USUAL_LOADS, wanted) * width
        and _groups_wait_in_waves(draft, width)
    ):
        width, reason = width // 2, "a narrow tile has more rows, so that a group spans fewer blocks"
    elif width * loads >= length:
        reason = f"a row takes each of its threads {counted(cdiv(length, width), 'load')}"
    elif across:
        reason = "the widest that leaves a tile several rows, which a transposed operand needs"
    else:
        reason = f"long rows: a whole block of {most_warps} warps reads along one"
    draft.choose("tile_width", width, reason)
    draft.choose("row_fold", 1, "only outer reductions fold rows")


def _wanted_loads(draft: Draft) -> int:
    problem, vector = draft.problem, draft.params.vectorize_factor
    if problem.sums_across:  # each load has running sums of its own
        held = most_held_tiles(problem, varied(draft.params, _ALL_REGISTERS))
        if vector == 1 and MANY_LOADS < cdiv(problem.reduce_size, WARP_SIZE) <= SUMMING_LOADS:
            return min(held, SUMMING_LOADS)  # which keep a row in one warp
        # The block has its SM to itself, so each entrance needs enough bytes to cover its merge.
        has_few_bytes = is_narrow(problem, vector) or not problem.has_several_inputs
        return min(held, MANY_LOADS if has_few_bytes else FEW_LOADS)
    if is_narrow(problem, vector):  # to keep as many bytes in flight as wide loads do
        return MOST_LOADS if is_plain(problem) and not problem.is_elementwise else MANY_LOADS
    # Merging two lanes of a variance, a log-sum-exp or a top-k takes longer than several loads do.
    if is_costly_plain(problem) or _has_large_state(problem):
        return MOST_LOADS
    if has_weights_along_rows(problem):  # a short row stays in one warp, which needs no barrier
        return clamp(cdiv(problem.reduce_size, WARP_SIZE * vector), USUAL_LOADS, MANY_LOADS)
    # A softmax has no statistics to store or weights to load, which more loads would spread out.
    return FEW_LOADS if problem.operands == problem.full_size else USUAL_LOADS


def _fewest_loads(problem: Problem) -> int:
    """However small the input. A sum's further loads are quicker than the shuffles that they spare."""
    if problem.is_elementwise:
        return 2
    return USUAL_LOADS if is_plain(problem) and not _has_large_state(problem) else 1


def _has_large_state(problem: Problem) -> bool:
    """As a top-k has."""
    return problem.state_size * problem.accumulator_itemsize > 2 * MAX_ACCESS_BYTES


def _narrowest_width(problem: Problem, vector: int) -> int:
    """Two sectors, or one for a plain reduction. Narrow loads leave it to the L1 to keep a sector's rest."""
    length, sector = problem.reduce_size, SECTOR_BYTES // problem.itemsize
    if is_narrow(problem, vector):
        return clamp(floor_pow2(length) // 2, vector, FEWEST_NARROW_LANES * vector)
    return max(
        vector, min(floor_pow2(length), sector) if is_plain(problem) else min(ceil_pow2(length), 2 * sector)
    )


def _groups_wait_in_waves(draft: Draft, width: int) -> bool:
    """Whether a group of rows would span several small blocks, and the card could not hold them all."""
    problem, lanes = draft.problem, width // draft.params.vectorize_factor
    if problem.group_size == 1 or is_plain(problem):
        return False
    whole = is_pow2(problem.group_size) and problem.group_size * lanes <= SMALL_WARPS * WARP_SIZE
    return not whole and problem.keep_size * lanes > draft.device.sm_count * LARGE_WARPS * WARP_SIZE


def _choose_warps(draft: Draft, shared_by_rows: int) -> None:
    """As many as one row takes. Short rows share a block of up to `shared_by_rows` warps."""
    problem, lanes = draft.problem, cdiv(draft.params.tile_width, draft.params.vectorize_factor)
    if across := tile_across(problem, draft.params.vectorize_factor):
        warps = clamp(lanes * across.rows // WARP_SIZE, SMALL_WARPS, LARGE_WARPS)
        reason = "a transposed operand needs a tile of several rows, for whole sectors"
    else:
        warps_per_sm = floor_pow2(problem.keep_size * lanes // (draft.device.sm_count * WARP_SIZE))
        warps = max(cdiv(lanes, WARP_SIZE), min(warps_per_sm, shared_by_rows))
        reason = "several rows share a block, as far as that leaves a block for every SM"
        if warps * WARP_SIZE == lanes:
            reason = "as many as span the tile, which is one row tall"
    draft.choose("num_warps", warps, reason)


def _choose_rows_per_thread(draft: Draft) -> None:
    problem, device, p = draft.problem, draft.device, draft.params
    loads = cdiv(problem.reduce_size, p.tile_width)
    # Each row merges its lanes by itself, and several narrow loads leave few issue slots for that.
    is_crowded = loads > 1 and is_narrow(problem, p.vectorize_factor)
    wanted = 1 if is_crowded else THREAD_BYTES // max(1, loads * _bytes_per_load(problem, p.vectorize_factor))
    threads = problem.keep_size * p.tile_width // p.vectorize_factor
    available = cdiv(threads, device.sm_count * device.max_threads_per_sm)
    rows = floor_pow2(min(wanted, available))
    reason = f"very short rows: a thread takes {rows}, to keep enough bytes in flight"
    if rows == 1:
        reason = (
            "with more, threads would not fill the card" if wanted > 1 else "one gives a thread enough to do"
        )
    draft.choose("rows_per_thread", rows, reason)


def _bytes_per_load(problem: Problem, vector: int) -> int:
    """What a thread loads in one step, of all inputs together."""
    return vector * problem.input_bytes // problem.elements
