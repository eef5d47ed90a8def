"""How much of each sector a tile uses, where a problem's large tensors lie in two orders."""

from itertools import compress
from math import prod

from heuristics.device import KIB, MAX_ACCESS_BYTES, SECTOR_BYTES
from heuristics.model.geometry import Geometry
from heuristics.problem import Problem
from heuristics.problem.operand import Operand

# The L2 merges a part of a sector with the rest, which takes as long as a read and a write.
PARTIAL_WRITE_COST = 2
# A broadcast tensor whose sectors fit in this much is fetched only once for each SM.
L1_BYTES = 128 * KIB


def row_axis(problem: Problem) -> int:
    """The axis along which a tile's rows follow each other."""
    return max(axis for axis, reduced in enumerate(problem.reduced) if reduced != problem.fastest_dim)


def lies_across(problem: Problem, operand: Operand) -> bool:
    """Whether a transposed operand is contiguous from one row of a tile to the next."""
    return operand in problem.transposed and operand.strides[row_axis(problem)] == 1


def is_a_wide_table(problem: Problem, operand: Operand, vector: int) -> bool:
    """Such as fp32 sines beside bf16 rows: broadcast along only some kept axes, and two loads to a vector."""
    is_wide = operand.itemsize * vector > MAX_ACCESS_BYTES and operand in problem.broadcast_inputs
    return is_wide and any(
        stride and not reduced for stride, reduced in zip(operand.strides, problem.reduced, strict=True)
    )


def touched_share(geometry: Geometry, operand: Operand) -> float:
    """The bytes in the sectors that a tile touches, for each byte that it uses. At best it is 1."""
    problem, left = geometry.problem, {False: geometry.keep_tile, True: geometry.reduce_tile}
    if operand.strides[-1] > 1 and not lies_across(problem, operand):
        # A warp's lanes then lie along the tile. What other warps use of a sector, they move again.
        return min(operand.strides[-1], SECTOR_BYTES // operand.itemsize)
    box = []  # the stride of each axis, and how far a tile reaches along it
    for axis in reversed(range(len(problem.extents))):
        extent, kind = problem.extents[axis], problem.reduced[axis]
        box.append((operand.strides[axis] * operand.itemsize, min(extent, left[kind])))
        left[kind] = max(1, left[kind] // extent)
    used = spanned = operand.itemsize
    for stride, reach in sorted(box):
        if max(used, stride - spanned) >= SECTOR_BYTES:  # the run is long enough, or another starts there
            break
        used, spanned = used * reach, spanned + (reach - 1) * stride
    return max(spanned, SECTOR_BYTES, used) / used


def wasted_bytes(geometry: Geometry) -> float:
    """What sectors hold beside the elements that a tile wants, in tensors that lie in another order."""
    problem, wasted = geometry.problem, 0.0
    again = (problem.passes - 1) * geometry.streamed_steps / geometry.steps
    for operand in problem.tiled if problem.operands[0].strides[-1] == 1 else ():
        if operand.strides[-1] > 1 and not (operand.virtual or _finds_sectors_in_l1(problem, operand)):
            times = PARTIAL_WRITE_COST * operand.output + operand.is_read * (1 + again * (not operand.late))
            wasted += times * (touched_share(geometry, operand) - 1) * operand.element_bytes
    return wasted * problem.elements


def _finds_sectors_in_l1(problem: Problem, operand: Operand) -> bool:
    if operand.table:  # a window's other loads, or another slice's, use what lies between near elements
        return operand not in problem.full_size or operand.strides[-1] * operand.itemsize < SECTOR_BYTES
    elements = prod(compress(problem.extents, operand.strides))
    return operand not in problem.full_size and elements * SECTOR_BYTES <= L1_BYTES
