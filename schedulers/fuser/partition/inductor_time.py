"""How long Inductor's own kernels should take for a region. The factors are from timing them in the zoo."""

from math import hypot, sqrt
from typing import NamedTuple

from heuristics import Device, Problem
from heuristics.arithmetic import cdiv, ceil_pow2
from heuristics.device import MAX_ACCESS_BYTES, WARP_SIZE
from heuristics.model.cost import SCHEDULERS_PER_SM, Prediction

# Inductor holds a row of up to this many elements in registers, and loops over a longer one in each pass. It
# holds only the shorter one where it cannot tell that a softmax reads along rows, as beside a mask.
LONGEST_HELD_ROW, LONGEST_HELD_MASKED_ROW = 1024, 64
# A step of that loop takes up to this many elements.
LOOP_STEP = 2048
# It writes a shorter reduction out as pointwise ops, which fuse with anything.
SHORTEST_REDUCTION = 8
# With fewer blocks than this for each SM, Inductor splits a reduction over two launches.
FEWEST_BLOCKS_PER_SM = 2
# About this many of its blocks share an SM, and so this many rows are between their passes in L2.
RESIDENT_BLOCKS_PER_SM = 4
# How many times as long its kernels take as their bytes and arithmetic need. It merges the lanes of columns
# through shared memory, more slowly with several inputs, and reads a row of an odd length in narrow loads.
ROW_SLOWDOWN, COLUMN_SLOWDOWN, STRIDED_SLOWDOWN, NARROW_SLOWDOWN = 1.05, 1.5, 1.9, 1.8
# In a loop it waits for each step's loads, and later passes read the row again from L2.
LOOPED_SLOWDOWN = 1.15
# A shorter row does not fill one warp's widest load of 16-bit elements, and its kernel leaves lanes idle.
SHORTEST_FULL_ROW = WARP_SIZE * MAX_ACCESS_BYTES // 2
SHORT_SLOWDOWN = 1.6
# In a loop, it updates a variance or a softmax for each element by itself, with a division or two
# exponentials. That takes as long as this many of the cost model's values.
LOOPED_STATE_VALUES = 32
# For a sum that needs no data, as in a loss's gradient, it still steps along the row while memory idles.
IDLE_LOOP_SLOWDOWN = 1.35
# From this many inputs with one element for each row, as in a top-k's gradient, their loads slow it down.
MANY_ROW_VALUES, ROW_VALUES_SLOWDOWN = 16, 1.3
# It leaves a top-k to torch, which selects two bits at a time with a block for each row, and then sorts.
TOP_K_LAUNCHES, TOP_K_SLOWDOWN = 2, 4


class Traits(NamedTuple):
    """What slows Inductor down, and a problem does not show."""

    gathers: bool = False
    """It would look a value up anew for each element, one load at a time."""
    softmax: bool = False
    top_k: bool = False
    pools: bool = False
    """It would write a pooling's gradient in a kernel of its own."""
    length_varies: bool = False
    joins_groups: bool = False
    """Groups are reduced, and then joined into one row again, whose weights take it another kernel."""
    spared_sum: bool = False
    """It would run a reduction for which our kernel takes no pass."""
    more_passes: int = 0
    """Than our kernel takes, where that has sums in a softmax's own pass."""


class Estimate(NamedTuple):
    launches: int
    reads: int
    """Of the input, from DRAM."""
    us: float


