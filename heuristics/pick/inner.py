"""The regimes of an inner reduction, in which each row gives one result.

A tile is `tile_width` elements of one row or of several. A block steps along its rows, a tile at a time,
and each thread loads one vector in each step. So a narrower tile means more loads for each thread.
"""

from heuristics.arithmetic import cdiv, ceil_pow2, clamp, floor_pow2, is_pow2
from heuristics.device import (
    MAX_ACCESS_BYTES,
    MAX_CLUSTER_BLOCKS,
    MAX_GRID_Y,
    MAX_REGISTERS_PER_THREAD,
    MAX_WARPS_PER_BLOCK,
    SECTOR_BYTES,
    WARP_SIZE,
)
from heuristics.display import counted
from heuristics.model.resources import can_pipeline, resident_blocks
from heuristics.params import varied
from heuristics.pick.clusters import WAVE_LOADS
from heuristics.pick.draft import Draft
from heuristics.pick.exchange import choose_exchange
from heuristics.pick.facts import (
    LARGE_WARPS,
    MEDIUM_BLOCKS_PER_SM,
    MEDIUM_WARPS,
    SMALL_WARPS,
    USUAL_REGISTER_LIMIT,
    finds_an_index,
    has_weights_along_rows,
    is_costly_plain,
    is_narrow,
    is_plain,
    is_variance,
    tile_across,
    writes_elements,
)
from heuristics.pick.outer_tile import LEAST_FILL, fills
from heuristics.pick.residency import (
    choose_persistent,
    choose_pipeline,
    choose_residency,
    choose_shared_tiles,
    choose_usual_registers,
    hold_all_tiles,
    most_held_tiles,
)
from heuristics.pick.splits import choose_splits_by_model, choose_waves_if_any
from heuristics.problem import Problem
from heuristics.problem.body import LIGHT_INSTRUCTIONS

# These are counts of a thread's loads in one row. A thread adds up its own loads, which is quick. Then the
# row's lanes merge by shuffles, which is slow. So more loads, and fewer lanes, are better up to a point.

# Even on a tiny input, a plain reduction's second load is quicker than the shuffle that it spares.
FEWEST_PLAIN_LOADS = 2
# With a second sum each load has running sums of its own, and more would leave an SM too few threads.
SECOND_SUM_LOADS = 3
# Enough that the shuffles are a small part of a thread's work.
USUAL_LOADS = 4
# As many as a thread keeps in flight at once.
MANY_LOADS = 8
# Two such batches are still quicker than a barrier between two warps that share a row.
MOST_LOADS = 16

# A full SM has 2,048 threads. With this much each, they cover DRAM latency, and a block outlasts its start.
THREAD_BYTES = 2 * MAX_ACCESS_BYTES
# A block that holds this much of a row reads the rest again from L2, which is quicker than an exchange.
HELD_SHARE = 0.6
# An SM holds four to eight small blocks, and must have rows for all of them.
ROWS_FOR_SMALL_BLOCKS = 8
# Half of the usual, so that an SM holds 32 warps.
LEAN_REGISTER_LIMIT = 64
_ALL_REGISTERS = {"register_limit": MAX_REGISTERS_PER_THREAD}


def elementwise_rows(draft: Draft) -> None:
    """Rows with nothing to reduce, as in cross-entropy's backward. Each block does one batch of loads.

    Blocks start in order, so the card then moves through memory as one stream. Long blocks would each
    have a stream of their own, and the last of them would leave most SMs idle.
    """
    _choose_vector(draft)
    _choose_tile(draft, most_warps=SMALL_WARPS)
    choose_usual_registers(draft)
    geometry, resident = draft.geometry, resident_blocks(draft.device, draft.params)
    wanted = cdiv(THREAD_BYTES, max(1, _bytes_per_load(draft.problem, draft.params.vectorize_factor)))
    problem = draft.problem
    is_light = len(problem.loaded_itemsizes) == 1 and 2 * problem.body.instructions <= LIGHT_INSTRUCTIONS
    if problem.peeled and is_light and all(map(problem.is_peeled_alike, problem.full_size)):
        wanted = MANY_LOADS  # every block also works through the row's two ends
    loads = clamp(cdiv(geometry.tiles * geometry.max_splits, resident), 1, min(wanted, MANY_LOADS))
    splits = min(cdiv(geometry.max_splits, loads), MAX_GRID_Y)
    draft.choose("grid_splits", splits, f"a block takes {counted(loads, 'tile')}, and makes room for another")
    choose_exchange(draft)
    if draft.geometry.steps <= min(loads, most_held_tiles(draft.problem, draft.params)):
        draft.choose("persistent", True, "with no loop, all of a block's loads start at once")
    choose_residency(draft)


