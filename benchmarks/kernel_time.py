"""This checkout's ops beside another's, untuned. Needs a GPU.

python benchmarks/kernel_time.py OTHER_CHECKOUT [SUITE ...]

Each checkout has a process of its own, and they take turns at the GPU.
"""

import argparse
import gc
import json
import math
import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np

ROUNDS, REPLAYS = 5, 5
# On an H100 these inputs fit in registers, mostly fit on chip, and are mostly read twice.
BANDS_MB = (0, 20, 110, math.inf)
# Calls rotate over this much input, so that none finds its own in the L2.
ROTATED_BYTES, MOST_SETS = 200 << 20, 32
FIGURES = ("µs there", "µs here", "speed-up")
HEADINGS = ("size", "MB", *(f"{way}\n{figure}" for way in ("forward", "backward") for figure in FIGURES))
WIDTHS = (50, *[8] * 7)


def op_call(size, dtype):
    """The op as a function of x, and its trained parameters."""
    import torch

    from schedulers import functional

    name, channels = size["op"], size["shape"][1]
    op, kind = getattr(functional, name), torch.float32 if name == "batch_norm" else dtype
    if not name.endswith("_norm"):
        return lambda x: op(x, size["dims"][0]), []
    count = 1 if name == "rms_norm" else 2
    trained = [torch.ones(channels, dtype=kind, device="cuda", requires_grad=True) for _ in range(count)]
    if name == "batch_norm":
        running = [torch.ones(channels, device="cuda") for _ in range(2)]
        return lambda x: op(x, *running, *trained, True), trained
    return lambda x: op(x, size["groups"] or (channels,), *trained), trained


def graphs(size):
    """Forward and backward, and the calls in each. A plain reduction has only the first."""
    import torch

    dtype = torch.float16 if size["op"] == "batch_norm" else torch.bfloat16
    layout = torch.channels_last if size["layout"] == "channels_last" else torch.contiguous_format

    def drawn():
        return torch.randn(size["shape"], dtype=dtype, device="cuda").to(memory_format=layout)

    count, (op, trained) = max(2, min(MOST_SETS, ROTATED_BYTES // drawn().nbytes)), op_call(size, dtype)
    both_ways = size["op"].endswith(("_norm", "softmax"))
    xs = [drawn().requires_grad_(both_ways) for _ in range(count)]
    dys = [drawn() for _ in range(count * both_ways)]

    def forward():
        return [op(x) for x in xs]

    def backward(ys):
        return [torch.autograd.grad(y, (x, *trained), dy) for x, y, dy in zip(xs, ys, dys, strict=False)]

    backward(forward())  # compiles
    first, second, stream = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    with torch.cuda.graph(first, stream=stream):
        ys = forward()
    if not both_ways:
        return [(first, count, (xs, ys))]
    with torch.cuda.graph(second, stream=stream):
        gradients = backward(ys)
    return [(graph, count, (xs, dys, op, ys, gradients)) for graph in (first, second)]


def timed(graph, count):
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for replay in range(2 * REPLAYS):
        if replay == REPLAYS:
            start.record()
        graph.replay()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end) / REPLAYS / count


def serve():
    """Answers each line that it reads. A size is prepared, and `null` times it, in µs."""
    import torch

    torch.cuda.set_stream(torch.cuda.Stream())
    cases = []
    for size in map(json.loads, sys.stdin):
        if size:
            cases.clear()
            gc.freeze()  # a collection that destroyed an old graph would fail the capture under way
            cases += graphs(size)
            torch.cuda.synchronize()
        answer = torch.cuda.get_device_name() if size else [timed(graph, count) for graph, count, _ in cases]
        print(json.dumps(answer), flush=True)


def ask(sides, request):
    for side in sides:
        print(json.dumps(request), file=side.stdin, flush=True)
    return [json.loads(side.stdout.readline()) for side in sides]


def compare(sides, suite):
    import shmoo
    from shmoo.terminal import table_text

    print(table_text([], HEADINGS, widths=WIDTHS))
    sizes, gains = {size.key: size for size in shmoo.shapes(suite=suite)}.values(), []
    for size in sorted(sizes, key=lambda size: size.rows * size.c):
        card, _ = ask(sides, vars(size) | {"shape": size.tensor_shape})
        rounds = [[ask([side], None)[0] for side in sides] for _ in range(ROUNDS)]
        ways, megabytes = np.median(rounds, 0).T, 2e-6 * size.rows * size.c
        gains.append((megabytes, [*ways[:, 0] / ways[:, 1], math.nan][:2]))
        times = [
            cell for there, here in ways for cell in (f"{there:.2f}", f"{here:.2f}", f"{there / here:.3f}")
        ]
        print(table_text([(str(size), f"{megabytes:.1f}", *times)], widths=WIDTHS), flush=True)
    print(f"{suite} on {card}: geometric means of the speed-up, forward and backward")
    for least, most in (*pairwise(BANDS_MB), (0, math.inf)):
        if band := [gain for megabytes, gain in gains if least <= megabytes < most]:
            means = np.exp(np.log(np.ma.masked_invalid(band)).mean(0)).compressed()
            print(f"{least} to {most} MB, {len(band)} sizes: {' / '.join(f'{m:.3f}' for m in means)}")


def main(other, *suites):
    command, pipes = [sys.executable, __file__, "--serve"], subprocess.PIPE
    sides = [
        subprocess.Popen(command, stdin=pipes, stdout=pipes, text=True, env=os.environ | {"PYTHONPATH": root})
        for root in (os.path.abspath(other), str(Path(__file__).parents[1]))
    ]
    for suite in suites or ["sample"]:
        compare(sides, suite)
    for side in sides:
        side.communicate()


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        serve()
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("checkout")
        parser.add_argument("suites", nargs="*")
        options = parser.parse_args()
        main(options.checkout, *options.suites)
