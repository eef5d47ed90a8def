"""Which candidate to take, if any."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from math import prod
from typing import NamedTuple

from torch.fx import Node

from heuristics.model.geometry import Geometry
from heuristics.model.sectors import wasted_bytes
from schedulers.fuser import aten
from schedulers.fuser.inductor_fixes.short_sums import is_short_sum
from schedulers.fuser.partition import costs
from schedulers.fuser.partition.candidates import Candidate, Refusal
from schedulers.fuser.partition.inductor_time import dram_us
from schedulers.fuser.regions.moves import MAX_POOLS, MOST_PARTS, MOVES, POOLS
from schedulers.fuser.settings import Settings
from schedulers.torch_internals import compiling

# Both estimates are rough, and a region that gains less than this is not worth compiling.
LEAST_GAIN = 1.05
# With this much arithmetic beside its indexing, Inductor's pointwise kernel no longer keeps up with memory.
# It then takes this share longer, or more.
HEAVY_PASS_INSTRUCTIONS, LAST_PASS_GAIN = 8, 0.25
# One large input that is stored only for our kernel can lend a result its memory. More raise the peak.
MOST_ADDED_TENSORS = 1.5
# If even the largest tensor's elements are used this often, loads from the caches bound either side's kernel.
# Neither estimate counts those.
MOST_REUSE = 4


class Verdict(NamedTuple):
    taken: Candidate | None = None
    reason: str = ""
    """Why none is taken."""
    left: Candidate | None = None
    """If none is taken, the largest that could have run."""


def unable(seed: Node, settings: Settings) -> str | None:
    """Why a reduction has no candidates at all."""
    source = aten.value_of(seed.args[0])
    if elsewhere := settings.wrong_device(source.device):
        return elsewhere
    if not compiling.is_plain_fake(source):
        return "its input is no plain, dense tensor"
    if lacking := {source.dtype, aten.first_result(seed).dtype} - aten.DTYPES:
        return f"the kernels have no {lacking.pop()}"
    if not all(map(compiling.size_hint, source.shape)):
        return "its input is empty, or has a size that depends on data"
    if all(aten.shape_of(seed.all_input_nodes[0])[dim] == 1 for dim in aten.reduced_dims(seed)):
        return "it reduces one element, which is pointwise"
    if not (settings.force or settings.batch_invariant) and is_short_sum(seed):
        return "it adds up a few rows that are looked up, which is faster as pointwise additions"
    if not compiling.writes_python():
        return "the kernels are launched from Python, which Inductor's wrapper here is not"
    return None


def choose(
    candidates: Iterable[Candidate | Refusal], force: bool, verify: Callable[[Candidate], Refusal | None]
) -> Verdict:
    """The first that can run and that pays. `verify` is slow, so only a candidate that would win gets it."""
    verdict: Verdict | None = None
    refusals = []
    for candidate in candidates if force else _with_moves_only_if_faster(candidates):
        if isinstance(candidate, Refusal):
            refusals.append(candidate)
        elif not force and (reason := _no_gain(candidate, verdict.left if verdict else None)):
            verdict = verdict or Verdict(None, reason, candidate)
            if _cannot_be_beaten(candidate):
                break
        elif refusal := verify(candidate):
            refusals.append(refusal)
        else:
            return Verdict(candidate)
    return verdict or Verdict(None, refusals[0].reason)


def _with_moves_only_if_faster(candidates: Iterable[Candidate | Refusal]) -> Iterator[Candidate | Refusal]:
    """Loads at computed indices may cost us more than a kernel of Inductor's for them would."""
    rest = iter(candidates)
    for first in islice(rest, 1):
        if isinstance(first, Refusal) or not _moves_in(first):
            yield first
        elif _would_spill(first):
            yield Refusal("the loads of a window leave no registers to hold tiles between passes")
        elif isinstance(second := next(rest, None), Candidate) and _is_the_same_but_faster(second, first):
            yield second
        else:
            yield from filter(None, (first, second))
    yield from rest


