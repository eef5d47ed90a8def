"""Whether a block's loop has a pipeline: copies into shared memory, which start ahead of their use."""

from heuristics.arithmetic import cdiv, clamp
from heuristics.device import KIB
from heuristics.model.geometry import Geometry
from heuristics.model.legality import MAX_STAGES
from heuristics.model.resources import (
    can_copy,
    can_pipeline,
    prefetches,
    resident_blocks,
    shared_bytes,
    tile_room,
)
from heuristics.model.sectors import row_axis
from heuristics.pick.draft import Draft
from heuristics.pick.facts import (
    finds_an_index,
    has_a_scattered_input,
    has_weights_along_rows,
    is_narrow,
    is_plain,
    is_widest,
    takes_exponents,
    writes_elements,
)
from heuristics.problem.operand import Operand

PIPELINE_STAGES = 4
PIPELINED_UNROLL = 2
# Enough to repay filling and draining it.
FEWEST_PIPELINED_STEPS = 2 * PIPELINE_STAGES * PIPELINED_UNROLL
# It gains once most reads miss the L2.
PIPELINED_L2S = 2
# A block with running sums has its SM to itself, so it loads this much ahead, and at least two entrances.
AHEAD_BYTES = 48 * KIB
# With tiles of up to this many rows, the L2 keeps up with a copy of the same input for each row.
FEW_ROWS = 2

_NO_COPIES = "a pipeline needs asynchronous copies, which this card or so narrow a load lacks"
_SHARED_INPUT = "rows share an input, and copies skip the L1, so they would queue for it in the L2"


def should_pipeline_tiles(draft: Draft, shares_tiles: bool) -> tuple[bool, str]:
    """For the loop along the reduction. `shares_tiles` is whether some will stay in shared memory."""
    problem, steps = draft.problem, draft.geometry.steps
    l2s = problem.input_bytes / draft.device.l2_bytes
    if not can_pipeline(problem, draft.device, draft.params):
        return False, _NO_COPIES
    if has_a_scattered_input(problem) or len(problem.turned_inputs) > 1:
        return False, "inputs lie in two orders, and the copies would be read across shared memory's banks"
    if problem.is_elementwise:
        return steps >= PIPELINE_STAGES and l2s > 1, "it pays only for several tiles a block, beyond the L2"
    if _shared_by_rows(draft) or (problem.fastest_dim and has_weights_along_rows(problem)):
        return False, _SHARED_INPUT
    is_slow = (takes_exponents(problem) and problem.fastest_dim) or finds_an_index(problem)
    if is_slow and steps > FEWEST_PIPELINED_STEPS // 2:
        return True, "without a pipeline, loads would wait for the arithmetic before them"
    if steps < FEWEST_PIPELINED_STEPS:
        return False, f"a pipeline needs {FEWEST_PIPELINED_STEPS} tiles a block to pay"
    if is_plain(problem) and is_narrow(problem, draft.params.vectorize_factor):
        return False, "narrow copies take more instructions than a long batch of loads"
    has_wide_columns = is_widest(problem, draft.params.vectorize_factor) and not problem.fastest_dim
    if shares_tiles and has_wide_columns:
        return True, "shared tiles leave too little L1 for loads in flight, and copies need none"
    is_one_row = draft.geometry.reduce_tile == 1 and problem.has_several_inputs
    if is_one_row or tile_room(problem, draft.params) < 2 * PIPELINED_UNROLL:
        return True, "too few threads or registers to keep enough loads in flight"
    if is_plain(problem) and writes_elements(problem) and not problem.fastest_dim:
        return problem.has_several_inputs, "no load moves above a store, which only one input can afford"
    if is_plain(problem) and steps > 2 * FEWEST_PIPELINED_STEPS and has_wide_columns:
        return True, "blocks that start together would also pause together between batches of loads"
    return l2s > PIPELINED_L2S, f"a pipeline pays beyond {PIPELINED_L2S} times the L2's size"


