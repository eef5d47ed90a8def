"""Time a plan by itself, as a sweep would, to check the time that the cost model predicts for it."""

from functools import partial
from statistics import median

import torch

from schedulers import Plan
from schedulers.measuring.timers import FEWEST_ROUNDS, Call
from schedulers.planning.signature import Signature
from schedulers.planning.tensors import Layout
from shmoo.backend_bench.worker.sharing import GpuLock
from shmoo.measure.case import allocate, scalars_of
from shmoo.measure.footprint import input_sets
from shmoo.measure.timing import timer_factory
from shmoo.workload import Workload

TIMER, L2 = "spaced", "rotate"
TRIES = 3  # another worker's first step may slow any of them


def measured_us(plan: Plan, lock: GpuLock) -> float:
    workload, signature = Workload.of_plan(plan), Signature.of(plan.subject)
    scalars = {name: value for name, value in scalars_of(workload).items() if name in signature.scalars}
    layouts = [layout for layout in plan.layouts if layout.name in (*signature.inputs, *signature.outputs)]

    def on_new_tensors() -> Call:
        return partial(plan.run, **{layout.name: _filled(layout) for layout in layouts}, **scalars)

    (first := on_new_tensors())()  # this may compile it, which no other worker should wait for
    with lock:
        others = [on_new_tensors() for _ in range(input_sets(workload, plan.device.l2_bytes, L2) - 1)]
        timer = timer_factory(TIMER, L2)([first, *others])
        return min(median(timer.rounds(FEWEST_ROUNDS)) for _ in range(TRIES))


def _filled(layout: Layout) -> torch.Tensor:
    """Zero is a valid index into anything, and one has a logarithm and a reciprocal."""
    tensor = allocate(layout, torch.device("cuda"))
    tensor.as_strided([layout.span], [1]).fill_(int(tensor.is_floating_point()))
    return tensor
