"""The time and the memory that a step takes on the GPU."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch
import triton

from heuristics.arithmetic import clamp
from schedulers.measuring.garbage import collector_paused
from shmoo.backend_bench.sides import ROUNDS, in_turns
from shmoo.backend_bench.worker.sharing import GpuLock

PROFILED_CALLS = 3
# One side's turn at the GPU. A short one is more often left alone.
TURN_MS, MOST_STEPS = 4.0, 100
# Other workers wait for the GPU to time anything, but not to run a step once, and that only ever adds time.
# So rounds are added, within this time, until the fastest ones are this close to each other.
MOST_TIMING_MS, STEADY = 1000.0, 1.015


def card(device: str) -> str:
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    return f"{name}, torch {torch.__version__}, Triton {triton.__version__}"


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


def calm_rounds_us(steps: Mapping[str, Callable[[], object]]) -> dict[str, list[float]]:
    """Each side's time for a step, in the rounds that were disturbed least. A round has a turn for each."""
    count = clamp(int(TURN_MS / max(mean_ms(step, 1) for step in steps.values())), 1, MOST_STEPS)
    rounds, spent_ms = list[tuple[float, ...]](), 0.0
    while True:
        turns = in_turns(lambda side: mean_ms(steps[side], count), 2, list(steps))  # there and back
        rounds += zip(*turns.values(), strict=True)
        spent_ms += (count + 1) * sum(map(sum, turns.values()))
        calm = list(zip(*sorted(rounds, key=sum)[:ROUNDS], strict=True))
        is_steady = all(max(times) < STEADY * min(times) for times in calm)
        if len(rounds) >= ROUNDS and (is_steady or spent_ms > MOST_TIMING_MS):
            return {side: [1000 * ms for ms in times] for side, times in zip(steps, calm, strict=True)}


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
    spans = sorted((event.time_range.start, event.time_range.end, event.name) for event in kernels)
    each, uneven = divmod(len(spans), PROFILED_CALLS)
    if uneven or not each:
        return {name: total / PROFILED_CALLS for name, total in own_times(spans).items()}
    # The least, since another worker's first step may interrupt any of the calls.
    calls = [own_times(spans[start : start + each]) for start in range(0, len(spans), each)]
    return {name: min(call.get(name, 0.0) for call in calls) for name in own_times(spans)}


def own_times(spans: Iterable[tuple[float, float, str]]) -> dict[str, float]:
    """From starts, ends and names. A kernel that starts early is only waiting for the one before."""
    totals: dict[str, float] = defaultdict(float)
    busy_until = float("-inf")
    for start, end, name in sorted(spans):
        if end > (start := max(start, busy_until)):
            totals[name] += end - start
            busy_until = end
    return dict(sorted(totals.items(), key=lambda each: -each[1]))
