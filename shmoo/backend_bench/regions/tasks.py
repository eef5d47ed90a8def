"""What runs in the workers. Each keeps both sides of the cases that it compiled."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from schedulers import fuser, torch_internals
from shmoo.backend_bench.regions import checking, measuring
from shmoo.backend_bench.regions.stepping import Compiled, Function, compiled_case
from shmoo.backend_bench.sides import FUSED, LIGER, LIMIT, SIDES
from shmoo.backend_bench.worker import compiling, sharing, timing

_reports: dict[str, list[fuser.Report]] = {}


@contextmanager
def _working_on(name: str, device: str, force: bool, gpu_lock: str) -> Iterator[Compiled]:
    """If this process replaces one that crashed, it compiles the case again, from the caches."""
    sharing.join(gpu_lock)
    try:
        yield compiled_case(name, device, force)
    finally:
        sharing.release(device)


@contextmanager
def _compiling(name: str) -> Iterator[None]:
    """Backward compiles with the forward. Later, all that the forward saved would fill the GPU meanwhile."""
    with fuser.report() as report, torch_internals.compiling_backward_at_once():
        _reports.setdefault(name, []).append(report)
        yield


def build(**case: Any) -> None:
    """Compiles both sides, and runs their forwards."""
    with _working_on(**case) as compiled, _compiling(compiled.case.name):
        for side in SIDES:
            compiled.tangents(side)
            sharing.release(compiled.device)
        checking.load_exact_kernels(compiled)


def warm_up(**case: Any) -> list[dict[str, Any]]:
    """Runs whole steps, which need more memory, and returns the backend's decisions."""
    with _working_on(**case) as compiled, _compiling(compiled.case.name):
        tangents = compiled.tangents()
        for side in SIDES:
            compiled.step(side, tangents)()
            sharing.release(compiled.device)
        if LIGER in compiled.functions:
            with suppress(Exception):  # `beside_liger` meets it again, and says what it is
                compiled.step(LIGER, tangents)()
    return [decision for report in _reports.pop(case["name"]) for decision in compiling.described(report)]


def measure(**case: Any) -> dict[str, Any]:
    with _working_on(**case) as compiled:
        tangents = compiled.tangents()
        errors, same_mask = _errors(compiled, tangents)
        sides: dict[str, dict[str, Any]] = {side: {"errors": errors[side]} for side in SIDES}
        found = {"card": timing.card(compiled.device), "same_mask": same_mask, "sides": sides}
        if compiled.device != "cuda":
            return found
        rounds = measuring.rounds_us(compiled, tangents)
        for side in SIDES:
            sides[side] |= {"rounds_us": rounds[side], **measuring.memory(compiled, side, tangents)}
        return found | {"limit_rounds_us": rounds[LIMIT], "has_liger": LIGER in compiled.functions}


def _errors(
    compiled: Compiled, tangents: Sequence[torch.Tensor]
) -> tuple[dict[str, dict[str, float]], bool | None]:
    """Each side's, and whether they drop the same elements."""
    if not compiled.case.region.drops:
        expected = checking.expected_results(compiled, tangents)
        return {side: checking.errors(compiled, side, tangents, expected) for side in SIDES}, None
    masks = {side: checking.dropout_mask(compiled, side, tangents) for side in SIDES}
    errors = {
        side: checking.errors(compiled, side, tangents, checking.expected_results(compiled, tangents, mask))
        for side, mask in masks.items()
    }
    return errors, torch.equal(*masks.values())


def beside_liger(**case: Any) -> dict[str, Any]:
    with _working_on(**case) as compiled:
        tangents = compiled.tangents()
        errors = checking.errors(compiled, LIGER, tangents, checking.stock_results(compiled, tangents))
        rounds = measuring.rounds_beside_liger_us(compiled, tangents)
        return {
            "rounds_us": rounds[LIGER],
            "fused_rounds_us": rounds[FUSED],
            "extra_bytes": measuring.memory(compiled, LIGER, tangents)["extra_bytes"],
            "distances": errors,
        }


def kernel_us(**case: Any) -> dict[str, dict[str, float]]:
    """For each side, each kernel's time in one forward and backward."""
    if case["device"] != "cuda":
        return {side: {} for side in SIDES}
    with _working_on(**case) as compiled:
        count, calls = measuring.calls(compiled, compiled.tangents(), SIDES)
        lock = sharing.join(case["gpu_lock"])
        totals = {side: timing.kernel_us(partial(_call_all, calls[side]), lock) for side in SIDES}
        del calls
        return {side: {kernel: us / count for kernel, us in totals[side].items()} for side in SIDES}


def _call_all(calls: Sequence[Function]) -> list[object]:
    return [call() for call in calls]
