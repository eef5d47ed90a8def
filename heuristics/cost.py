"""How long a schedule should take: launches, exchanges, and the bytes that it moves."""

from math import prod

from heuristics.device import Device
from heuristics.geometry import Geometry
from heuristics.params import ReductionParams
from heuristics.problem import Problem

# A kernel in a CUDA graph that loads, reduces and stores one tile.
LAUNCH_US = 1.8
# A trip to L2 and back for each step of an exchange.
EXCHANGE_US = {"none": 0.0, "mailbox": 1.2, "barrier": 1.8, "last_arriver": 1.5, "launches": LAUNCH_US}
# What a stream of reads and writes reaches of the data sheet's bandwidth.
DRAM_EFFICIENCY = 0.8
# The L2 has two halves, and data that all SMs read is in both.
USABLE_L2 = 0.5
# With this share of the SMs at work, DRAM is the limit.
SATURATING_SMS = 0.75


def predicted_us(problem: Problem, device: Device, params: ReductionParams) -> float:
    """A model's estimate of the GPU time in a CUDA graph, in µs. It is no measurement."""
    geometry = Geometry(problem, params)
    problem = geometry.problem
    elements = prod(problem.extents)
    moved = sum(
        (o.is_read + o.output)
        * o.itemsize
        * prod(n for n, stride in zip(problem.extents, o.strides, strict=True) if stride)
        for o in problem.operands
    )
    # Of what one entrance streams, the tail is still in L2 when the next pass reads it backwards.
    streamed = problem.input_bytes * geometry.streamed_steps / geometry.steps
    reread = (problem.passes - 1) * max(0, streamed - USABLE_L2 * device.l2_bytes * params.entrances)
    parts = (
        geometry.groups / problem.keep_size
        if problem.sums_across
        else params.grid_splits / problem.reduce_size
    )
    partial_sums = 2 * len(problem.summed) * problem.accumulator_itemsize * elements * parts
    busy = min(1, geometry.blocks / (SATURATING_SMS * device.sm_count))
    seconds = (moved + reread + partial_sums) / (DRAM_EFFICIENCY * device.dram_bandwidth * busy)
    exchanges = len(problem.accumulators) * (params.entrances if params.cooperative else 1)
    return LAUNCH_US * (1 + bool(problem.summed)) + exchanges * EXCHANGE_US[geometry.exchange] + seconds * 1e6