def plain_rows(draft: Draft) -> None:
    """A sum, a variance or an argmax along rows. Nothing is worth keeping, so it only streams."""
    _choose_vector(draft)
    problem = draft.problem
    # Where a block has work of its own at each end of a row, several share an SM to cover it.
    has_slow_ends = problem.peeled or writes_elements(problem) or is_costly_plain(problem)
    many_rows = problem.keep_size >= ROWS_FOR_SMALL_BLOCKS * draft.device.sm_count
    _choose_tile(draft, most_warps=SMALL_WARPS if has_slow_ends and many_rows else LARGE_WARPS)
    choose_usual_registers(draft)
    choose_splits_by_model(draft)
    choose_exchange(draft)
    choose_residency(draft)


def rows_on_chip(draft: Draft) -> None:
    """A layer norm or a softmax whose rows fit in a block's registers, so that memory is read once."""
    problem, vector = draft.problem, _choose_vector(draft)
    # The block's size matters only for rows of thousands of elements. A variance is slow to merge across
    # warps, so it gets medium blocks, two to an SM, even if one then cannot hold all of its row.
    # The exception is a row that needs a large block, and would have an SM to itself anyway.
    needs_large_block = problem.reduce_size > longest_row_held(draft, vector, MEDIUM_WARPS)
    has_its_own_sm = problem.keep_size <= draft.device.sm_count
    medium = is_variance(problem) and not (needs_large_block and has_its_own_sm)
    # Several inputs with many loads a thread also get medium blocks: one reads while the other merges.
    inputs = len(problem.loaded_itemsizes)
    many_loads = inputs * cdiv(problem.reduce_size, LARGE_WARPS * WARP_SIZE * vector) > USUAL_LOADS
    medium |= inputs > 1 and many_loads and not (needs_large_block or has_its_own_sm)

    most_warps = MEDIUM_WARPS if medium else LARGE_WARPS
    _choose_tile(draft, SMALL_WARPS if _suits_small_blocks(draft, vector) else most_warps)
    choose_usual_registers(draft)
    _choose_splits(draft)
    choose_exchange(draft)
    if is_variance(problem) and not medium and draft.geometry.steps > MANY_LOADS:
        reason = "a held variance takes two passes, which no other block on the SM would hide"
        draft.choose("persistent", False, reason)
    choose_residency(draft)


def long_rows(draft: Draft) -> None:
    """Rows that no block can hold. Several blocks hold one, in waves, or part of it is read twice."""
    problem, vector = draft.problem, _choose_vector(draft)
    mostly_held = HELD_SHARE * problem.reduce_size <= longest_row_held(draft, vector, LARGE_WARPS)
    # Large blocks run one to an SM, so a last round with few rows would leave most SMs idle.
    rows, sms = problem.keep_size, draft.device.sm_count
    one_block_a_row = mostly_held and rows >= 2 * LEAST_FILL * sms

    # Blocks that share a row wait for each other, so two share an SM, and one loads while the other waits.
    _choose_tile(draft, most_warps=LARGE_WARPS if one_block_a_row else MEDIUM_WARPS)
    choose_usual_registers(draft)
    if hides_a_second_read(draft):
        draft.choose("grid_splits", 1, "arithmetic hides a second read, but not the waits of an exchange")
    else:
        _choose_splits(draft)
    choose_exchange(draft)
    choose_residency(draft)


def hides_a_second_read(draft: Draft) -> bool:
    """Whether many rows take much arithmetic and give only results, as in a Jensen-Shannon divergence."""
    problem = draft.problem
    is_heavy = problem.body.extra_instructions >= LIGHT_INSTRUCTIONS and not writes_elements(problem)
    is_free = draft.pins.keys().isdisjoint(
        {"grid_splits", "persistent", "cooperative", "clustered", "reentrant"}
    )
    return is_heavy and is_free and problem.keep_size >= ROWS_FOR_SMALL_BLOCKS * draft.device.sm_count


