"""max-autotune against the default mode, on ten slices of the zoo, and in a second process. Needs a GPU.

python benchmarks/tuned_slices.py [SLICE ...]

All sides use the backend, and are timed in CUDA graphs. Inductor tunes its own kernels in that mode too, so
one side has only that. To save minutes, matrix products and convolutions stay with their libraries, and
Inductor does not search around its best variants. The slices run side by side, on a core each.
"""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from statistics import geometric_mean, median
from typing import Any, NamedTuple
from unittest import mock

import torch
from ten_slices import chosen_slices, cut_for

from schedulers import fuser, leave_sms_free
from schedulers.fuser.autotuning import contest
from shmoo.backend_bench.worker import compiling, sharing, timing
from shmoo.backend_bench.zoo.slice_module import BuiltSlice
from shmoo.backend_bench.zoo.stepping import Step

TUNED = {"max_autotune": True, "max_autotune_gemm_backends": "ATEN", "max_autotune_conv_backends": "ATEN"}
DEFAULT, INDUCTOR_TUNED, ALL_TUNED = "default", "Inductor tuned", "all tuned"
PROCESSES = ("first", "second")


class Measured(NamedTuple):
    step_us: dict[str, float]
    timings: int
    """How often the process timed a region's candidates."""

    @property
    def speed(self) -> float:
        return self.step_us[DEFAULT] / self.step_us[ALL_TUNED]

    def __str__(self) -> str:
        sides = ", ".join(f"{side} {us:.1f} µs" for side, us in self.step_us.items())
        return f"{sides}: {self.speed:.3f}×; {self.timings} timings of candidates"


def measure(name: str, folder: str) -> Measured | str:
    """Or the error, as text, since Inductor's cannot be pickled."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/{name}"  # so that no slice tunes for another
    os.environ["TRITON_CACHE_DIR"] = f"{folder}/triton"
    try:
        return _measure(name, sharing.join(f"{folder}/lock"))
    except Exception as error:
        return repr(error)


def _measure(name: str, lock: sharing.GpuLock) -> Measured:
    time_us, timings = contest.time_us, []

    def counted(*arguments: Any) -> list[float]:
        with lock:
            timings.append(time_us(*arguments))
        return timings[-1]

    contest.time_us = counted
    torch.cuda.set_stream(torch.cuda.Stream())  # a graph cannot be captured on the default stream
    built = BuiltSlice(cut_for(name), "cuda")
    compiling.stop_dropout(built.module)
    default, tuned = (
        Step(built, torch.compile(built.module, backend=fuser.backend, options=o), 0) for o in ({}, TUNED)
    )

    def replay_of(step: Step) -> Any:
        for _ in range(2):  # a module that caches something compiles again in its second call
            step()
        return timing.captured(step).replay

    replays = {DEFAULT: replay_of(default)}
    with mock.patch.object(contest, "is_open", return_value=False):
        replays[INDUCTOR_TUNED] = replay_of(tuned)
    leave_sms_free(0)  # no pick changes, but each region makes its launch anew, amid the same kernels
    replays[ALL_TUNED] = replay_of(tuned)
    with lock:
        rounds = timing.calm_rounds_us(replays)
    return Measured({side: median(times) for side, times in rounds.items()}, len(timings))


def load(name: str) -> None:
    cut_for(name)


def in_two_processes(name: str, folder: str, start: float) -> list[Measured]:
    context, found = multiprocessing.get_context("spawn"), []
    with ProcessPoolExecutor(1, context) as first, ProcessPoolExecutor(1, context) as second:
        first.submit(load, name).exception()
        second.submit(load, name)  # its imports take seconds, which the first can spend compiling
        for title, process in zip(PROCESSES, (first, second), strict=True):
            work = process.submit(measure, name, folder)
            result = repr(work.exception()) if work.exception() else work.result()
            print(f"{time.monotonic() - start:4.0f} s  {name}, {title} process: {result}", flush=True)
            if isinstance(result, str):
                return []
            found.append(result)
            process.shutdown(wait=False)
    return found


def main() -> None:
    names = chosen_slices(__doc__.splitlines()[0])
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    print(timing.card("cuda"), flush=True)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(names)) as threads:
        each = partial(in_two_processes, folder=folder, start=time.monotonic())
        finished = [results for results in threads.map(each, names) if results]
    for title, results in zip(PROCESSES, zip(*finished, strict=True), strict=False):
        speeds, timings = [result.speed for result in results], sum(result.timings for result in results)
        print(
            f"The {title} processes, speed over the default: least {min(speeds):.3f}×, geometric mean "
            f"{geometric_mean(speeds):.3f}×; {timings} timings of candidates"
        )
    if len(finished) < len(names):
        raise SystemExit(f"{len(names) - len(finished)} of {len(names)} slices failed")


if __name__ == "__main__":
    main()
