"""What the workers of all contests do."""

import fcntl
import time
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton

from schedulers import fuser, torch_internals
from shmoo.contest.sides import FUSED
from shmoo.measure.building import keep_triton_settings

PROFILED_CALLS = 3


class GpuLock:
    """Held by one worker at a time, while it times kernels."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "a")  # noqa: SIM115 - it lasts as long as the process
        self.waited_seconds = 0.0

    def __enter__(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()  # an earlier kernel that hangs must not hold up the other workers
        start = time.monotonic()
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self.waited_seconds += time.monotonic() - start

    def __exit__(self, *exception: object) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)


@cache
def join(gpu_lock: str) -> GpuLock:
    """Sets this process up to compile beside others. Inductor times variants of a kernel in its first run."""
    keep_triton_settings()
    torch_internals.tune_while_holding(lock := GpuLock(gpu_lock))
    return lock


def compiled(module: torch.nn.Module, side: str, force: bool) -> Callable[..., Any]:
    """As a user of that side would compile it."""
    if side == FUSED:
        return torch.compile(module, backend=fuser.backend, options={"schedulers.force": force})
    return torch.compile(module)


def card(device: str) -> str:
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    return f"{name}, torch {torch.__version__}, Triton {triton.__version__}"


def release(device: str) -> None:
    """Leaves the GPU's memory to other workers."""
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def described(report: fuser.Report) -> list[dict[str, Any]]:
    """The decisions as JSON, each with the `text` that it prints as."""
    return [
        {name: getattr(decision, name) for name in ("layer", "op", "shape", "taken", "fused", "reason")}
        | {
            "params": decision.params and decision.params.to_dict(),
            "backward_params": decision.backward_params and decision.backward_params.to_dict(),
            "text": str(decision),
        }
        for decision in report.decisions
    ]


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The norm of the difference over the expected norm; where that is zero, the former alone."""
    expected = expected.double()
    return float((found.double() - expected).norm()) / (float(expected.norm()) or 1.0)


def kernel_us(call: Callable[[], object], lock: GpuLock) -> dict[str, float]:
    """Each kernel's time in one call, the longest first."""
    # The profiler takes a second to start, which workers can spend side by side.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile, lock:
        for _ in range(PROFILED_CALLS):
            call()
        torch.cuda.synchronize()
    totals: Counter[str] = Counter()
    for event in profile.key_averages():
        totals[event.key] += event.self_device_time_total
    return {name: total / PROFILED_CALLS for name, total in totals.most_common() if total}
