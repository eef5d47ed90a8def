"""Batch invariance: a result's bits depend neither on how many samples there are, nor on which one it is in.

A *sample* is one index along the kept axes that lie outside every reduced one in memory, such as a row.
Floats round differently in another order, and the order follows from nearly every field of the params. So
the pick is made for a *stand-in*, which has the same samples in a fixed number, and serves every batch.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import gcd, prod
from typing import Any

from heuristics.arithmetic import clamp
from heuristics.device import MAX_ACCESS_BYTES
from heuristics.model.geometry import Geometry
from heuristics.params import ReductionParams
from heuristics.pick.facts import is_narrow
from heuristics.problem import Problem
from heuristics.problem.operand import Operand

BATCH_INVARIANT = "batch_invariant"
"""Its name among the pins."""

# Enough rows to fill any card, and so few that a pick for them still suits a quarter as many.
STAND_IN_SAMPLES = 2048
# Larger samples come in smaller batches, whose reductions must be split over blocks.
MOST_STAND_IN_ELEMENTS = 1 << 26
# Peeling follows a row's address. The others are legal, or pay, only for some numbers of samples.
TURNED_OFF = {"peeled": False, "staged": False, "row_fold": 1, "finishes_sums": False}
# In a shorter row, the loose elements at its end cost as much as wide loads save.
SHORTEST_REALIGNED_ROW = 1024
# Each takes the registers of two loads. With more in a batch, an SM would hold too few blocks.
MOST_REALIGNED_TILES = 4


def stand_in(problem: Problem) -> Problem:
    """With one sample, a weight cannot be told from data. So what only the last pass reads counts as one."""
    return _in_a_batch(problem, shares_late_inputs=True)


def view_for_any_batch(problem: Problem, pins: Mapping[str, Any]) -> Mapping[str, Any]:
    """What the stand-in's pick must have. It follows from no address, since a batch may start at any row."""
    rows = _in_a_batch(problem, shares_late_inputs=False)
    is_odd = is_narrow(rows, gcd(rows.reduce_size, MAX_ACCESS_BYTES))
    is_free = pins.get("peeled", True) and "vectorize_factor" not in pins
    pays = is_odd and is_free and rows.reduce_size >= SHORTEST_REALIGNED_ROW
    if not (rows.can_realign and pins.get("realigned", pays)):
        return TURNED_OFF
    # A pipeline's copies pass the L1 by, so each vector would come from the L2 twice.
    return TURNED_OFF | {"peeled": True, "realigned": True, "num_stages": pins.get("num_stages", 1)}


def narrowed(problem: Problem, params: ReductionParams, pins: Mapping[str, Any]) -> dict[str, int]:
    """The fields of the stand-in's pick that must be smaller to serve every batch, with their values."""
    # With one sample, weights are as large as the data, and so limit the vector.
    geometry = Geometry(_in_a_batch(problem, shares_late_inputs=False), params)
    most = {"vectorize_factor": geometry.problem.max_vectorize_factor()}
    if params.realigned and "unroll_factor" not in pins:
        most["unroll_factor"] = MOST_REALIGNED_TILES
    # Tiles must cut the groups of all samples alike. Only a gradient cannot do without groups.
    if params.grouped and (rest := geometry.columns // _samples(problem) % geometry.keep_tile):
        if not geometry.problem.fastest_dim:
            most["tile_width"] = gcd(params.tile_width, rest)
        elif not problem.needs_groups:
            most["grouped"] = False
    return {name: value for name, value in most.items() if value < vars(params)[name]}


def _samples(problem: Problem) -> int:
    elements = prod(problem.extents[problem.reduced.index(True) :])
    return clamp(MOST_STAND_IN_ELEMENTS // elements, 2, STAND_IN_SAMPLES)


def _in_a_batch(problem: Problem, shares_late_inputs: bool) -> Problem:
    first = problem.reduced.index(True)
    extents = problem.extents[first:]

    def batched(operand: Operand) -> Operand:
        outer, inner = operand.strides[:first], operand.strides[first:]
        if operand.virtual or operand.summed or (operand.late and shares_late_inputs):
            return replace(operand, strides=(0, *inner))
        span = max(stride * extent for stride, extent in zip(inner, extents, strict=True))
        # No memory lies behind a stand-in, so all that counts of this stride is what divides it.
        return replace(operand, strides=(gcd(span, *outer), *inner))

    # Values for each result are left out, so that it makes no difference whether statistics are saved.
    operands = sorted(map(batched, (*problem.tiled, *problem.summed)), key=_rank)
    return replace(
        problem,
        extents=(_samples(problem), *extents),
        reduced=(False, *problem.reduced[first:]),
        operands=tuple(operands),
        body=replace(problem.body, kept_itemsizes=None, regathered_bytes=0),
    )


def _rank(operand: Operand) -> tuple[int, ...]:
    """The main input comes first. With one sample, the problem's own first operand may be any input."""
    broadcast = operand.strides.count(0)
    return not operand.is_read, operand.late, broadcast, operand.strides[-1], -operand.itemsize
