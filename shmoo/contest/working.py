"""What the workers of all contests do."""

import faulthandler
import fcntl
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from math import hypot
from typing import Any

import torch
import triton

from schedulers import fuser, torch_internals
from shmoo.contest.sides import FUSED
from shmoo.measure.building import keep_triton_settings
from shmoo.measure.garbage import collector_paused

PROFILED_CALLS = 3
# A worker that holds the GPU this long has a kernel that hangs. It exits before the others run out of time.
LONGEST_HOLD_SECONDS, STANDARD_ERROR = 60, 2
# The gradient of a layer's experts would take tens of gigabytes in float64.
PIECE_ELEMENTS = 1 << 25
# Layers keep a probability of dropping something, or the size of some noise, under many names.
RANDOM_RATES = ("drop", "jitter")


class GpuLock:
    """Held by one worker at a time, while it times kernels."""

    def __init__(self, path: str) -> None:
        self._file = open(path, "a")  # noqa: SIM115 - it lasts as long as the process
        self._depth, self.waited_seconds = 0, 0.0

    def __enter__(self) -> None:
        if not self._depth:  # else Inductor is timing a kernel within a step that is being measured
            self._acquire()
        self._depth += 1

    def _acquire(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()  # an earlier kernel that hangs must not hold up the other workers
        start = time.monotonic()
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self.waited_seconds += time.monotonic() - start
        faulthandler.dump_traceback_later(LONGEST_HOLD_SECONDS, exit=True, file=STANDARD_ERROR)

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            faulthandler.cancel_dump_traceback_later()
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


def stop_dropout(model: torch.nn.Module) -> None:
    """Eager and compiled steps would drop other elements."""
    for module in model.modules():
        if "Dropout" in type(module).__name__ and hasattr(module, "p"):
            vars(module)["p"] = 0.0
        for owner in (module, getattr(module, "config", None)):
            settings = getattr(owner, "__dict__", {})
            for name, value in settings.items():
                if type(value) is float and any(word in name for word in RANDOM_RATES):
                    settings[name] = 0.0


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
    pairs = zip(_pieces(found), _pieces(expected), strict=True)
    return hypot(*(float((own - other).norm()) for own, other in pairs)) / (norm(expected) or 1.0)


def norm(tensor: torch.Tensor) -> float:
    return hypot(*(float(piece.norm()) for piece in _pieces(tensor)))


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    return (piece.double() for piece in tensor.detach().flatten().split(PIECE_ELEMENTS))


def captured(step: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """On the current stream, where the step has run before. That cannot be the default one."""
    graph = torch.cuda.CUDAGraph()
    with collector_paused(), torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()
    return graph


def waits_for_gpu(step: Callable[[], object]) -> bool:
    """Such a step cannot be a CUDA graph, and a capture that fails spoils the process."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def mean_ms(step: Callable[[], object], count: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    step()  # takes the switch from another process, and hides the next launch
    start.record()
    for _ in range(count):
        step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / count


def added_bytes(step: Callable[[], object]) -> int:
    """The most that the step's own tensors take. The allocator may hand out more, by luck."""
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    step()
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)


def kernel_us(call: Callable[[], object], lock: GpuLock) -> dict[str, float]:
    """Each kernel's time in one call, the longest first."""
    # The profiler takes a second to start, which workers can spend side by side.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile, lock:
        for _ in range(PROFILED_CALLS):
            call()
        torch.cuda.synchronize()
    kernels = [e for e in profile.events() if e.device_type.name == "CUDA" and not e.is_user_annotation]
    totals = own_times((event.time_range.start, event.time_range.end, event.name) for event in kernels)
    return {name: total / PROFILED_CALLS for name, total in totals.items()}


def own_times(spans: Iterable[tuple[float, float, str]]) -> dict[str, float]:
    """From starts, ends and names. A kernel that starts early is only waiting for the one before."""
    totals: dict[str, float] = defaultdict(float)
    busy_until = float("-inf")
    for start, end, name in sorted(spans):
        if end > (start := max(start, busy_until)):
            totals[name] += end - start
            busy_until = end
    return dict(sorted(totals.items(), key=lambda each: -each[1]))
