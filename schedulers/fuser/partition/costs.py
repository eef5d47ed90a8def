"""How long a region should take in our kernel, and in Inductor's own."""

from math import hypot
from typing import NamedTuple

from torch.fx import Node

from heuristics import Device, Problem
from heuristics.arithmetic import ceil_pow2
from heuristics.device import MAX_ACCESS_BYTES, WARP_SIZE
from heuristics.model.cost import prediction
from heuristics.model.geometry import Geometry
from schedulers.fuser import aten, largest
from schedulers.fuser.partition import parting
from schedulers.fuser.regions.boundary import Boundary
from schedulers.fuser.regions.growth import Region, available_from
from schedulers.planning.plans import Plan

# Inductor holds a row of up to this many elements in registers, and loops over a longer one in each pass.
LONGEST_HELD_ROW = 1024
# It writes a shorter reduction out as pointwise ops, which fuse with anything.
SHORTEST_REDUCTION = 8
# With fewer blocks than this for each SM, Inductor splits a reduction over two launches.
FEWEST_BLOCKS_PER_SM = 2
# About this many of its blocks share an SM, and so this many rows are between their passes in L2.
RESIDENT_BLOCKS_PER_SM = 4
# How many times as long its kernels take as their bytes and arithmetic need. It waits for each step of a
# loop, merges the lanes of columns through shared memory, and reads a row of an odd length in narrow loads.
HELD_SLOWDOWN, LOOPED_SLOWDOWN, STRIDED_SLOWDOWN, NARROW_SLOWDOWN = 1.05, 1.2, 1.6, 1.8
# A shorter row does not fill one warp's widest load of 16-bit elements, and its kernel leaves lanes idle.
SHORTEST_FULL_ROW = WARP_SIZE * MAX_ACCESS_BYTES // 2
SHORT_SLOWDOWN = 1.6
# It leaves a top-k to torch, which selects two bits at a time with a block for each row, and then sorts.
TOP_K_LAUNCHES, TOP_K_SLOWDOWN = 2, 4


class Estimate(NamedTuple):
    """What Inductor's kernels should take."""

    launches: int
    reads: int
    """Of the input, from DRAM."""
    us: float


def inductors_estimate(
    problem: Problem, device: Device, arithmetic_us: float, gathers: bool, more_passes: int = 0
) -> Estimate:
    """With `gathers`, it would look a value up anew for each element, one load at a time.

    It takes `more_passes` than our kernel, where that has sums in a softmax's own pass.
    """
    # An outer tile is a few dozen columns wide.
    blocks = problem.keep_size if problem.fastest_dim else problem.keep_size // WARP_SIZE
    is_split = blocks < FEWEST_BLOCKS_PER_SM * device.sm_count and problem.reduce_size > LONGEST_HELD_ROW
    stages = max(1, len(problem.accumulators))
    in_flight = problem.input_bytes // max(1, blocks) * min(blocks, RESIDENT_BLOCKS_PER_SM * device.sm_count)
    # With a kept axis between two reduced ones, its last pass goes in another order, in another kernel.
    applies_apart = problem.passes > 1 and sum(problem.reduced) > 1
    if applies_apart:
        in_flight = problem.input_bytes
    stays_in_l2 = not is_split and in_flight <= device.costs.usable_l2 * device.l2_bytes
    launches = stages + problem.passes if is_split else 1 + applies_apart
    reads = 1 if stays_in_l2 else problem.passes + more_passes
    # A sum over other axes is another kernel, and nearly always a split one. So is a shifted read of a row.
    other_sums = len({tuple(map(bool, operand.strides)) for operand in problem.summed})
    names = {operand.name for operand in problem.operands}
    shifted = any(o.table and o.base_name not in names for o in problem.tiled)  # it fuses any other move
    launches += 2 * other_sums + bool(problem.result_sums) + shifted
    reads += other_sums + shifted
    traffic = problem.moved_bytes + (reads - 1) * problem.input_bytes
    if problem.reduce_size <= LONGEST_HELD_ROW:  # it pads a row to a power of two
        arithmetic_us *= ceil_pow2(problem.reduce_size) / problem.reduce_size
    busy = hypot(dram_us(traffic, device), arithmetic_us)  # they overlap, as in the model of our own kernels
    slowdown = NARROW_SLOWDOWN if gathers else _slowdown(problem)
    return Estimate(launches, reads, launches * device.costs.launch_us + slowdown * busy)


def _slowdown(problem: Problem) -> float:
    if problem.reduce_size < SHORTEST_REDUCTION:
        return 1
    if problem.max_vectorize_factor() * problem.itemsize < MAX_ACCESS_BYTES // 2:
        return NARROW_SLOWDOWN
    if not problem.fastest_dim or sum(problem.reduced) > 1:
        return STRIDED_SLOWDOWN
    if problem.reduce_size < SHORTEST_FULL_ROW and problem.passes > 1:
        return SHORT_SLOWDOWN
    return HELD_SLOWDOWN if problem.reduce_size <= LONGEST_HELD_ROW else LOOPED_SLOWDOWN


class Cost(NamedTuple):
    us: float
    """Of our kernel, and of what Inductor must do only because of it."""
    parted_bytes: int
    """What is written and read back only because Inductor cannot fuse across our kernel."""
    theirs: Estimate


def cost_of(plan: Plan, region: Region, boundary: Boundary) -> Cost:
    own, before = prediction(Geometry(plan.problem, plan.params), plan.device), parting.inputs(boundary)
    gathers = any(aten.bytes_of(node) < plan.problem.input_bytes and _is_gathered(node) for node in before)
    more_passes = len(plan.subject.in_stages.stages) - len(plan.problem.accumulators)
    theirs = inductors_estimate(plan.problem, plan.device, own.arithmetic, gathers, more_passes)
    if any(aten.op_of(node) is largest.OP for node in boundary.computed):
        us = theirs.us + TOP_K_LAUNCHES * plan.device.costs.launch_us + TOP_K_SLOWDOWN * own.us
        theirs = Estimate(theirs.launches + TOP_K_LAUNCHES, theirs.reads + 1, us)
    parted = [2 * aten.bytes_of(node) for node in (*before, *parting.outputs(region, boundary))]
    if theirs.launches == 1 and parting.leaves_a_pass(region, boundary):
        parted.append(plan.problem.input_bytes)
    us = own.us + dram_us(sum(parted), plan.device) + len(parted) * plan.device.costs.launch_us
    return Cost(us, sum(parted), theirs)


def rest_us(larger: Boundary, smaller: Boundary, device: Device) -> float:
    """Inductor's time for what a smaller region leaves of a larger one."""
    rest = set(larger.computed).difference(smaller.computed)
    read = {available_from(arg) for node in rest for arg in aten.tensor_arguments(node) if arg not in rest}
    traffic = dram_us(sum(map(aten.bytes_of, read | (rest & larger.outputs.keys()))), device)
    if any(map(aten.is_reduction, rest)):  # mostly a sum over other axes, which is split over two launches
        return 2 * device.costs.launch_us + STRIDED_SLOWDOWN * traffic
    return device.costs.launch_us + traffic


def _is_gathered(node: Node) -> bool:
    while (aten.is_view(node) or aten.is_pointwise(node)) and len(node.all_input_nodes) == 1:
        node = node.all_input_nodes[0]
    return aten.op_of(node) is aten.aten.index


def dram_us(traffic: float, device: Device) -> float:
    return 1e6 * traffic / (device.dram_bandwidth * device.costs.dram_efficiency)
