"""The heuristic's picks against torch.compile's max-autotune mode, on a dozen TIMM sizes. Needs a GPU.

python benchmarks/max_autotune.py
"""

import argparse
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing.synchronize import RLock

import shmoo
from heuristics import Device, schedule
from shmoo.settings import Settings
from shmoo.workload import DIRECTIONS, Workload, workloads

COUNT = 12
PEER = "torch.compile"
# What mode="max-autotune" sets. Its CUDA graph is the timer's.
MODE = {"TORCHINDUCTOR_MAX_AUTOTUNE": "1", "TORCHINDUCTOR_COORDINATE_DESCENT_TUNING": "1"}


def start(gpu: RLock) -> None:
    """The problems compile side by side, and take turns to time Inductor's variants."""
    from schedulers.torch_internals import tune_while_holding

    tune_while_holding(gpu)


def prepare(workload: Workload) -> None:
    from shmoo.measure import tasks

    tasks.handshake()
    tasks.prepare(workload, Settings.l2)


def tune(workload: Workload) -> None:
    from shmoo.measure import tasks

    if fault := tasks.check(workload, PEER, Settings.l2)["message"]:
        raise RuntimeError(f"{workload}, {PEER}: {fault}")


def measure(workload: Workload) -> tuple[str, float, float]:
    """The card, and the times of the pick and of the peer."""
    from shmoo.measure import tasks

    found = tasks.handshake()
    pick = schedule(workload.problem(), Device.from_dict(found["device"])).to_dict()
    if fault := tasks.check(workload, pick, Settings.l2)["message"]:
        raise RuntimeError(f"{workload}: {fault}")
    own, peer = tasks.final(workload, [pick, PEER], Settings.timer, Settings.l2, Settings.timing_ms)
    return found["card"], own["time_us"], peer["time_us"]


def main() -> None:
    os.environ |= MODE | {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    chosen = []
    for direction in DIRECTIONS:
        problems = workloads(shmoo.shapes(), [direction], None)
        step = len(problems) // COUNT
        chosen += problems[step // 2 :: step]
    context = multiprocessing.get_context("spawn")
    gpu, ratios = context.RLock(), {direction: list[float]() for direction in DIRECTIONS}
    with ExitStack() as stack:
        workers = {w: stack.enter_context(ProcessPoolExecutor(1, context, start, (gpu,))) for w in chosen}
        for stage in (prepare, tune):  # making inputs would disturb another's tuning
            for done in [worker.submit(stage, workload) for workload, worker in workers.items()]:
                done.result()
        for workload, worker in workers.items():
            card, own, peer = worker.submit(measure, workload).result()
            ratios[workload.direction].append(peer / own)
            print(f"{card}, {workload}: heuristic {own:.2f} us, max-autotune {peer:.2f} us", flush=True)
    for direction, found in ratios.items():
        mean = statistics.geometric_mean(found)
        print(
            f"Max-autotune over the heuristic, {direction}: geometric mean {mean:.2f}, least {min(found):.2f}"
        )


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    main()