def clustered_rows(draft: Draft) -> None:
    """Many long rows. A cluster holds one at a time, and copies the next while it works on this one."""
    problem, vector = draft.problem, _choose_vector(draft)
    inputs = len(problem.loaded_itemsizes)
    loads = cdiv(inputs * problem.reduce_size, vector * MAX_CLUSTER_BLOCKS * MEDIUM_WARPS * WARP_SIZE)
    medium = loads <= WAVE_LOADS
    _choose_tile(draft, most_warps=MEDIUM_WARPS if medium else LARGE_WARPS)
    choose_usual_registers(draft)
    splits = clamp(ceil_pow2(cdiv(inputs * draft.geometry.max_splits, WAVE_LOADS)), 2, MAX_CLUSTER_BLOCKS)
    draft.choose("grid_splits", splits, "the smallest cluster that reads a row in one batch of loads")
    choose_exchange(draft)
    choose_residency(draft)


def long_narrow_rows(draft: Draft) -> None:
    """Long rows of an odd width. A narrow load takes a whole register, so holding them gains little."""
    _choose_vector(draft)
    _choose_tile(draft, most_warps=MAX_WARPS_PER_BLOCK)
    choose_usual_registers(draft)
    _choose_splits(draft)
    choose_exchange(draft)
    if choose_persistent(draft):
        hold_all_tiles(draft)
    else:
        draft.choose("unroll_factor", USUAL_LOADS, "few registers a thread, so that an SM is full of threads")
        draft.choose("cached_tiles", 0, "a narrow vector wastes most of a register")
        choose_pipeline(draft)
        choose_shared_tiles(draft)


def rows_with_a_second_sum(draft: Draft) -> None:
    """A layer norm's backward, whose weight gradient adds up all rows.

    Each block loops over many rows with running sums in its registers, and leaves one partial sum for each
    column. A second launch adds those up, so the fewer blocks, the better.
    """
    problem = draft.problem
    _choose_vector(draft)
    _choose_width(draft, most_warps=LARGE_WARPS if is_plain(problem) else MEDIUM_WARPS)
    narrow = is_narrow(problem, draft.params.vectorize_factor)
    _choose_warps(draft, shared_by_rows=SMALL_WARPS if narrow else MEDIUM_WARPS)
    draft.choose("rows_per_thread", 1, "each row that a thread takes would need running sums of its own")

    holds_a_row = draft.geometry.max_splits <= most_held_tiles(problem, draft.params)
    lean = varied(draft.params, {"register_limit": LEAN_REGISTER_LIMIT})
    roomy = varied(draft.params, _ALL_REGISTERS)
    if narrow and draft.geometry.max_splits <= most_held_tiles(problem, lean):
        draft.choose(
            "register_limit", LEAN_REGISTER_LIMIT, "narrow loads need many threads to keep enough in flight"
        )
    elif holds_a_row and not can_pipeline(problem, draft.device, draft.params):
        reason = "with no pipeline, only a second block on the SM can cover the wait for the next rows"
        draft.choose("register_limit", USUAL_REGISTER_LIMIT, reason)
    elif holds_a_row and not fills(draft.geometry.period, resident_blocks(draft.device, roomy)):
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


def longest_row_held(draft: Draft, vector: int, warps: int) -> int:
    """The elements that a block of this size can keep in its registers."""
    params = varied(draft.params, {"vectorize_factor": vector, "register_limit": USUAL_REGISTER_LIMIT})
    return most_held_tiles(draft.problem, params) * warps * WARP_SIZE * vector


def _choose_tile(draft: Draft, most_warps: int) -> None:
    _choose_width(draft, most_warps)
    _choose_warps(draft, shared_by_rows=SMALL_WARPS)
    _choose_rows_per_thread(draft)


def _choose_vector(draft: Draft) -> int:
    reason = "the widest access that types, alignment, strides and the row length allow"
    if draft.problem.peeled:
        reason = "the widest access for a row's aligned middle"
    return draft.choose("vectorize_factor", draft.problem.max_vectorize_factor(), reason)