def _moves_in(candidate: Candidate) -> bool:
    return any(
        aten.op_of(node) in MOVES and not aten.half_taken(node) for node in candidate.boundary.computed
    )


def _would_spill(candidate: Candidate) -> bool:
    """The assembler starts the loads of all held tiles early, which no estimate of ours counts."""
    problem = candidate.replacement.plan.problem
    return problem.passes > 1 and any(operand.loads > MOST_PARTS for operand in problem.tiled)


def _is_the_same_but_faster(smaller: Candidate, larger: Candidate) -> bool:
    reductions = [set(filter(aten.is_reduction, each.boundary.computed)) for each in (smaller, larger)]
    # A pad of the result, as for shifted logits, would be one more read and write, which no cost has.
    pads = any(
        aten.op_of(node) in MOVES for node in larger.boundary.outputs.keys() - set(smaller.boundary.computed)
    )
    return (
        reductions[0] == reductions[1]
        and not pads
        and smaller.cost.us < larger.cost.us
        and not _no_gain(smaller, None)
    )


def _no_gain(candidate: Candidate, larger: Candidate | None) -> str | None:
    """`larger` could have run, but did not pay."""
    plan, cost = candidate.replacement.plan, candidate.cost
    if "float64" in {layout.dtype for layout in plan.layouts}:
        return "it is in float64, whose arithmetic bounds any kernel alike"
    elements = plan.problem.elements
    is_looked_up = any(operand.table for operand in plan.problem.operands)
    if elements >= MOST_REUSE * max(prod(layout.shape) for layout in plan.layouts) and not is_looked_up:
        return "it is a matrix product, written as a sum over broadcast tensors, which the model cannot price"
    if cost.added_bytes > MOST_ADDED_TENSORS * elements * plan.problem.itemsize:
        return "it would need several large tensors in memory that Inductor never stores"
    if LEAST_GAIN * cost.us < cost.theirs.us:
        # Inductor would have fused the rest of the larger region with it, and now cannot.
        rest_us = costs.rest_us(larger.boundary, candidate.boundary, plan.device) if larger else 0
        if not larger or LEAST_GAIN * (cost.us + rest_us) < larger.cost.theirs.us:
            return None
    times = f"a model gives {cost.theirs.us:.1f} us there and {cost.us:.1f} us here"
    if cost.parted_bytes > plan.problem.input_bytes:
        return f"it would part ops that Inductor fuses, and {times}"
    if _cannot_be_beaten(candidate):
        return f"Inductor also reads it once, in one kernel: {times}"
    return f"it should be no faster: {times}"


def _cannot_be_beaten(candidate: Candidate) -> bool:
    """If Inductor reads all of it once, in one kernel, then two kernels can only be slower."""
    return candidate.cost.theirs.launches == candidate.cost.theirs.reads == 1


def is_worth_a_pass(candidate: Candidate) -> bool:
    """For a region with no reduction, which moves the same bytes here as in Inductor's kernel."""
    problem, device = candidate.replacement.plan.problem, candidate.replacement.plan.device
    extra, gain = candidate.cost.parted_bytes, LAST_PASS_GAIN * dram_us(problem.moved_bytes, device)
    is_heavy = problem.body.instructions >= HEAVY_PASS_INSTRUCTIONS and problem.accumulator_itemsize == 4
    pools = POOLS.intersection(map(aten.op_of, candidate.boundary.computed))
    if pools - MAX_POOLS and problem.max_vectorize_factor() == 1:
        return False  # no vector shares the indices' arithmetic, and Inductor's has the sizes compiled in
    wasted = wasted_bytes(Geometry(problem, candidate.replacement.plan.params))
    return is_heavy and gain > dram_us(extra + wasted, device) + (1 + bool(extra)) * device.costs.launch_us
