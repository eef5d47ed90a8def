"""Compile the heuristic's picks, and list those that spill registers to memory. Needs no GPU.

python benchmarks/spills.py SUITES [CARD ...]

SUITES has commas between several, as in `timm,held-out`. With no CARD, every built-in one is compiled for.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple

import shmoo
from heuristics import Device, schedule
from heuristics.device import BUILT_IN
from schedulers.codegen.program import Code
from schedulers.runtime.compiler import compile_code, resource_use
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
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    try:
        problems = workloads(shmoo.shapes(suite=sys.argv[1]), DIRECTIONS, None)
        devices = [Device.named(card) for card in sys.argv[2:] or BUILT_IN]
    except ValueError as error:
        sys.exit(str(error))
    spilled: dict[Kernel, int] = {}  # sizes and cards share kernels
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for device in devices:
            picks = {problem: kernels_of(problem, device) for problem in problems}
            new = list({kernel for kernels in picks.values() for kernel in kernels} - spilled.keys())
            spilled.update(zip(new, pool.map(spill_bytes, new), strict=True))
            worst = {problem: max(map(spilled.__getitem__, kernels)) for problem, kernels in picks.items()}
            print(f"{device.name}: {sum(map(bool, worst.values()))} of {len(picks)} picks spill", flush=True)
            for problem in filter(worst.__getitem__, worst):
                print(f"  {worst[problem]:4} bytes  {problem.key}  {schedule(problem.problem(), device)}")


if __name__ == "__main__":
    main()
