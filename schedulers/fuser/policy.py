"""Whether a region should run faster here than in Inductor's own kernels."""

from dataclasses import dataclass
from math import hypot
from typing import NamedTuple

import torch
from torch.fx import Node

from heuristics import Device, Problem
from heuristics.arithmetic import ceil_pow2
from heuristics.device import MAX_ACCESS_BYTES, WARP_SIZE
from heuristics.model.cost import prediction
from heuristics.model.geometry import Geometry
from schedulers.codegen.device_library import INTERPRETED
from schedulers.fuser import aten
from schedulers.fuser.boundary import Boundary
from schedulers.fuser.regions import available_from
from schedulers.planning.plans import Plan
from schedulers.torch_internals import compiling

# Inductor holds a row of up to this many elements in registers, and loops over a longer one in each pass.
LONGEST_HELD_ROW = 1024
# It writes a shorter reduction out as pointwise ops, which fuse with anything.
SHORTEST_REDUCTION = 8
# With fewer blocks than this for each SM, Inductor splits a reduction over two launches.
FEWEST_BLOCKS_PER_SM = 2
# About this many of its blocks share an SM, and so this many rows are between their passes in L2.
RESIDENT_BLOCKS_PER_SM = 4
# Its kernels over the time of their own bytes and arithmetic. It waits for each step of a loop, merges
# the lanes of columns through shared memory, and never peels an odd row.
HELD_SLOWDOWN, LOOPED_SLOWDOWN, STRIDED_SLOWDOWN, NARROW_SLOWDOWN = 1.05, 1.2, 1.6, 1.8
# A shorter row does not fill one warp's widest load of 16-bit elements, and its kernel leaves lanes idle.
SHORTEST_FULL_ROW = WARP_SIZE * MAX_ACCESS_BYTES // 2
SHORT_SLOWDOWN = 1.6
# With this much arithmetic beside its indexing, Inductor's pointwise kernel no longer keeps up with memory.
# It then takes this share longer, or more.
HEAVY_PASS_INSTRUCTIONS, LAST_PASS_GAIN = 8, 0.25
# Both estimates are rough, and a region that gains less than this is not worth compiling.
LEAST_GAIN = 1.05


@dataclass(frozen=True)
class Settings:
    cooperative: bool = True
    """Whether a kernel's blocks may wait for each other."""
    force: bool = False
    """Take all that the kernels can run, whether or not that should be faster."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")


def wrong_device(device: torch.device, settings: Settings, runs: bool) -> str | None:
    """With `runs` false, only plans are wanted, and any tensor stands for a GPU's."""
    if device.type == "cpu" and runs and not settings.force:
        return "it is on the CPU"
    if device.type == "cpu" and runs and not INTERPRETED:
        return "it is on the CPU, and TRITON_INTERPRET is not set"
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.cuda is None):
        return "it is not on an NVIDIA GPU"
    return None


def unable(seed: Node) -> str | None:
    source = aten.value_of(seed.args[0])
    if (
        not compiling.is_plain_fake(source)
        or not {source.dtype, aten.first_result(seed).dtype} <= aten.DTYPES
    ):
        return f"the kernels have no {source.dtype}"
    if not all(map(compiling.size_hint, source.shape)):
        return "its input is empty, or has a size that depends on data"
    if all(aten.shape_of(seed.all_input_nodes[0])[dim] == 1 for dim in aten.reduced_dims(seed)):
        return "it reduces one element, which is pointwise"
    return None


class Estimate(NamedTuple):
    """What Inductor's kernels should take."""

    launches: int
    reads: int
    """Of the input, from DRAM."""
    us: float


def inductors_estimate(problem: Problem, device: Device, arithmetic_us: float, gathers: bool) -> Estimate:
    """With `gathers`, it would look a value up anew for each element, one load at a time."""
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
    reads = 1 if stays_in_l2 else problem.passes
    # A sum over other axes is another kernel, and nearly always a split one. So is a shifted read of a row.
    other_sums = len({tuple(map(bool, operand.strides)) for operand in problem.summed})
    shifted = any(operand.table and operand in problem.tiled for operand in problem.operands)
    launches += 2 * other_sums + bool(problem.result_sums) + shifted
    reads += other_sums + shifted
    traffic = problem.moved_bytes + (reads - 1) * problem.input_bytes
    if problem.reduce_size <= LONGEST_HELD_ROW:  # it pads a row to a power of two
        arithmetic_us *= ceil_pow2(problem.reduce_size) / problem.reduce_size
    busy = hypot(_us(traffic, device), arithmetic_us)  # they overlap, as in the model of our own kernels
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


def no_gain(plan: Plan, boundary: Boundary) -> str | None:
    if "float64" in {layout.dtype for layout in plan.layouts}:
        return "it is in float64, whose arithmetic bounds any kernel alike"
    own = prediction(Geometry(plan.problem, plan.params), plan.device)
    cut = _parted(boundary)
    gathers = any(aten.bytes_of(node) < plan.problem.input_bytes and _is_gathered(node) for node in cut)
    theirs = inductors_estimate(plan.problem, plan.device, own.arithmetic, gathers)
    extra = 2 * sum(map(aten.bytes_of, cut))
    ours = own.us + _us(extra, plan.device) + len(cut) * plan.device.costs.launch_us
    if LEAST_GAIN * ours < theirs.us:
        return None
    times = f"a model gives {theirs.us:.1f} us there and {ours:.1f} us here"
    if extra > plan.problem.input_bytes:
        return f"it would part ops that Inductor fuses, and {times}"
    if theirs.launches == theirs.reads == 1:
        return f"Inductor also reads it once, in one kernel: {times}"
    return f"it should be no faster: {times}"


def is_worth_a_pass(plan: Plan, boundary: Boundary) -> bool:
    """For a region with no reduction, which moves the same bytes here as in Inductor's kernel."""
    problem, device = plan.problem, plan.device
    extra = sum(2 * aten.bytes_of(node) for node in _parted(boundary))
    gain = LAST_PASS_GAIN * _us(problem.moved_bytes, device)
    is_heavy = problem.body.instructions >= HEAVY_PASS_INSTRUCTIONS and problem.accumulator_itemsize == 4
    return is_heavy and gain > _us(extra, device) + (1 + bool(extra)) * device.costs.launch_us


def _is_gathered(node: Node) -> bool:
    while (aten.is_view(node) or aten.is_pointwise(node)) and len(node.all_input_nodes) == 1:
        node = node.all_input_nodes[0]
    return aten.op_of(node) is aten.aten.index


def _parted(boundary: Boundary) -> set[Node]:
    """Inductor cannot fuse across the op, so these go through memory only because of it."""
    return {available_from(node) for node, _ in boundary.inputs if not aten.is_stored(node)}


def _us(traffic: float, device: Device) -> float:
    return 1e6 * traffic / (device.dram_bandwidth * device.costs.dram_efficiency)
