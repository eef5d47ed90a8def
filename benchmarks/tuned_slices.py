"""max-autotune against the default mode, on ten slices of the zoo, and in a second process. Needs a GPU.

python benchmarks/tuned_slices.py

All sides use the backend, and are timed in CUDA graphs. Inductor tunes its own kernels in that mode too, so
one side has only that. Matrix products and convolutions stay with their libraries, which saves minutes.
"""

import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from typing import Any
from unittest import mock

import torch
from captured_plans import FAMILIES, FIXED, SEED

from schedulers import fuser, leave_sms_free
from schedulers.fuser.autotuning import contest
from shmoo.backend_bench.sides import in_turns
from shmoo.backend_bench.worker import compiling, sharing, timing
from shmoo.backend_bench.zoo import drawing, tasks
from shmoo.backend_bench.zoo.benchmark import OFFLINE
from shmoo.backend_bench.zoo.slice_module import BuiltSlice
from shmoo.backend_bench.zoo.stepping import Step

TUNED = {"max_autotune": True, "max_autotune_gemm_backends": "ATEN", "max_autotune_conv_backends": "ATEN"}
STEPS_A_TURN = 10


def measure(draw: drawing.Draw, folder: str) -> tuple[dict[str, float], int]:
    """Each side's µs for a step, and how often this process timed a region's candidates."""
    lock, time_us, timings = sharing.join(f"{folder}/lock"), contest.time_us, []

    def counted(*arguments: Any) -> list[float]:
        with lock:
            timings.append(time_us(*arguments))
        return timings[-1]

    contest.time_us = counted
    torch.cuda.set_stream(torch.cuda.Stream())  # a graph cannot be captured on the default stream
    built, replays = BuiltSlice(tasks.cut_of(asdict(draw)), "cuda"), {}
    compiling.stop_dropout(built.module)
    default, tuned = (
        Step(built, torch.compile(built.module, backend=fuser.backend, options=o), 0) for o in ({}, TUNED)
    )

    def capture(side: str, step: Step) -> None:
        for _ in range(2):  # a module that caches something compiles again in its second call
            step()
        with lock:
            if timing.waits_for_gpu(step):
                raise ValueError("its step cannot be a CUDA graph")
            replays[side] = timing.captured(step).replay

    capture("default", default)
    with mock.patch.object(contest, "is_open", return_value=False):
        capture("Inductor tuned", tuned)
    leave_sms_free(0)  # no pick changes, but each region makes its launch anew, amid the same kernels
    capture("all tuned", tuned)
    with lock:
        rounds = in_turns(lambda side: 1000 * timing.mean_ms(replays[side], STEPS_A_TURN), sides=[*replays])
    return {side: statistics.median(times) for side, times in rounds.items()}, len(timings)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    os.environ |= OFFLINE | {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    draws = [drawing.draw(name, SEED, FIXED) for name in FAMILIES]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        for process in ("first", "second"):
            with ProcessPoolExecutor(
                len(draws), multiprocessing.get_context("spawn"), max_tasks_per_child=1
            ) as pool:
                for draw, work in [(draw, pool.submit(measure, draw, folder)) for draw in draws]:
                    if error := work.exception():
                        print(f"{draw.name}, {process} process: {error!r}", flush=True)
                        continue
                    times, timings = work.result()
                    sides = ", ".join(f"{side} {time:.0f} µs" for side, time in times.items())
                    print(
                        f"{draw.name}, {process} process: {sides}; {timings} timings of candidates",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
