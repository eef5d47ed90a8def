"""How long a region should take in our kernel, and in Inductor's own."""

from typing import NamedTuple

from torch.fx import Node

from heuristics import Device
from heuristics.model.cost import prediction
from heuristics.model.geometry import Geometry
from schedulers.fuser import aten, largest
from schedulers.fuser.aten import available_from
from schedulers.fuser.partition import parting
from schedulers.fuser.partition.inductor_time import (
    STRIDED_SLOWDOWN,
    Estimate,
    Traits,
    dram_us,
    inductors_estimate,
)
from schedulers.fuser.regions import moves
from schedulers.fuser.regions.boundary import Boundary
from schedulers.fuser.regions.domain import leaves
from schedulers.fuser.regions.region import Region
from schedulers.planning.plans import Plan


class Cost(NamedTuple):
    us: float
    """Of our kernel, and of what Inductor must do only because of it."""
    parted_bytes: int
    """What is written and read back only because Inductor cannot fuse across our kernel."""
    theirs: Estimate
    added_bytes: int
    """Of the inputs that are in memory only because of our kernel, all at once."""


def cost_of(plan: Plan, region: Region, boundary: Boundary) -> Cost:
    own, before = prediction(Geometry(plan.problem, plan.params), plan.device), parting.inputs(boundary)
    ops, problem = set(map(aten.op_of, boundary.computed)), plan.problem
    traits = Traits(
        gathers=any(aten.bytes_of(node) < problem.input_bytes and _is_gathered(node) for node in before),
        softmax=aten.prims.prepare_softmax_online in ops or {aten.aten.amax, aten.aten.exp} <= ops,
        top_k=largest.OP in ops,
        pools=bool(ops & moves.POOLS and problem.accumulators),
        length_varies=not isinstance(region.domain.reduce_size, int),
        joins_groups=any(_joins_groups(region, node) for node in boundary.computed),
        spared_sum=bool(plan.fusion.stages) and not problem.accumulators,
        more_passes=plan.subject.spared_passes,
    )
    theirs = inductors_estimate(problem, plan.device, own, traits)
    parted = list(map(_parted_bytes, (*before, *parting.outputs(region, boundary))))
    if theirs.launches == 1 and parting.leaves_a_pass(region, boundary):
        parted.append(plan.problem.input_bytes)
    us = own.us + dram_us(sum(parted), plan.device) + len(parted) * plan.device.costs.launch_us
    return Cost(us, sum(parted), theirs, sum(map(aten.bytes_of, before)))


def _parted_bytes(node: Node) -> int:
    """What is moved to make it in a kernel of its own. A pooling reads more than it gives, and slowly."""
    if aten.op_of(node) not in moves.POOLS:
        return 2 * aten.bytes_of(node)
    return round(STRIDED_SLOWDOWN * (aten.bytes_of(node) + aten.bytes_of(node.all_input_nodes[0])))


def rest_us(larger: Boundary, smaller: Boundary, device: Device) -> float:
    """Inductor's time for what a smaller region leaves of a larger one."""
    rest = set(larger.computed).difference(smaller.computed)
    read = {available_from(arg) for node in rest for arg in aten.tensor_arguments(node) if arg not in rest}
    traffic = dram_us(sum(map(aten.bytes_of, read | (rest & larger.outputs.keys()))), device)
    if any(map(aten.is_reduction, rest)):  # mostly a sum over other axes, which is split over two launches
        return 2 * device.costs.launch_us + STRIDED_SLOWDOWN * traffic
    return device.costs.launch_us + traffic


def _joins_groups(region: Region, node: Node) -> bool:
    member = region.members[node]
    mixes = any(len({axis.reduced for axis in leaves(dim)}) > 1 for dim in member.place)
    return mixes and member.stage > 0 and aten.is_pointwise(node) and len(member.arguments) > 1


def _is_gathered(node: Node) -> bool:
    while (aten.is_view(node) or aten.is_pointwise(node)) and len(node.all_input_nodes) == 1:
        node = node.all_input_nodes[0]
    return aten.op_of(node) is aten.aten.index
