"""Which of a block's tiles stay on chip between passes, and how the rest stream through."""

from bisect import bisect

from heuristics.arithmetic import cdiv, ceil_pow2, clamp, floor_pow2
from heuristics.device import KIB
from heuristics.display import counted
from heuristics.model.geometry import Geometry
from heuristics.model.legality import MAX_STAGES
from heuristics.model.resources import (
    REGISTER_BYTES,
    can_copy,
    can_pipeline,
    prefetches,
    resident_blocks,
    shared_bytes,
    slot_bytes,
    tile_registers,
    tile_room,
)
from heuristics.model.sectors import row_axis
from heuristics.params import ReductionParams
from heuristics.pick.draft import Draft
from heuristics.pick.facts import (
    USUAL_REGISTER_LIMIT,
    finds_an_index,
    fits_on_chip,
    halving_masks_less,
    is_costly_plain,
    is_narrow,
    is_plain,
    is_widest,
    writes_elements,
)
from heuristics.problem import Problem
from heuristics.problem.operand import Operand

# Held tiles come in these counts, so that few kernels serve every size. More take too long to compile.
TILE_COUNTS = (1, 2, 4, 6, 8, 12, 16, 20, 24, 32)
# Whole rows have more, since common widths such as 768, 1280 and 197 are three, five and seven tiles.
ROW_TILE_COUNTS = tuple(sorted({*TILE_COUNTS, 3, 5, 7, 10, 13}))
# An input that nearly fits on chip gains from a few more, which the registers hold with none to spare.
MOST_CACHED = 36
# What an SM must have in flight to cover DRAM latency at its share of the bandwidth.
IN_FLIGHT_BYTES = 64 * KIB
MOST_UNROLLED = 8

# A pipeline copies tiles into shared memory ahead of their use. It gains only once most reads miss the L2.
PIPELINED_L2S = 2
PIPELINE_STAGES = 4
PIPELINED_UNROLL = 2
# Enough to repay filling and draining it.
FEWEST_PIPELINED_STEPS = 2 * PIPELINE_STAGES * PIPELINED_UNROLL
# Blocks that all start together also pause together between batches of loads. Beyond this many tiles a block,
# those pauses cost more than a pipeline, whatever the input's size.
MOST_STEPS_IN_BATCHES = 4 * MOST_UNROLLED
# A block with running sums has its SM to itself, so it loads this much ahead, and at least two entrances.
AHEAD_BYTES = 48 * KIB
# A pipeline, and polling for several partials at once, take this many tiles' registers. Caching more spills.
PIPELINE_TILES = 5
POLLING_TILES = 2
# The results of a thread's many columns leave room for this many tiles in 255 registers.
MOST_HELD_BESIDE_MANY_COLUMNS = 16
# Register estimates were read from kernels for this architecture. On others, a block that polls needs a few
# more, so it gives up this share of its tiles. One that also merges groups gives up twice that.
ESTIMATED_CAPABILITY, SPARED_SHARE = (9, 0), 1 / 8
# Each column that a thread finishes takes registers. On other architectures, a thread with four or more
# spills unless it caches two tiles fewer.
SEVERAL_COLUMNS, SPARED_BESIDE_COLUMNS = 4, 2
# Up to this share of the L2, what is read twice mostly hits there, and shared memory only adds a step.
REREAD_L2_SHARE = 0.45
# Loads in flight land in the L1, which has only what shared memory leaves. Shared tiles leave it this share.
L1_SHARE = 0.25

_NO_COPIES = "a pipeline needs asynchronous copies, which this card or so narrow a load lacks"
_SHARED_INPUT = "a tile's rows share an input, and copies skip the L1, so they would queue for it in the L2"


def choose_usual_registers(draft: Draft) -> None:
    most = draft.device.registers_per_sm // draft.geometry.threads
    if most < USUAL_REGISTER_LIMIT:
        draft.choose("register_limit", most, "all that an SM has for a block of this size")
    else:
        reason = "room for tiles and state, with enough threads left to hide latency"
        draft.choose("register_limit", USUAL_REGISTER_LIMIT, reason)


def choose_residency(draft: Draft) -> None:
    """Settles `persistent`, `unroll_factor`, `cached_tiles`, `num_stages` and `shared_tiles`."""
    if choose_persistent(draft):
        hold_all_tiles(draft)
    else:
        _stream_tiles(draft)