def _choose_width(draft: Draft, most_warps: int) -> None:
    """A row's length over the loads that a thread should have, between a sector or two and a whole block."""
    problem, vector = draft.problem, draft.params.vectorize_factor
    length, wanted = problem.tiled_length(vector), _wanted_loads(problem, vector)
    if problem.sums_across:
        wanted = min(wanted, most_held_tiles(problem, varied(draft.params, _ALL_REGISTERS)))
    # On a small input time is latency. Threads then take fewer loads, so that every SM gets a small block.
    available = problem.keep_size * length // vector // (draft.device.sm_count * SMALL_WARPS * WARP_SIZE)
    loads = clamp(available, FEWEST_PLAIN_LOADS if is_plain(problem) else 1, wanted)

    narrowest, across = _narrowest_width(draft), tile_across(problem, vector)
    widest = draft.pins.get("num_warps", most_warps) * WARP_SIZE * vector
    widest = max(narrowest, across.widest) if across else widest
    width = clamp(ceil_pow2(cdiv(length, loads)), narrowest, widest)
    if width > narrowest and loads == wanted and _fits_one_warp(problem, width, vector):
        width, reason = width // 2, "a row stays within one warp, whose lanes merge with no barrier"
    elif width * loads < length and across:
        reason = "the widest that leaves a tile several rows, which a transposed operand needs"
    elif width * loads < length:
        reason = "long rows: a whole block reads along one"
    else:
        reason = f"a row takes each of its threads {counted(cdiv(length, width), 'load')}"
    if width > narrowest and _suits_half_a_warp(draft, width):
        width, reason = width // 2, "half a warp a row: the rows still fill the card, with fewer slow merges"
    if width > narrowest and length <= USUAL_LOADS * width and _groups_wait_in_waves(draft, width):
        width, reason = width // 2, "a narrow tile has more rows, so that a group spans fewer blocks"
    draft.choose("tile_width", width, reason)
    draft.choose("row_fold", 1, "only outer reductions fold rows")


def _wanted_loads(problem: Problem, vector: int) -> int:
    if is_narrow(problem, vector):  # to keep as many bytes in flight as wide loads do
        return MANY_LOADS
    if problem.state_size * problem.accumulator_itemsize > 2 * MAX_ACCESS_BYTES:
        return MOST_LOADS  # as for a top-k: merging two lanes takes longer than several loads do
    if is_costly_plain(problem):  # fewer lanes, so fewer of its slow merges
        return MANY_LOADS
    if problem.sums_across:
        # One input and one sum leave registers for more rows in a tile, which then share their merges' waits.
        is_lean = len(problem.loaded_itemsizes) == len(problem.summed) == 1 and not is_plain(problem)
        spans_warps = problem.reduce_size >= MANY_LOADS * WARP_SIZE * vector
        return MANY_LOADS if is_lean and spans_warps else SECOND_SUM_LOADS
    if has_weights_along_rows(problem):  # as many as keep a row in one warp, which needs no barrier
        return clamp(cdiv(problem.reduce_size, WARP_SIZE * vector), USUAL_LOADS, MANY_LOADS)
    if not is_plain(problem) and problem.operands == problem.full_size:
        # A softmax has no statistics to store or weights to load, which more loads would spread out.
        return cdiv(THREAD_BYTES, _bytes_per_load(problem, vector))
    return USUAL_LOADS


