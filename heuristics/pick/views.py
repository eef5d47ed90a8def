"""The questions before the regime: how is the data read? `staged.py` has a third."""

from collections.abc import Mapping
from math import prod
from typing import Any

from heuristics.device import (
    LINE_BYTES,
    MAX_ACCESS_BYTES,
    SECTOR_BYTES,
    WARP_SIZE,
    Device,
)
from heuristics.model.resources import REGISTER_BYTES
from heuristics.model.sectors import lies_across
from heuristics.pick import inner
from heuristics.pick.facts import (
    LARGE_WARPS,
    MEDIUM_WARPS,
    has_weights_along_rows,
    is_latency_bound,
    is_narrow,
    is_plain,
    is_widest,
)
from heuristics.problem import Problem

# A shorter run that starts anywhere shares a good part of its cache lines with its neighbours.
SHORTEST_RUN_BYTES = 2 * LINE_BYTES
# What a medium block reads in one batch of loads, and a large block in two.
MEDIUM_BLOCK_VECTORS = MEDIUM_WARPS * WARP_SIZE * inner.MANY_LOADS
LARGE_BLOCK_VECTORS = LARGE_WARPS * WARP_SIZE * inner.MOST_LOADS
# Merging a tile's columns into groups costs about as much as reading this many rows of it.
FEWEST_GROUPED_ROWS = 16


def should_group(problem: Problem, device: Device) -> tuple[bool, str]:
    """Is a result read along its runs, or many runs side by side?

    A run is a stretch of one result's elements that are neighbours in memory, such as a 7×7 image of an
    NCHW batch norm. Side by side, runs make long rows, whose columns are merged into groups at the end.
    """
    if problem.needs_groups:
        return True, "a summed output needs each channel's sum by itself"
    if not problem.group_axes:
        if is_plain(problem):
            return False, "a plain reduction is never grouped"
        if problem.sums_across:
            return False, "the second sum needs each reduced position by itself"
        return False, "a result is no set of separate runs, so there are none to lay side by side"
    alone, grouped = map(_count_across, (problem, problem.grouped_view))
    if alone != grouped:
        return grouped > alone, "only then can a tile have whole sectors of a transposed operand"

    vector = problem.max_vectorize_factor()
    vectors, run = problem.reduce_size // vector, problem.run_length * problem.itemsize
    small = is_latency_bound(problem, device)
    narrow = is_narrow(problem, vector)
    if vectors <= MEDIUM_BLOCK_VECTORS:
        if small:
            return False, "a small input: one block for each result spares an exchange"
        if is_widest(problem, vector) and run >= 2 * SECTOR_BYTES:
            return False, f"one block holds a result, and its runs of {run} bytes waste little"
    every_sm_has_a_result = problem.keep_size >= device.sm_count
    if every_sm_has_a_result and vectors <= LARGE_BLOCK_VECTORS and run >= LINE_BYTES and not narrow:
        return False, f"every SM has results of its own, and runs of {run} bytes waste little"

    run = prod(problem.extents[axis] for axis in problem.group_axes) * problem.itemsize
    if run < SHORTEST_RUN_BYTES:
        return True, f"runs of only {run} bytes are read side by side, as an outer tile"
    if narrow and not small:
        view = problem.grouped_view
        if not is_narrow(view, view.max_vectorize_factor()) and view.reduce_size >= FEWEST_GROUPED_ROWS:
            return True, f"runs of {run} bytes hold no whole vectors, but side by side do"
    return False, f"runs of {run} bytes are long enough to read along"


def _count_across(problem: Problem) -> int:
    return sum(lies_across(problem, operand) for operand in problem.transposed)


# In a shorter row, the two ends cost each thread as much as the wide loads save.
SHORTEST_PEELED_PLAIN_ROW = 1024
# A normalization pays for the ends in every pass, and shorter rows are staged, or have 4-byte loads.
SHORTEST_PEELED_ROW = 8192


def should_peel(problem: Problem, pins: Mapping[str, Any]) -> tuple[bool, str]:
    """Do rows of an odd width get wide loads for their middle?"""
    if not problem.fastest_dim:
        return False, "only inner reductions peel rows"
    vector = problem.max_vectorize_factor()
    is_unstaged = has_weights_along_rows(problem) and vector * problem.itemsize < REGISTER_BYTES
    shortest = SHORTEST_PEELED_PLAIN_ROW if is_plain(problem) or is_unstaged else SHORTEST_PEELED_ROW
    if not is_narrow(problem, vector):
        return False, f"rows allow loads of {vector * problem.itemsize} bytes as they are"
    if problem.reduce_size < shortest:
        return False, f"in a row of under {shortest:,}, the two ends cost as much as wide loads save"
    if not problem.can_peel:
        return False, "it needs contiguous rows that lie alike in most tensors, and no full second sum"
    if pins.get("staged"):
        return False, "staged rows are copied whole"
    if pins.get("vectorize_factor", MAX_ACCESS_BYTES) <= vector:
        return False, "the pinned vector needs no peeling"
    return True, f"rows are aligned only to {vector * problem.itemsize} bytes, but their middles can be wide"