def choose_persistent(draft: Draft) -> bool:
    if is_plain(draft.problem):
        return draft.choose("persistent", False, "a plain reduction reads its data once")
    if draft.geometry.exchange == "launches":
        return draft.choose("persistent", False, "registers do not outlive a launch")
    if draft.params.shared_tiles:  # by a pin
        return draft.choose("persistent", False, "some tiles stay in shared memory")
    steps, most = draft.geometry.steps, _most_held(draft)
    if steps > most:
        return draft.choose("persistent", False, f"a block has {steps} tiles, and its registers hold {most}")
    return draft.choose(
        "persistent", True, f"registers hold a block's {counted(steps, 'tile')} between passes"
    )


def hold_all_tiles(draft: Draft) -> None:
    problem, geometry, p = draft.problem, draft.geometry, draft.params
    count = next((count for count in _tile_counts(problem) if count >= geometry.steps), geometry.steps)
    count = min(count, max(geometry.steps, _most_held(draft)))
    rounded = ", rounded up so that sizes share kernels" * (count > geometry.steps)
    draft.choose("unroll_factor", count, f"the block's {counted(geometry.steps, 'tile')}{rounded}")
    draft.choose("cached_tiles", 0, "nothing is read twice")

    may_load_ahead = not p.cooperative and can_pipeline(problem, draft.device, p)
    if problem.sums_across and problem.fastest_dim and _shares_new_inputs_in_each_entrance(draft):
        draft.choose("num_stages", 1, _SHARED_INPUT)
    elif problem.sums_across and p.entrances >= PIPELINE_STAGES and may_load_ahead:
        entrance_bytes = max(1, problem.input_bytes // geometry.tiles // p.grid_splits)
        ahead = clamp(cdiv(AHEAD_BYTES, entrance_bytes), 2, MAX_STAGES - 1)
        stages = min(1 + ahead, p.entrances - 1)
        if not problem.fastest_dim:  # several blocks share the SM, and its shared memory
            stages = min(stages, 3)
        while stages > 1 and _spare_shared_bytes(draft, draft.geometry.varied(num_stages=stages)) < 0:
            stages -= 1
        draft.choose("num_stages", stages, "the next rows load while these are reduced")
    elif (
        problem.sums_across
        and p.entrances >= PIPELINE_STAGES
        and prefetches(problem, p)
        and not p.cooperative
    ):
        draft.choose("num_stages", 2, "the next rows are fetched into L2 while these are reduced")
    elif p.entrances > 1 and p.cooperative:
        _choose_loading_ahead(draft)
    elif p.entrances > 1:
        reason = "where blocks never wait, loading ahead pays only in a long loop with a second sum"
        draft.choose("num_stages", 1, reason if may_load_ahead else _NO_COPIES)
    else:
        draft.choose("num_stages", 1, "there is no loop to pipeline")
    draft.choose("shared_tiles", 0, "registers hold every tile")


def _choose_loading_ahead(draft: Draft) -> None:
    """A wave loads, merges, waits and writes in turn, and memory is idle while it merges and waits."""
    if obstacle := _obstacle_to_copies(draft):
        draft.choose("num_stages", 1, obstacle)
    elif _spare_shared_bytes(draft, draft.geometry.varied(num_stages=2)) < 0:
        draft.choose("num_stages", 1, "shared memory has no room for the next wave")
    else:
        draft.choose("num_stages", 2, "the next wave is copied into shared memory while this one waits")


def choose_shared_tiles(draft: Draft) -> None:
    """For a block that is not persistent. Shared memory takes what its registers and its pipeline leave."""
    left, count = draft.geometry.steps - draft.params.cached_tiles, _shareable_tiles(draft, draft.geometry)
    if obstacle := _obstacle_to_shared_tiles(draft):
        draft.choose("shared_tiles", 0, obstacle)
    elif _l2_holds_the_rest(draft, draft.geometry):
        draft.choose("shared_tiles", 0, "the L2 holds all that is read twice")
    elif count == 0:
        draft.choose("shared_tiles", 0, "shared memory has no room for a tile")
    elif count == left:
        reason = f"shared memory holds the other {counted(left, 'tile')}, so nothing is read twice"
        draft.choose("shared_tiles", count, reason)
    else:
        draft.choose("shared_tiles", count, f"shared memory holds {count} of the other {left} tiles")


def _obstacle_to_copies(draft: Draft) -> str | None:
    problem, p = draft.problem, draft.params
    if not can_copy(problem, draft.device, p) or is_narrow(problem, p.vectorize_factor):
        return "this card, or these inputs, have no wide asynchronous copies into shared memory"
    if problem.kept_itemsizes != problem.loaded_itemsizes:
        return "shared memory would hold the inputs, and later passes start from something made of them"
    return None


def _obstacle_to_shared_tiles(draft: Draft) -> str | None:
    if is_plain(draft.problem):
        return "nothing is read twice"
    if draft.geometry.exchange == "launches":
        return "each pass is its own launch"
    if draft.problem.sums_across:
        return "a tile's running sums need registers"
    return _obstacle_to_copies(draft)


def _shareable_tiles(draft: Draft, geometry: Geometry) -> int:
    if "shared_tiles" in draft.pins or _obstacle_to_shared_tiles(draft):
        return draft.params.shared_tiles
    if _l2_holds_the_rest(draft, geometry):
        return 0
    p = geometry.params
    # A pipeline's copies go to shared memory instead, and `_crowds_l1` decides that for the widest loads.
    needs_l1 = p.num_stages == 1 and not is_widest(draft.problem, p.vectorize_factor)
    room = _spare_shared_bytes(draft, geometry, L1_SHARE if needs_l1 else 0) // slot_bytes(geometry)
    return max(0, min(room, geometry.streamed_steps))


def _l2_holds_the_rest(draft: Draft, geometry: Geometry) -> bool:
    """Then shared tiles would save no DRAM traffic, and would take the L1's memory."""
    device = draft.device
    blocks = min(geometry.blocks, resident_blocks(device, geometry.params))
    streamed = blocks * geometry.streamed_steps * slot_bytes(geometry)
    return streamed <= REREAD_L2_SHARE * device.l2_bytes


def _spare_shared_bytes(draft: Draft, geometry: Geometry, left_to_l1: float = 0) -> int:
    """What a block can take and still leave room for all the others that its SM would run."""
    device = draft.device
    blocks = cdiv(min(geometry.blocks, resident_blocks(device, geometry.params)), device.sm_count)
    return int(device.shared_memory_per_sm * (1 - left_to_l1)) // blocks - shared_bytes(geometry)


def _stream_tiles(draft: Draft) -> None:
    pipelined = _wants_pipeline(draft)
    cached = 0 if is_plain(draft.problem) else _cacheable_tiles(draft, pipelined)
    if pipelined:
        draft.choose("unroll_factor", *_tiles_in_a_stage(draft))
    else:
        draft.choose("unroll_factor", *_loads_in_flight(draft, cached))

    if is_plain(draft.problem):
        draft.choose("cached_tiles", 0, "nothing is read twice")
    elif draft.geometry.exchange == "launches":
        draft.choose("cached_tiles", 0, "each pass is its own launch")
    else:
        reason = f"{cached} of a block's {draft.geometry.steps} tiles stay in registers and are read once"
        draft.choose("cached_tiles", cached, reason)
    choose_pipeline(draft)
    choose_shared_tiles(draft)


def choose_pipeline(draft: Draft) -> None:
    if draft.geometry.streamed_steps and _wants_pipeline(draft):
        draft.choose("num_stages", PIPELINE_STAGES, "copies through shared memory keep loads in flight")
    elif not can_pipeline(draft.problem, draft.device, draft.params):
        draft.choose("num_stages", 1, _NO_COPIES)
    elif _stores_hide_loads(draft.problem):
        draft.choose("num_stages", 1, "a tall tile's stores already leave one input's loads time to land")
    elif obstacle := _obstacle_to_a_pipeline(draft):
        draft.choose("num_stages", 1, obstacle)
    elif draft.problem.is_elementwise:
        draft.choose("num_stages", 1, "a pipeline pays only for several tiles a block, beyond the L2's size")
    elif draft.geometry.steps < FEWEST_PIPELINED_STEPS:
        draft.choose("num_stages", 1, f"a pipeline needs {FEWEST_PIPELINED_STEPS} tiles a block to pay")
    else:
        draft.choose("num_stages", 1, f"a pipeline pays only beyond {PIPELINED_L2S} times the L2's size")


def most_held_tiles(problem: Problem, params: ReductionParams) -> int:
    """The most tiles that a block can hold, and at least one."""
    counts = _tile_counts(problem)
    return counts[max(0, bisect(counts, tile_room(problem, params)) - 1)]


def held_while_polling(draft: Draft, tiles: int) -> int:
    """How many of `tiles`, which fit by the register estimate, a block holds if it also polls."""
    if draft.device.compute_capability == ESTIMATED_CAPABILITY or tiles <= 1:
        return tiles
    return int(tiles * (1 - SPARED_SHARE * (1 + draft.params.grouped)))


def _most_held(draft: Draft) -> int:
    most = most_held_tiles(draft.problem, draft.params)
    most = held_while_polling(draft, most) if draft.params.cooperative else most
    return min(most, MOST_HELD_BESIDE_MANY_COLUMNS) if draft.geometry.has_many_columns else most


def _tile_counts(problem: Problem) -> tuple[int, ...]:
    return ROW_TILE_COUNTS if problem.fastest_dim else TILE_COUNTS


def _loads_in_flight(draft: Draft, cached: int) -> tuple[int, str]:
    """The tiles that a thread loads in one batch, before it uses the first."""
    problem, device, geometry, p = draft.problem, draft.device, draft.geometry, draft.params
    blocks_per_sm = cdiv(min(geometry.blocks, resident_blocks(device, p)), device.sm_count)
    tile_bytes = geometry.threads * tile_registers(problem, p) * REGISTER_BYTES
    wanted = cdiv(IN_FLIGHT_BYTES, blocks_per_sm * tile_bytes)
    # An input on chip has few tiles left to stream, so a full batch would be mostly masked.
    steps = geometry.steps - min(cached, TILE_COUNTS[-1]) if fits_on_chip(problem, device) else geometry.steps
    count = min(ceil_pow2(min(wanted, steps)), MOST_UNROLLED)
    room = tile_room(problem, p)
    if count > room:
        return floor_pow2(room), "as many loads in flight as there are registers for"
    if count == MOST_UNROLLED and is_plain(problem) and halving_masks_less(steps, count):
        return count // 2, f"{count} at a time would leave much of the last batch masked"
    costly_rows = is_costly_plain(problem) and problem.fastest_dim and not finds_an_index(problem)
    fills_the_card = geometry.blocks >= resident_blocks(device, p)
    if count == MOST_UNROLLED and costly_rows and fills_the_card and is_widest(problem, p.vectorize_factor):
        return count // 2, "a shorter batch takes fewer registers, so more blocks hide each other's work"
    if count >= steps:
        return count, "one batch of loads covers all that a block streams"
    return count, "enough loads in flight to cover memory latency"


def _reduces_columns_once(problem: Problem) -> bool:
    return is_plain(problem) and not (problem.fastest_dim or problem.is_elementwise)


def _stores_hide_loads(problem: Problem) -> bool:
    return _reduces_columns_once(problem) and writes_elements(problem) and len(problem.loaded_itemsizes) == 1


def _tiles_in_a_stage(draft: Draft) -> tuple[int, str]:
    problem, geometry, p = draft.problem, draft.geometry, draft.params
    wide_inputs = len(problem.loaded_itemsizes) > 1 and is_widest(problem, p.vectorize_factor)
    long_columns = _reduces_columns_once(problem) and geometry.steps >= FEWEST_PIPELINED_STEPS
    if long_columns and wide_inputs and geometry.blocks > draft.device.sm_count:
        return 1, "with several inputs and several blocks an SM, one tile a stage keeps enough in flight"
    return PIPELINED_UNROLL, "the pipeline keeps the other loads in flight"


def _pauses_between_batches(draft: Draft) -> bool:
    """Whether memory would idle without a pipeline, even if the input is small."""
    problem, geometry = draft.problem, draft.geometry
    if not _reduces_columns_once(problem):
        return False
    if writes_elements(problem):  # no load moves above a store
        return True
    starts_together = geometry.blocks <= resident_blocks(draft.device, draft.params)
    return starts_together and geometry.steps > MOST_STEPS_IN_BATCHES


def _obstacle_to_a_pipeline(draft: Draft) -> str | None:
    problem = draft.problem
    # Only an outer tile's many running values leave so few registers for loads that it still pays.
    if problem.transposed and (problem.fastest_dim or not any(o.is_read for o in problem.transposed)):
        return "a transposed tile passes through shared memory already"
    return _SHARED_INPUT if _shared_by_rows(draft) else None


def _shared_by_rows(draft: Draft) -> list[Operand]:
    """The inputs of which all of a tile's rows read the same elements."""
    problem, down = draft.problem, row_axis(draft.problem)
    tiled = problem.tiled if draft.geometry.tile_elements > draft.params.tile_width else ()
    return [o for o in tiled if o.is_read and o.strides[-1] and not (o.strides[down] or o.table)]


def _shares_new_inputs_in_each_entrance(draft: Draft) -> bool:
    """As a rotary embedding's heads share a position's sines. Weights are loaded once, before the loop."""
    problem = draft.problem
    axes = [a for a, reduced in enumerate(problem.reduced) if not reduced and a not in problem.unsummed_axes]
    return any(o.strides[axis] for o in _shared_by_rows(draft) for axis in axes)


def _wants_pipeline(draft: Draft) -> bool:
    if "num_stages" in draft.pins:
        return draft.params.num_stages > 1
    problem, steps = draft.problem, draft.geometry.steps
    if not can_pipeline(problem, draft.device, draft.params):
        return False
    if _stores_hide_loads(problem) or _obstacle_to_a_pipeline(draft):
        return False
    if problem.is_elementwise:  # no load moves above a store, so a loop would wait for each batch in turn
        return steps >= PIPELINE_STAGES and problem.input_bytes > draft.device.l2_bytes
    if steps >= FEWEST_PIPELINED_STEPS:
        misses_l2 = problem.input_bytes > PIPELINED_L2S * draft.device.l2_bytes
        # A block that is one row tall has too few threads to keep several inputs in flight by itself.
        p, inputs = draft.params, len(problem.loaded_itemsizes)
        thin = p.grouped and p.cooperative and draft.geometry.reduce_tile == 1 and inputs > 1
        cramped = tile_room(problem, p) < 2 * PIPELINED_UNROLL  # registers allow no more loads in flight
        stalls = finds_an_index(problem) or _pauses_between_batches(draft)
        return misses_l2 or thin or cramped or stalls or _crowds_l1(draft)
    # Five or six tiles would be one batch of eight, with costly arithmetic on the masked ones.
    return is_costly_plain(problem) and steps in (5, 6)


def _crowds_l1(draft: Draft) -> bool:
    """Shared tiles take the memory of the L1, where plain loads land. Wide ones may then need a pipeline."""
    problem, p = draft.problem, draft.params
    if problem.fastest_dim or not is_widest(problem, p.vectorize_factor):
        return False
    if len(problem.loaded_itemsizes) == 1 and not p.grouped:  # all of a tile's registers are for its loads
        return False
    unpipelined = draft.geometry.varied(cached_tiles=_cacheable_tiles(draft, pipelined=False), shared_tiles=0)
    return _shareable_tiles(draft, unpipelined) > 0


def _cacheable_tiles(draft: Draft, pipelined: bool) -> int:
    """The tiles that can stay in registers while the rest stream past."""
    geometry, room = draft.geometry, tile_room(draft.problem, draft.params)
    if pipelined:
        room -= PIPELINE_TILES
    elif geometry.partials * geometry.merged_results > geometry.threads:
        room -= POLLING_TILES
    elif geometry.columns_per_thread > 1:
        room -= 1  # each thread keeps the results of several columns
    estimated = draft.device.compute_capability == ESTIMATED_CAPABILITY
    # Only then is the register estimate close enough to leave none spare.
    exact = estimated and geometry.columns_per_thread == 1
    wide = is_widest(draft.problem, draft.params.vectorize_factor)
    nearly_held = fits_on_chip(draft.problem, draft.device) and geometry.steps >= MOST_CACHED
    # If the streamed tiles are exactly one batch, holding more would only mask half of that batch.
    fills_a_batch = geometry.steps == TILE_COUNTS[-1] + MOST_UNROLLED
    if exact and wide and nearly_held and room >= MOST_CACHED and not fills_a_batch:
        return MOST_CACHED
    count = max((count for count in TILE_COUNTS if count <= room and count < geometry.steps), default=0)
    count = min(count, _most_held(draft))
    if not estimated and geometry.columns_per_thread >= SEVERAL_COLUMNS:
        return max(0, count - SPARED_BESIDE_COLUMNS)
    return count
