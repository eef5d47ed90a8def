"""Rows of an odd width that go through shared memory, so that they move 16 bytes at a time and not two."""

from collections.abc import Mapping
from typing import Any

from heuristics.arithmetic import cdiv, ceil_pow2, clamp, floor_pow2
from heuristics.device import MAX_WARPS_PER_BLOCK, WARP_SIZE, Device
from heuristics.display import counted
from heuristics.model.resources import REGISTER_BYTES, obstacle_to_staging, tile_room
from heuristics.pick.draft import Draft
from heuristics.pick.exchange import choose_exchange
from heuristics.pick.facts import (
    MEDIUM_WARPS,
    SMALL_WARPS,
    USUAL_REGISTER_LIMIT,
    has_weights_along_rows,
    is_latency_bound,
    is_plain,
    is_variance,
)
from heuristics.pick.pipelines import PIPELINE_STAGES
from heuristics.pick.residency import choose_usual_registers
from heuristics.pick.views import SHORTEST_PEELED_PLAIN_ROW, SHORTEST_PEELED_ROW
from heuristics.problem import Problem

# What a thread takes of its row. With less, copying and merging cost more instructions than the maths.
THREAD_BYTES = 56
# A thread that has fewer elements than this takes several rows.
FEWEST_ELEMENTS = 12
# With a second sum each element has a running sum, which it must write out in the end.
SECOND_SUM_ELEMENTS = 8


def should_stage(problem: Problem, device: Device, pins: Mapping[str, Any]) -> tuple[bool, str]:
    """A question before the regime: are rows so odd, and so many, that narrow accesses bound the time?"""
    if obstacle := obstacle_to_staging(problem, device):
        return False, obstacle
    if is_plain(problem):
        return False, "with nothing to reduce, a block need not hold its rows"
    if (size := problem.max_vectorize_factor() * problem.itemsize) >= REGISTER_BYTES:
        return False, f"accesses of {size} bytes keep up with memory as they are"
    # Weights are read one at a time, which pays only while several rows of a block share them.
    longest = (SHORTEST_PEELED_PLAIN_ROW if has_weights_along_rows(problem) else SHORTEST_PEELED_ROW) - 1
    longest = SECOND_SUM_ELEMENTS * WARP_SIZE if problem.sums_across else longest
    if problem.reduce_size > longest or pins.get("peeled"):
        return False, "rows are peeled" if pins.get("peeled") else f"rows are longer than {longest:,}"
    if is_latency_bound(problem, device):
        return False, "a small input: the trip through shared memory would only add to its latency"
    return True, "rows are aligned only to 2 bytes, but a block's rows together are one long run"


def staged_rows(draft: Draft) -> None:
    """Shared memory serves any lane at full speed. So few lanes share a row, which spares their merging."""
    problem, length = draft.problem, draft.problem.reduce_size
    draft.choose("vectorize_factor", 1, "a thread takes single elements from shared memory")
    most = SECOND_SUM_ELEMENTS if problem.sums_across else cdiv(THREAD_BYTES, sum(problem.loaded_itemsizes))
    if is_variance(problem):  # its lanes are slow to merge, so it gets half as many
        most *= 2
    room = max(1, tile_room(problem, draft.geometry.varied(register_limit=USUAL_REGISTER_LIMIT).params))
    wanted = min(cdiv(length, most), MEDIUM_WARPS * WARP_SIZE)
    width = min(ceil_pow2(max(wanted, cdiv(length, room))), MAX_WARPS_PER_BLOCK * WARP_SIZE)
    reason = f"a row gives each of its threads {counted(cdiv(length, width), 'element')}"
    width = draft.choose("tile_width", width, reason)
    draft.choose("row_fold", 1, "only outer reductions fold rows")
    reason = "small blocks share an SM, so that some copy while others compute"
    draft.choose("num_warps", max(SMALL_WARPS, width // WARP_SIZE), reason)
    if problem.sums_across:
        doubled = draft.geometry.varied(rows_per_thread=2, register_limit=USUAL_REGISTER_LIMIT)
        # Where each row of a tile has sums of its own, a second row would double the workspace.
        is_free = not problem.slab and doubled.max_splits <= tile_room(problem, doubled.params)
        draft.choose("rows_per_thread", 1 + is_free, "two if registers hold them and they share their sums")
    else:
        rows = floor_pow2(clamp(FEWEST_ELEMENTS // length, 1, room))
        draft.choose("rows_per_thread", rows, f"with {counted(rows, 'row')}, a thread has enough to do")
    choose_usual_registers(draft)
    draft.choose("grid_splits", 1, "a block copies whole rows")
    choose_exchange(draft)
    draft.choose("persistent", True, "a block holds all of its rows at once")
    draft.choose("unroll_factor", draft.geometry.steps, "as many tiles as span a row")
    draft.choose("cached_tiles", 0, "nothing is read twice")
    if draft.params.entrances > 1:
        stages = min(PIPELINE_STAGES, draft.params.entrances)
        draft.choose("num_stages", stages, "later rows are copied while these are reduced")
    else:
        draft.choose("num_stages", 1, "there is no loop to pipeline")
    draft.choose("shared_tiles", 0, "registers hold every tile")
