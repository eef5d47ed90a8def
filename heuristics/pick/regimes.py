"""Names a problem's regime. Each regime has one function, which proposes the whole schedule.

To add a regime, write its function in `inner.py`, `outer.py` or `groups.py`, give it a test below, where
the first that matches wins, and add a row to the manual's table.
"""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any, NamedTuple

from heuristics.device import (
    LINE_BYTES,
    MAX_ACCESS_BYTES,
    MAX_CLUSTER_BLOCKS,
    SECTOR_BYTES,
    WARP_SIZE,
    Device,
)
from heuristics.model.sectors import lies_across
from heuristics.pick import groups, inner, on_chip, outer, small, staged
from heuristics.pick.draft import Draft
from heuristics.pick.facts import (
    LARGE_WARPS,
    MEDIUM_WARPS,
    fits_on_chip,
    is_latency_bound,
    is_narrow,
    is_plain,
    is_widest,
    on_chip_bytes,
)
from heuristics.problem import Problem


class Regime(NamedTuple):
    name: str
    propose: Callable[[Draft], None]
    why: str
    """Why the problem is in it."""


def classify(draft: Draft) -> Regime:
    """The first that matches wins. Pins count: a split rules out short columns, for example."""
    return _inner_regime(draft) if draft.problem.fastest_dim else _outer_regime(draft)


def _inner_regime(draft: Draft) -> Regime:
    problem = draft.problem
    row = f"a row of {problem.reduce_size:,}"
    if draft.params.staged:
        return Regime("staged rows", staged.staged_rows, f"{row} moves through shared memory")
    if problem.sums_across:
        return Regime("rows with a second sum", inner.rows_with_a_second_sum, "an output adds up all rows")
    if problem.is_elementwise:
        return Regime("elementwise rows", inner.elementwise_rows, f"nothing is reduced along {row}")
    if is_plain(problem):
        return Regime("plain rows", inner.plain_rows, f"each element of {row} is used once")
    return Regime("normalized rows", inner.normalized_rows, f"{row} is needed again after its reduction")


def _outer_regime(draft: Draft) -> Regime:
    problem = draft.problem
    rows, has_groups = f"{problem.reduce_size:,} rows", problem.group_size > 1 and bool(problem.accumulators)
    if problem.sums_across and not has_groups and outer.summing_tile(draft):
        why = "an output adds up all columns, and a block's registers hold a few of them"
        return Regime("columns with a second sum", outer.columns_with_a_second_sum, why)
    if problem.is_elementwise and any(operand.loads > 1 for operand in problem.tiled):
        return Regime("windows", outer.windows, "nothing is reduced, and each element takes several loads")
    cluster_tile = not has_groups and small.cluster_tile(draft)
    if small.are_columns_short(draft, beside_clusters=bool(cluster_tile)):
        why = f"one block reads {rows} sooner than several could exchange results"
        return Regime("short columns", small.short_columns, why)
    if is_plain(problem) and not has_groups:
        return Regime("plain columns", outer.plain_columns, f"each element of {rows} is used once")
    if cluster_tile:
        why = f"{MAX_CLUSTER_BLOCKS} small blocks read {rows} in one batch of loads"
        return Regime("clustered columns", small.clustered_columns, why)
    fits = fits_on_chip(problem, draft.device)
    if fits and not (has_groups and groups.are_many(draft)):
        return Regime("columns on chip", on_chip.columns_on_chip, _why_size(draft, "fits in"))
    if not has_groups:
        return Regime("streamed columns", outer.streamed_columns, _why_size(draft, "exceeds"))
    if groups.can_run_in_waves(draft):
        why = f"{_why_size(draft, 'exceeds')}, but a few groups at a time fit"
        return Regime("groups in waves", groups.groups_in_waves, why)
    why = f"{problem.keep_size:,} columns need many blocks at once" if fits else _why_size(draft, "exceeds")
    return Regime("resident groups", groups.resident_groups, why)


def _why_size(draft: Draft, verb: str) -> str:
    size, room = draft.problem.input_bytes / 1e6, on_chip_bytes(draft.device) / 1e6
    return f"an input of {size:,.1f} MB {verb} the {room:.1f} MB that registers can hold"


# A shorter run that starts anywhere shares a good part of its cache lines with its neighbours.
SHORTEST_RUN_BYTES = 2 * LINE_BYTES
# What a medium block reads in one batch of loads, and a large block in two.
MEDIUM_BLOCK_VECTORS = MEDIUM_WARPS * WARP_SIZE * inner.MANY_LOADS
LARGE_BLOCK_VECTORS = LARGE_WARPS * WARP_SIZE * inner.MOST_LOADS
# Merging a tile's columns into groups costs about as much as reading this many rows of it.
FEWEST_GROUPED_ROWS = 16


def should_group(problem: Problem, device: Device) -> tuple[bool, str]:
    """The question before the regime: is a result read along its runs, or many runs side by side?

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
# A normalization pays for the ends in every pass, and a block holds a shorter row even with narrow loads.
SHORTEST_PEELED_ROW = 8192


def should_peel(problem: Problem, pins: Mapping[str, Any]) -> tuple[bool, str]:
    """Another question before the regime: do rows of an odd width get wide loads for their middle?"""
    shortest = SHORTEST_PEELED_PLAIN_ROW if is_plain(problem) else SHORTEST_PEELED_ROW
    if not problem.fastest_dim:
        return False, "only inner reductions peel rows"
    vector = problem.max_vectorize_factor()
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