def tiles_in_a_stage(draft: Draft) -> int:
    """One is enough where several blocks on an SM each stream several inputs down their columns."""
    problem = draft.problem
    is_crowded = problem.has_several_inputs and draft.geometry.blocks > draft.device.sm_count
    has_plain_columns = is_plain(problem) and not (problem.fastest_dim or problem.is_elementwise)
    return 1 if is_crowded and has_plain_columns else PIPELINED_UNROLL


def stages_of_entrances(draft: Draft) -> tuple[int, str]:
    """For a block that holds all of its tiles, whose only loop is over output tiles."""
    problem, geometry, p = draft.problem, draft.geometry, draft.params
    if p.entrances == 1:
        return 1, "there is no loop to pipeline"
    if p.cooperative:  # memory would be idle while a wave merges and waits
        if obstacle := obstacle_to_copies(draft):
            return 1, obstacle
        stages, reason = 2, "the next wave is copied into shared memory while this one waits, if that fits"
    elif not problem.sums_across or p.entrances < PIPELINE_STAGES:
        return 1, "where blocks never wait, loading ahead pays only in a long loop with a second sum"
    elif prefetches(problem, p):
        return 2, "the next rows are fetched into L2 while these are reduced"
    elif obstacle := obstacle_to_loading_rows_ahead(draft):
        return 1, obstacle
    else:
        entrance_bytes = max(1, problem.input_bytes // geometry.tiles // p.grid_splits)
        # The small blocks of an outer reduction share an SM, and its shared memory.
        ahead = clamp(cdiv(AHEAD_BYTES, entrance_bytes), 2, MAX_STAGES - 1) if problem.fastest_dim else 2
        stages, reason = min(1 + ahead, p.entrances - 1), "the next rows load while these are reduced"
    while stages > 1 and spare_shared_bytes(draft, geometry.varied(num_stages=stages)) < 0:
        stages -= 1
    return stages, reason


def obstacle_to_loading_rows_ahead(draft: Draft) -> str | None:
    """For a block that loops over rows, with a second sum."""
    problem = draft.problem
    if not can_pipeline(problem, draft.device, draft.params):
        return _NO_COPIES
    if any(operand.is_read for operand in problem.transposed):
        return "a transposed tile passes through shared memory already"
    # Weights are loaded once, before the loop.
    axes = [a for a, reduced in enumerate(problem.reduced) if not reduced and a not in problem.unsummed_axes]
    is_new_each_time = any(operand.strides[axis] for operand in _shared_by_rows(draft) for axis in axes)
    return _SHARED_INPUT if problem.fastest_dim and is_new_each_time else None


def _shared_by_rows(draft: Draft) -> list[Operand]:
    """The inputs of which all of a tile's rows read the same elements, as heads do with sines."""
    problem, down = draft.problem, row_axis(draft.problem)
    tiled = problem.tiled if draft.geometry.tile_elements > FEW_ROWS * draft.params.tile_width else ()
    return [o for o in tiled if o.is_read and o.strides[-1] and not (o.strides[down] or o.table)]


def obstacle_to_copies(draft: Draft) -> str | None:
    """For copies that a later pass reads."""
    problem = draft.problem
    if not can_copy(problem, draft.device, draft.params):
        return "this card, or these inputs, have no asynchronous copies into shared memory"
    if problem.kept_itemsizes != problem.loaded_itemsizes:
        return "shared memory would hold the inputs, and later passes start from something made of them"
    return None


def spare_shared_bytes(draft: Draft, geometry: Geometry, left_to_l1: float = 0) -> int:
    """What a block can take and still leave room for all the others that its SM would run."""
    device = draft.device
    blocks = cdiv(min(geometry.blocks, resident_blocks(device, geometry.params)), device.sm_count)
    return int(device.shared_memory_per_sm * (1 - left_to_l1)) // blocks - shared_bytes(geometry)
