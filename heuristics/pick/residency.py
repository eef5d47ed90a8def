"""Which of a block's tiles stay on chip between passes, and how the rest stream through."""

from bisect import bisect

from heuristics.arithmetic import cdiv, ceil_pow2, clamp, floor_pow2
from heuristics.device import KIB
from heuristics.display import counted
from heuristics.model.geometry import Geometry
from heuristics.model.resources import resident_blocks, slot_bytes, tile_room
from heuristics.params import ReductionParams
from heuristics.pick.draft import Draft
from heuristics.pick.facts import (
    USUAL_REGISTER_LIMIT,
    fits_on_chip,
    halving_masks_less,
    has_a_scattered_input,
    is_narrow,
    is_plain,
    is_widest,
    takes_exponents,
    writes_elements,
)
from heuristics.pick.pipelines import (
    PIPELINE_STAGES,
    obstacle_to_copies,
    should_pipeline_tiles,
    spare_shared_bytes,
    stages_of_entrances,
    tiles_in_a_stage,
)
from heuristics.problem import Problem

# Held tiles come in these counts, so that few kernels serve every size. More take too long to compile.
TILE_COUNTS = (1, 2, 4, 6, 8, 12, 16, 20, 24, 32)
# Whole rows have more, since common widths such as 768, 1280 and 197 are three, five and seven tiles,
# and images of 7×7 and its multiples make 7, 13 and 25.
ROW_TILE_COUNTS = tuple(sorted({*TILE_COUNTS, 3, 5, 7, 10, 13, 25}))
# An input that nearly fits on chip gains from a few more, which the registers hold with none to spare.
MOST_CACHED = 36
# What an SM must have in flight to cover DRAM latency at its share of the bandwidth.
IN_FLIGHT_BYTES = 64 * KIB
# With more tiles in a batch of loads, fetching the longer code takes more time than the batch saves.
MOST_UNROLLED = 8
# A tile that is loaded an element at a time has a batch of loads by itself, each with its own address.
MOST_SCATTERED = 2
# A pipeline, and polling for several partials at once, take this many tiles' registers. Caching more spills.
PIPELINE_TILES = 5
POLLING_TILES = 2
# The results of a thread's many columns leave room for this many tiles in 255 registers.
MOST_HELD_BESIDE_MANY_COLUMNS = 16
# Register estimates were read from kernels for this architecture. On others, a block that polls needs a few
# more, so it gives up this share of its tiles. One that also merges groups gives up twice that.
ESTIMATED_CAPABILITY, SPARED_SHARE = (9, 0), 1 / 8
# Up to this share of the L2, what is read twice mostly hits there, and shared memory only adds a step.
REREAD_L2_SHARE = 0.45
# Loads that no pipeline takes land in the L1, which has only what shared tiles leave: this share.
L1_SHARE = 0.25


