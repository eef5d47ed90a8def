"""What to try when a card cannot run a pick. Ops, plans and regions all come this way.

The heuristics only estimate what a kernel needs. The compiled kernel is the truth, so a pick may turn out not
to compile, load or launch. Each next schedule then does without more, down to one that needs next to nothing.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from heuristics import Device, Problem, ReductionParams, schedule
from heuristics.device import MAX_REGISTERS_PER_THREAD
from schedulers.codegen.program import generate
from schedulers.runtime.compiler import ResourceUse, Unrunnable, check_resident, compile_for, resource_use

if TYPE_CHECKING:
    from schedulers.planning.plans import Plan

# What is given up, in this order.
RETREATS: tuple[dict[str, Any], ...] = (
    # Tiles in shared memory.
    {"num_stages": 1, "shared_tiles": 0, "clustered": False, "staged": False},
    # Blocks that wait for each other, and so must all be on the card at once.
    {"cooperative": False},
    # All that makes a kernel long or a tile large.
    {
        "grouped": False,
        "peeled": False,
        "finishes_sums": False,
        "persistent": False,
        "cached_tiles": 0,
        "unroll_factor": 1,
        "rows_per_thread": 1,
        "vectorize_factor": 1,
        "num_warps": 4,
        "register_limit": MAX_REGISTERS_PER_THREAD,
    },
)


def next_schedules(
    problem: Problem, card: Device, refused: ReductionParams, pins: Mapping[str, Any]
) -> Iterator[ReductionParams]:
    """Each differs from those before it, and keeps the caller's `pins`."""
    tried, pins, params = {refused}, dict(pins), refused
    for retreat in RETREATS:
        for name, value in retreat.items():
            with suppress(ValueError):  # the problem or a pin needs that feature
                params = schedule(problem, card, **{name: value, **pins})
                pins.setdefault(name, value)
        if params not in tried:
            tried.add(params)
            yield params


class Fit(NamedTuple):
    params: ReductionParams | None
    """The first schedule that the card can hold. None if there is none."""
    refusals: list[str]
    """Why each schedule before it was given up."""
    kernels: list[ResourceUse]


def fit(plan: "Plan") -> Fit:
    """Compiles a plan for its card, and falls back as a run would. Needs no GPU."""
    card, refusals = plan.device, list[str]()
    rest = () if plan._pins is None else next_schedules(plan.problem, card, plan.params, plan._pins)
    for params in chain([plan.params], rest):
        try:
            kernels = []
            for step in generate(plan.subject.resolved, plan.problem, params, card).chain:
                for phases in step.gpu_launches:
                    kernels.append(use := resource_use(compile_for(card, step.code, phases)))
                    check_resident(card, step, use.registers, use.shared_bytes)
            return Fit(params, refusals, kernels)
        except Unrunnable as refusal:
            refusals.append(str(refusal))
    return Fit(None, refusals, [])