def _narrowest_width(draft: Draft) -> int:
    """Whole sectors, unless rows are so short that they share their sectors anyway."""
    problem, device, vector = draft.problem, draft.device, draft.params.vectorize_factor
    length, narrow = problem.reduce_size, is_narrow(problem, vector)
    if narrow and problem.sums_across:  # a block's rows follow each other, so they share their sectors
        return vector
    if not is_plain(problem):
        sectors = 1 if narrow else 2
        return max(vector, min(ceil_pow2(length), sectors * SECTOR_BYTES // problem.itemsize))
    width = floor_pow2(length)
    threads = problem.keep_size * width / vector
    if narrow and width < length and threads > device.sm_count * device.max_threads_per_sm:
        width //= 2  # more threads than the card holds would only wait for their turn
    return max(vector, min(width, SECTOR_BYTES // problem.itemsize))


def _fits_one_warp(problem: Problem, width: int, vector: int) -> bool:
    """Whether a costly reduction that would take two warps a row can do with one, and twice the loads."""
    if not is_costly_plain(problem) or width != 2 * WARP_SIZE * vector:
        return False
    loads = cdiv(problem.reduce_size, WARP_SIZE * vector)
    # With the most, an argmax would need a pipeline to keep its loads in flight.
    return loads < MOST_LOADS if finds_an_index(problem) else loads <= MOST_LOADS


def _suits_half_a_warp(draft: Draft, width: int) -> bool:
    """Whether a variance or a log-sum-exp that would take one warp a row has rows enough for half of one."""
    problem, lanes = draft.problem, WARP_SIZE // 2
    if not is_costly_plain(problem) or finds_an_index(problem):
        return False
    threads = draft.device.sm_count * LARGE_WARPS * WARP_SIZE
    return width == WARP_SIZE * draft.params.vectorize_factor and problem.keep_size * lanes >= threads


def _groups_wait_in_waves(draft: Draft, width: int) -> bool:
    """Whether a group of rows would span several small blocks, and the card could not hold them all."""
    problem, lanes = draft.problem, width // draft.params.vectorize_factor
    # Heavy arithmetic needs the threads more than it needs fewer waves.
    if problem.group_size == 1 or is_plain(problem) or problem.body.extra_instructions:
        return False
    whole = is_pow2(problem.group_size) and problem.group_size * lanes <= SMALL_WARPS * WARP_SIZE
    return not whole and problem.keep_size * lanes > draft.device.sm_count * LARGE_WARPS * WARP_SIZE


def _suits_small_blocks(draft: Draft, vector: int) -> bool:
    """Whether a variance's rows outnumber the medium blocks that run at once, and small ones hold them."""
    problem = draft.problem
    queued = problem.keep_size > MEDIUM_BLOCKS_PER_SM * draft.device.sm_count
    loads = cdiv(problem.reduce_size, SMALL_WARPS * WARP_SIZE * vector)
    held = problem.reduce_size <= longest_row_held(draft, vector, SMALL_WARPS)
    return is_variance(problem) and queued and held and loads < MOST_LOADS


def _choose_warps(draft: Draft, shared_by_rows: int) -> None:
    """As many as one row takes. Short rows share a block of up to `shared_by_rows` warps."""
    lanes = draft.params.tile_width // draft.params.vectorize_factor
    if across := tile_across(draft.problem, draft.params.vectorize_factor):
        warps = clamp(lanes * across.rows // WARP_SIZE, SMALL_WARPS, LARGE_WARPS)
        draft.choose(
            "num_warps", warps, "a transposed operand needs a tile of several rows, for whole sectors"
        )
        return
    fills_a_block = draft.problem.group_size * lanes == MEDIUM_WARPS * WARP_SIZE
    if fills_a_block and _groups_wait_in_waves(draft, 2 * draft.params.tile_width):
        draft.choose("num_warps", MEDIUM_WARPS, "as many as make a tile one whole group tall")
        return
    if lanes >= shared_by_rows * WARP_SIZE:
        draft.choose("num_warps", lanes // WARP_SIZE, "as many as span the tile, which is one row tall")
        return
    warps_per_sm = floor_pow2(draft.problem.keep_size * lanes // (draft.device.sm_count * WARP_SIZE))
    warps = clamp(warps_per_sm, cdiv(lanes, WARP_SIZE), shared_by_rows)
    reason = "several rows share a block, as far as that leaves a block for every SM"
    if warps * WARP_SIZE == lanes:
        reason = "rows are too few to share blocks and still leave one for every SM"
    draft.choose("num_warps", warps, reason)


def _choose_rows_per_thread(draft: Draft) -> None:
    problem, device, p = draft.problem, draft.device, draft.params
    loads = cdiv(problem.reduce_size, p.tile_width)
    wanted = THREAD_BYTES // (loads * _bytes_per_load(problem, p.vectorize_factor))
    threads = problem.keep_size * p.tile_width // p.vectorize_factor
    available = threads // (device.sm_count * device.max_threads_per_sm)
    rows = floor_pow2(min(wanted, available))
    # Each row merges its lanes by itself, and narrow loads leave few issue slots for that.
    most_loads = 1 if is_narrow(problem, p.vectorize_factor) else USUAL_LOADS
    if rows > 1 and loads <= most_loads:
        reason = f"very short rows: a thread takes {rows}, to keep enough bytes in flight"
        draft.choose("rows_per_thread", rows, reason)
    elif wanted > 1 and loads <= most_loads:
        draft.choose("rows_per_thread", 1, "with several rows a thread, threads would not fill the card")
    else:
        draft.choose("rows_per_thread", 1, "one row gives a thread enough to do")


def _choose_splits(draft: Draft) -> None:
    if draft.pins.get("persistent"):  # otherwise waves are one of the model's options
        choose_waves_if_any(draft)
    choose_splits_by_model(draft)


def _bytes_per_load(problem: Problem, vector: int) -> int:
    """What a thread loads in one step, of all inputs together."""
    return vector * problem.input_bytes // (problem.keep_size * problem.reduce_size)
