"""A region's default kernel against a few other schedules, and against Inductor's kernels for its maths.

A contest is held when the region first runs, since only then are its real inputs known.
"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from heuristics import ReductionParams, candidates, predicted_us
from schedulers.codegen.device_library import INTERPRETED
from schedulers.codegen.program import generate
from schedulers.fuser.autotuning import verdicts
from schedulers.fuser.autotuning.copies import Copies
from schedulers.fuser.autotuning.verdicts import Verdict
from schedulers.fuser.lower.call import Call
from schedulers.fuser.lower.last_resort import by_inductor
from schedulers.measuring import timers
from schedulers.planning import preferences
from schedulers.planning.plans import Plan
from schedulers.planning.tensors import TensorSpec
from schedulers.runtime.compiler import compile_ahead
from schedulers.runtime.dispatch import Scheduled
from schedulers.runtime.prepared import Kernel
from schedulers.torch_internals import inductor_ir, is_capturing, outside_the_graph

log = logging.getLogger("schedulers.fuser")

RIVALS = 8  # each takes a second or two of one core to compile
# Two timings of one short kernel differ by about this much, with the place of its workspace.
LEAST_GAIN = 1.03
FINAL_TURNS = 4
SAMPLE_MS = 3.0
# The host takes this long to call a graph of Inductor's. Only a longer kernel or a CUDA graph hides that.
INDUCTORS_CALL_US = 100


class Region(NamedTuple):
    call: Call
    plan: Plan
    sizes: Sequence[int]
    specs: Sequence[TensorSpec]
    tensors: Mapping[str, Tensor]

    @property
    def device(self) -> torch.device:
        return next(iter(self.tensors.values())).device

    def kernel(self, params: ReductionParams | None, may_fall_back: bool = False) -> Kernel:
        """With no `params`, Inductor's."""
        if params is None:
            return by_inductor(self.call.text, (*self.sizes,), (*self.specs,), self.device, True)
        return Scheduled(self.plan.subject, self.device, params, self.call.pins if may_fall_back else None)


def is_open(call: Call, static: bool) -> bool:
    """Sizes that change would be tuned without end. And the winner would depend on the batch's size."""
    return static and "batch_invariant" not in call.pins


def winner(region: Region, default: Scheduled, in_graphs: bool) -> tuple[Verdict | None, Kernel]:
    """The default stays unless another is measured to be faster. `in_graphs` is for CUDA graphs."""
    plan, capturing = region.plan, can_time(region.device) and is_capturing()
    entrants: list[ReductionParams | None] = [*_rivals(region, default.params)]
    if _are_apart(region) and (in_graphs or plan.predicted_us > INDUCTORS_CALL_US):
        entrants.append(None)
    name = verdicts.name_for(plan.device.name, plan.subject.to_data(), region.sizes, default.params, entrants)
    verdict = verdicts.recall(name)
    if verdict and verdict.params not in (default.params, *entrants):
        verdict = None
    if not verdict and not capturing and can_time(region.device):
        try:
            verdict = outside_the_graph(partial(_hold, region, default, entrants))
            verdicts.remember(name, verdict)
        except (torch.OutOfMemoryError, timers.Disturbed) as error:
            log.warning("%s is not tuned: %s", region.call.fusion.name, error)
    # Inductor's kernels tune themselves when they first run, which a capture forbids.
    if not verdict or verdict.params == default.params or (capturing and verdict.params is None):
        return verdict, default
    return verdict, region.kernel(verdict.params, may_fall_back=True)


def can_time(device: torch.device) -> bool:
    return device.type == "cuda" and not INTERPRETED


def time_us(calls: Sequence[timers.Call], turns: int) -> list[float]:
    def make() -> list[timers.Timer]:
        spacer, pool = timers.spacer_on(torch.cuda.current_device()), torch.cuda.graph_pool_handle()
        return [timers.GraphTimer([call], spacer, pool) for call in calls]

    return [timing.time_us for timing in timers.in_turns(make, turns, SAMPLE_MS)]


def _rivals(region: Region, default: ReductionParams) -> list[ReductionParams]:
    """Of the schedules that a sweep would try, those that should be fastest."""
    problem, card = region.plan.problem, preferences.usable(region.plan.device)
    others = [params for params in candidates(problem, card, **region.call.pins) if params != default]
    return sorted(others, key=partial(predicted_us, problem, card))[:RIVALS]


def _are_apart(region: Region) -> bool:
    """Inductor may read an input again after it has written a result."""
    starts = {name: tensor.untyped_storage().data_ptr() for name, tensor in region.tensors.items()}
    return all([*starts.values()].count(starts[name]) == 1 for name in region.call.fusion.outputs)


def _hold(region: Region, default: Scheduled, entrants: Sequence[ReductionParams | None]) -> Verdict:
    on_gpu = region.device.type == "cuda"
    with torch.cuda.device(region.device) if on_gpu else nullcontext():
        if on_gpu:
            torch.cuda.synchronize()  # the inputs may be written on another stream
            _compile_ahead(region.plan, entrants)
        scalars = {f"n{number}": size for number, size in enumerate(region.sizes)}
        copies = Copies(region.call.fusion, region.tensors, scalars, default)
        # Inductor's come last, and so compile first: ours are compiling elsewhere meanwhile.
        admitted = {params: _admitted(region, params, copies) for params in reversed(entrants)}
        calls = {default.params: copies.call(default)} | {p: call for p, call in admitted.items() if call}
        heat = dict(zip(calls, time_us(list(calls.values()), 1), strict=True))
        best = min(heat, key=heat.__getitem__)
        default_us = heat[default.params]
        if heat[best] * LEAST_GAIN < default_us:  # the best of many may only have been lucky
            default_us, best_us = time_us([calls[default.params], calls[best]], FINAL_TURNS)
            if best_us * LEAST_GAIN < default_us:
                return Verdict(best, best_us, default_us)
        return Verdict(default.params, default_us, default_us)


def _compile_ahead(plan: Plan, entrants: Sequence[ReductionParams | None]) -> None:
    if pool := inductor_ir.compile_pool():
        for params in filter(None, entrants):
            with suppress(ValueError):
                program = generate(plan.subject.resolved, plan.problem, params, plan.device)
                compile_ahead(pool, program, plan.device, inductor_ir.pool_has_started)


def _admitted(region: Region, params: ReductionParams | None, copies: Copies) -> timers.Call | None:
    """Its call, if it runs and is right."""
    try:
        kernel = region.kernel(params)
        if not (fault := copies.fault(kernel)):
            return copies.call(kernel)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:  # Inductor's errors are of many types
        fault = str(error)
    log.info("%s will not run with %s: %s", region.call.fusion.name, params or "Inductor's kernels", fault)
    return None
