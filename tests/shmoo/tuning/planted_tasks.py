"""The real tasks, with faults planted in the kernels of the first few candidates."""

import os
from dataclasses import replace

from heuristics import Device, ReductionParams, candidates
from schedulers.runtime.dispatch import INTERPRETED_DEVICE
from schedulers.runtime.probe import probe_device
from shmoo.measure import building
from shmoo.measure.case import Case
from shmoo.measure.tasks import check, final, handshake, measure, prepare
from shmoo.workload import Workload

__all__ = ["build", "check", "final", "handshake", "measure", "prepare"]

ENDLESS, ILLEGAL, ABORT, UNWRITTEN = 1, 2, 3, 4
START = "    split, splits = "
EDITS = {
    ENDLESS: (
        START,
        f"    while tl.load(weight_ptr, volatile=True) > 0:\n        tl.debug_barrier()\n{START}",
    ),
    ILLEGAL: (START, f"    tl.store(mean_ptr + (1 << 44), 0.0)\n{START}"),
    UNWRITTEN: ("tl.float16), mask", "tl.float16), mask & (position > 0)"),
}

_program = Case.program


def _planted_program(case, params):
    program = _program(case, params)
    card = probe_device() if case.device.type == "cuda" else INTERPRETED_DEVICE
    if edit := EDITS.get(candidates(case.workload.problem(), card).index(params)):
        assert edit[0] in program.code.source
        return replace(program, code=program.code._replace(source=program.code.source.replace(*edit)))
    return program


Case.program = _planted_program


def build(workload, params, device, inspect):
    if candidates(Workload(*workload).problem(), Device.from_dict(device))[
        ABORT
    ] == ReductionParams.from_dict(params):
        os.abort()
    return building.build(workload, params, device, inspect)
