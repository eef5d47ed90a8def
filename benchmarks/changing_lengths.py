"""Random sizes of one region, as under dynamic shapes: its kernels, and its time over each size's own pick.

Needs a GPU. Every size counts towards the kernels, and `--timed` of them are timed.
"""

import argparse
from collections.abc import Callable, Iterable
from random import Random
from statistics import geometric_mean

from plan_timing import compile_all, row_plan, times_us

from schedulers import Plan, probe_device
from schedulers.codegen.program import Program
from schedulers.planning.few_kernels import FewKernels

Draw = Callable[[int, int], int]
CASES: dict[str, Callable[[Draw], Plan]] = {
    "softmax, lengths to 4,096": lambda draw: row_plan("softmax", 8192, draw(16, 4096)),
    "attention, lengths to 2,048": lambda draw: row_plan("softmax", 32 * (n := draw(16, 2048)), n),
    "softmax, multiples of 8": lambda draw: row_plan("softmax", 8192, 8 * draw(2, 512)),
    "fp32 softmax, lengths to 8,192": lambda draw: row_plan("softmax", 4096, draw(16, 8192), "float32"),
    "layer norm, lengths to 4,096": lambda draw: row_plan("layer_norm", 8192, draw(16, 4096)),
    "layer norm, rows to 16,384": lambda draw: row_plan("layer_norm", draw(2, 16_384), 768),
    "its backward, rows to 16,384": lambda draw: row_plan("layer_norm_backward", draw(2, 16_384), 768),
    "log-probabilities, lengths to 150,000": lambda draw: row_plan(
        "log_probabilities", 1024, draw(16, 150_000)
    ),
    "log-probabilities, rows to 2,048": lambda draw: row_plan("log_probabilities", draw(2, 2048), 151_936),
}


def count_kernels(programs: Iterable[Program]) -> int:
    return len(
        {(step.code, phases) for each in programs for step in each.chain for phases in step.gpu_launches}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, default=300)
    parser.add_argument("--timed", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, help="that compile; by default one for each core")
    options = parser.parse_args()
    print(f"{probe_device().name}, {options.sizes} sizes, of which {options.timed} are timed")
    drawn = {}
    for name, case in CASES.items():
        few, draw = FewKernels(), Random(options.seed).randint
        drawn[name] = [(own := case(draw), few.choose(own)[1]) for _ in range(options.sizes)]
    timed = {name: pairs[-options.timed :] for name, pairs in drawn.items()}
    programs = (each for pairs in timed.values() for own, shared in pairs for each in (own._program, shared))
    compile_all(programs, options.processes)
    for name, pairs in drawn.items():
        times = [times_us(own, [own._program, shared]) for own, shared in timed[name]]
        ratios = [shared / own for own, shared in times]
        kernels, static = count_kernels(p for _, p in pairs), count_kernels(own._program for own, _ in pairs)
        print(
            f"{name}: {kernels} kernels in place of {static}, which take {geometric_mean(ratios):.3f} times "
            f"as long, and at worst {max(ratios):.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
