"""Compile the heuristic's picks, and list those that spill registers to memory. Needs no GPU."""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple

import shmoo
from heuristics import Device, schedule
from heuristics.device import BUILT_IN
from schedulers.codegen.program import Code
from schedulers.runtime.compiler import compile_code, resource_use
from shmoo.terminal import table_text
from shmoo.workload import DIRECTIONS, Workload, workloads


class Kernel(NamedTuple):
    code: Code
    phases: tuple[int, int]
    capability: tuple[int, int]


def kernels_of(workload: Workload, device: Device) -> list[Kernel]:
    program = workload.program(device, schedule(workload.problem(), device))
    return [Kernel(program.code, phases, device.compute_capability) for phases in program.gpu_launches]


def spill_bytes(kernel: Kernel) -> int:
    return resource_use(compile_code(*kernel)).spill_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", help="one or several, as in timm,held-out; by default timm")
    parser.add_argument("--shapes", help="a file of your own sizes, as `shmoo sweep` takes")
    parser.add_argument("--cards", nargs="+", choices=BUILT_IN, default=list(BUILT_IN), help="by default all")
    options = parser.parse_args()
    try:
        problems = workloads(shmoo.shapes(suite=options.suite, file=options.shapes), DIRECTIONS, None)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    os.environ.pop("TRITON_INTERPRET", None)  # the workers must compile
    spilled: dict[Kernel, int] = {}  # sizes and cards share kernels
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for device in map(Device.named, options.cards):
            picks = {problem: kernels_of(problem, device) for problem in problems}
            new = list({kernel for kernels in picks.values() for kernel in kernels} - spilled.keys())
            spilled.update(zip(new, pool.map(spill_bytes, new), strict=True))
            worst = {problem: max(map(spilled.__getitem__, kernels)) for problem, kernels in picks.items()}
            print(f"{device.name}: {sum(map(bool, worst.values()))} of {len(picks)} picks spill", flush=True)
            rows = [
                (str(size), p.key, str(schedule(p.problem(), device))) for p, size in worst.items() if size
            ]
            if rows:
                print(table_text(rows, ("bytes", "problem", "pick"), words=(1, 2)))


if __name__ == "__main__":
    main()