def choose_usual_registers(draft: Draft) -> None:
    most = min(USUAL_REGISTER_LIMIT, draft.device.registers_per_sm // draft.geometry.threads)
    draft.choose("register_limit", most, "room for tiles and state, with enough threads left to hide latency")


def choose_residency(draft: Draft) -> None:
    """Settles `persistent`, `unroll_factor`, `cached_tiles`, `num_stages` and `shared_tiles`."""
    steps, most = draft.geometry.steps, _most_held(draft)
    if is_plain(draft.problem):
        most = min(most, _most_without_a_loop(draft))
        reason = f"a block has {counted(steps, 'tile')}, and a loop pays only for more than {most}"
        draft.choose("persistent", steps <= most and draft.params.num_stages == 1, reason)
    elif obstacle := _obstacle_to_keeping(draft):
        draft.choose("persistent", False, obstacle)
    elif draft.params.shared_tiles:  # by a pin
        draft.choose("persistent", False, "some tiles stay in shared memory")
    else:
        reason = f"a block has {counted(steps, 'tile')}, and its registers hold {most}"
        draft.choose("persistent", steps <= most, reason)
    if draft.params.persistent:
        _hold_all_tiles(draft, most)
    else:
        _stream_tiles(draft)


def most_held_tiles(problem: Problem, params: ReductionParams) -> int:
    """The most tiles that a block can hold, and at least one."""
    counts = _tile_counts(problem)
    return counts[max(0, bisect(counts, tile_room(problem, params)) - 1)]


def held_while_polling(draft: Draft, tiles: int) -> int:
    """How many of `tiles`, which fit by the register estimate, a block holds if it also polls."""
    if draft.device.compute_capability == ESTIMATED_CAPABILITY or tiles <= 1:
        return tiles
    return int(tiles * (1 - SPARED_SHARE * (1 + draft.params.grouped)))


def most_unrolled(problem: Problem, params: ReductionParams) -> int:
    """A plain reduction's narrow loads are few instructions each, so a batch may have twice as many."""
    if is_narrow(problem, params.vectorize_factor):
        return 2 * MOST_UNROLLED if is_plain(problem) else MOST_UNROLLED
    return MOST_SCATTERED if has_a_scattered_input(problem) else MOST_UNROLLED


def _most_without_a_loop(draft: Draft) -> int:
    """For a plain reduction: two batches, or half of one where each tile takes many instructions."""
    problem = draft.problem
    if problem.is_elementwise:  # its regime has made this choice
        return 1
    if takes_exponents(problem) or writes_elements(problem) or problem.summed:
        return MOST_UNROLLED // 2
    return 2 * most_unrolled(problem, draft.params)


def _most_held(draft: Draft) -> int:
    most = most_held_tiles(draft.problem, draft.params)
    most = held_while_polling(draft, most) if draft.params.cooperative else most
    return min(most, MOST_HELD_BESIDE_MANY_COLUMNS) if draft.geometry.has_many_columns else most


def _tile_counts(problem: Problem) -> tuple[int, ...]:
    return ROW_TILE_COUNTS if problem.fastest_dim or problem.sums_across else TILE_COUNTS


def _obstacle_to_keeping(draft: Draft) -> str | None:
    if is_plain(draft.problem):
        return "a plain reduction reads its data once"
    return "each pass is a launch of its own" if draft.geometry.exchange == "launches" else None


def _hold_all_tiles(draft: Draft, most: int) -> None:
    steps = draft.geometry.steps
    count = next((count for count in _tile_counts(draft.problem) if count >= steps), steps)
    count = min(count, max(steps, most))
    rounded = ", rounded up so that sizes share kernels" * (count > steps)
    draft.choose("unroll_factor", count, f"the block's {counted(steps, 'tile')}{rounded}")
    draft.choose("cached_tiles", 0, "nothing is read twice")
    draft.choose("num_stages", *stages_of_entrances(draft))
    draft.choose("shared_tiles", 0, "registers hold every tile")


def _stream_tiles(draft: Draft) -> None:
    """Registers keep what they can, then shared memory. The rest is read again."""
    geometry = draft.geometry
    # A trial with no pipeline, since shared tiles are a reason for one. A pipeline then takes registers.
    cached = _cacheable_tiles(draft, pipelined=False)
    shares = _shareable_tiles(draft, geometry.varied(cached_tiles=cached, shared_tiles=0))[0] > 0
    pipelined, why = should_pipeline_tiles(draft, shares)
    if "num_stages" in draft.pins:
        pipelined = draft.params.num_stages > 1
    if pipelined:
        cached = _cacheable_tiles(draft, pipelined=True)
        draft.choose("unroll_factor", tiles_in_a_stage(draft), "the pipeline keeps the other loads in flight")
    else:
        draft.choose("unroll_factor", *_loads_in_flight(draft, geometry.steps - cached))
    room, taker = tile_room(draft.problem, draft.params), "the pipeline" if pipelined else "polling"
    reason = (
        f"registers have room for {room} tiles: less what {taker} needs, and rounded down to a usual count"
    )
    draft.choose("cached_tiles", cached, _obstacle_to_keeping(draft) or reason)
    draft.choose("num_stages", PIPELINE_STAGES if pipelined and draft.geometry.streamed_steps else 1, why)
    draft.choose("shared_tiles", *_shareable_tiles(draft, draft.geometry))


def _loads_in_flight(draft: Draft, steps: int) -> tuple[int, str]:
    """The tiles that a thread loads in one batch, of the `steps` that it streams."""
    problem, device, geometry, p = draft.problem, draft.device, draft.geometry, draft.params
    blocks_per_sm = cdiv(min(geometry.blocks, resident_blocks(device, p)), device.sm_count)
    tile_bytes = geometry.tile_elements * max(1, sum(problem.loaded_itemsizes))
    count = min(
        ceil_pow2(min(cdiv(IN_FLIGHT_BYTES, blocks_per_sm * tile_bytes), steps)), most_unrolled(problem, p)
    )
    if count > (room := tile_room(problem, p)):
        return floor_pow2(room), "as many loads in flight as there are registers for"
    if count >= MOST_UNROLLED and is_plain(problem) and halving_masks_less(steps, count):
        return count // 2, f"{count} at a time would leave much of the last batch masked"
    if count >= steps:
        return count, "one batch of loads covers all that a block streams"
    return count, "enough loads in flight to cover memory latency"


def _cacheable_tiles(draft: Draft, pipelined: bool) -> int:
    """The tiles that can stay in registers while the rest stream past."""
    if _obstacle_to_keeping(draft):
        return 0
    problem, geometry, vector = draft.problem, draft.geometry, draft.params.vectorize_factor
    polls = geometry.partials * geometry.merged_results > geometry.threads or geometry.columns_per_thread > 1
    room = tile_room(problem, draft.params) - (PIPELINE_TILES if pipelined else POLLING_TILES * polls)
    is_exact = draft.device.compute_capability == ESTIMATED_CAPABILITY and is_widest(problem, vector)
    if is_exact and fits_on_chip(problem, draft.device) and min(room, geometry.steps) >= MOST_CACHED:
        return MOST_CACHED
    count = max((count for count in TILE_COUNTS if count <= room and count < geometry.steps), default=0)
    return min(count, _most_held(draft))


def _shareable_tiles(draft: Draft, geometry: Geometry) -> tuple[int, str]:
    """Shared memory takes what the registers and the pipeline leave."""
    problem, device, left = draft.problem, draft.device, geometry.streamed_steps
    if "shared_tiles" in draft.pins:
        return draft.params.shared_tiles, "pinned"
    if obstacle := _obstacle_to_keeping(draft) or obstacle_to_copies(draft):
        return 0, obstacle
    if problem.sums_across:
        return 0, "a tile's running sums need registers"
    if is_narrow(problem, draft.params.vectorize_factor):
        return 0, "narrow accesses to shared memory take as many instructions as a second read"
    blocks = min(geometry.blocks, resident_blocks(device, geometry.params))
    if blocks * left * slot_bytes(geometry) <= REREAD_L2_SHARE * device.l2_bytes:
        return 0, "the L2 holds all that is read twice"
    needs_l1 = geometry.params.num_stages == 1 and not is_widest(problem, draft.params.vectorize_factor)
    count = clamp(spare_shared_bytes(draft, geometry, L1_SHARE * needs_l1) // slot_bytes(geometry), 0, left)
    return count, f"shared memory holds {count} of the other {counted(left, 'tile')}"
