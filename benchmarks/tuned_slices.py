"""max-autotune against the default mode, on slices of the zoo, and again in a second process. Needs a GPU.

python benchmarks/tuned_slices.py [SLICES [SEED]]

Both sides use the backend, and are timed in CUDA graphs. Matrix products and convolutions stay with their
libraries: Inductor would tune those for minutes, and the gain would not be ours.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from typing import Any

import torch

from schedulers import fuser
from schedulers.fuser.autotuning import contest
from shmoo.backend_bench.sides import in_turns
from shmoo.backend_bench.worker import compiling, sharing, timing
from shmoo.backend_bench.zoo import drawing, tasks
from shmoo.backend_bench.zoo.benchmark import OFFLINE
from shmoo.backend_bench.zoo.slice_module import BuiltSlice
from shmoo.backend_bench.zoo.stepping import Step

TUNED = {"max_autotune": True, "max_autotune_gemm_backends": "ATEN", "max_autotune_conv_backends": "ATEN"}
STEPS_A_TURN = 10


def measure(draw: drawing.Draw, folder: str) -> tuple[float, float, int]:
    """The step's µs by default and tuned, and how often this process timed a region's candidates."""
    lock, time_us, timings = sharing.join(f"{folder}/lock"), contest.time_us, []

    def counted(*arguments: Any) -> list[float]:
        with lock:
            timings.append(time_us(*arguments))
        return timings[-1]

    contest.time_us = counted
    torch.cuda.set_stream(torch.cuda.Stream())  # a graph cannot be captured on the default stream
    built, steps = BuiltSlice(tasks.cut_of(asdict(draw)), "cuda", False), {}
    compiling.stop_dropout(built.module)
    for side, options in (("default", {}), ("tuned", TUNED)):
        steps[side] = Step(built, torch.compile(built.module, backend=fuser.backend, options=options), 0)
        for _ in range(2):  # a module that caches something compiles again in its second call
            steps[side]()
    with lock:
        waits = any(map(timing.waits_for_gpu, steps.values()))
        timed = {side: step if waits else timing.captured(step).replay for side, step in steps.items()}
        rounds = in_turns(lambda side: 1000 * timing.mean_ms(timed[side], STEPS_A_TURN), sides=list(steps))
    return statistics.median(rounds["default"]), statistics.median(rounds["tuned"]), len(timings)


def main(count: int = 10, seed: int = 0) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    os.environ |= OFFLINE | {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    names = [name for library in drawing.LIBRARIES[:2] for name in tasks.families(library)]
    draws = [drawing.draw(n, seed, {"shapes": "static"}) for n in drawing.in_drawn_order(names, seed)[:count]]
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
                    default, tuned, timings = work.result()
                    print(
                        f"{draw.name}, {process} process: {default:.0f} µs by default, {tuned:.0f} tuned, "
                        f"{default / tuned:.3f}×, after {timings} timings of candidates",
                        flush=True,
                    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