def inductors_estimate(problem: Problem, device: Device, own: Prediction, traits: Traits) -> Estimate:
    """`own` is for our kernel, which has the same arithmetic to do."""
    launches, reads = _launches_and_reads(problem, device, traits)
    traffic = problem.moved_bytes + (reads - 1) * problem.input_bytes
    elements = problem.elements
    if traits.pools:
        launches, traffic = launches + 1, traffic + 2 * elements * problem.itemsize
    is_held, padding = _is_held(problem, traits), _padding(problem)
    # They overlap, as in the model of our own kernels.
    busy = hypot(dram_us(traffic, device), own.arithmetic * (padding if is_held else 1))
    busy *= max(_slowdown(problem, traits), IDLE_LOOP_SLOWDOWN if traits.spared_sum and not is_held else 1)
    if (
        problem.fastest_dim
        and sum(o.is_read and o not in problem.tiled for o in problem.operands) >= MANY_ROW_VALUES
    ):
        busy *= ROW_VALUES_SLOWDOWN
    if not is_held and (traits.softmax or problem.body.variance):
        lanes = device.sm_count * SCHEDULERS_PER_SM * WARP_SIZE
        busy = max(busy, elements * padding * LOOPED_STATE_VALUES * device.costs.element_us / lanes)
    if traits.top_k:
        launches, reads, busy = launches + TOP_K_LAUNCHES, reads + 1, busy + TOP_K_SLOWDOWN * own.us
    return Estimate(launches, reads, launches * device.costs.launch_us + busy)


def _launches_and_reads(problem: Problem, device: Device, traits: Traits) -> tuple[int, int]:
    # An outer tile is a few dozen columns wide.
    blocks = problem.keep_size if problem.fastest_dim else problem.keep_size // WARP_SIZE
    is_split = blocks < FEWEST_BLOCKS_PER_SM * device.sm_count and problem.reduce_size > LONGEST_HELD_ROW
    stages = max(1, len(problem.accumulators))
    in_flight = problem.input_bytes // max(1, blocks) * min(blocks, RESIDENT_BLOCKS_PER_SM * device.sm_count)
    # With a kept axis between two reduced ones, its last pass goes in another order, in another kernel.
    applies_apart = problem.passes > 1 and (sum(problem.reduced) > 1 or traits.joins_groups)
    if applies_apart:
        in_flight = problem.input_bytes
    stays_in_l2 = not is_split and in_flight <= device.costs.usable_l2 * device.l2_bytes
    launches = stages + problem.passes if is_split else 1 + applies_apart
    reads = 1 if stays_in_l2 else problem.passes + traits.more_passes
    # A sum over other axes is another kernel, and nearly always a split one. So is a shifted read of a row.
    other_sums = len({tuple(map(bool, operand.strides)) for operand in problem.summed})
    names = {operand.name for operand in problem.operands}
    shifted = any(o.table and o.base_name not in names for o in problem.tiled)  # it fuses any other move
    return launches + 2 * other_sums + bool(problem.result_sums) + shifted, reads + other_sums + shifted


def _is_held(problem: Problem, traits: Traits) -> bool:
    shared = [
        o for o in problem.tiled if o not in problem.full_size and not (o.output or o.late or o.virtual)
    ]
    longest = LONGEST_HELD_MASKED_ROW if traits.softmax and shared else LONGEST_HELD_ROW
    return problem.reduce_size <= longest and not traits.length_varies


def _padding(problem: Problem) -> float:
    """The lanes that work on a row, over its elements."""
    step = min(ceil_pow2(problem.reduce_size), LOOP_STEP)
    return step * cdiv(problem.reduce_size, step) / problem.reduce_size


def _slowdown(problem: Problem, traits: Traits) -> float:
    if problem.reduce_size < SHORTEST_REDUCTION and not traits.gathers:
        return 1
    if traits.gathers or problem.max_vectorize_factor() * problem.itemsize < MAX_ACCESS_BYTES // 2:
        return NARROW_SLOWDOWN
    if not problem.fastest_dim or sum(problem.reduced) > 1:
        return COLUMN_SLOWDOWN if len(problem.full_size) == 1 else STRIDED_SLOWDOWN
    if problem.reduce_size < SHORTEST_FULL_ROW and (problem.passes > 1 or traits.spared_sum):
        return SHORT_SLOWDOWN
    if _is_held(problem, traits):
        return ROW_SLOWDOWN
    loops: float = LOOPED_SLOWDOWN ** max(1, problem.passes - 1)
    return loops * sqrt(_padding(problem))  # a last step that is mostly masked loads little


def dram_us(traffic: float, device: Device) -> float:
    return 1e6 * traffic / (device.dram_bandwidth * device.costs.dram_efficiency)
