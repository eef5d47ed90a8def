"""This checkout's channels-last batch norm beside another's, untuned. Needs a GPU.

python benchmarks/kernel_time.py OTHER_CHECKOUT [SUITE]

Each checkout has a process of its own, and they take turns at the GPU.
"""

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


def graphs(shape):
    """Forward and backward, and the calls in each."""
    import torch

    from schedulers import functional

    def images():
        return torch.randn(shape, device="cuda").half().to(memory_format=torch.channels_last)

    count = max(2, min(MOST_SETS, ROTATED_BYTES // images().nbytes))
    xs, dys = [images().requires_grad_() for _ in range(count)], [images() for _ in range(count)]
    running = [torch.ones(shape[1], device="cuda") for _ in range(2)]
    affine = [torch.ones(shape[1], device="cuda", requires_grad=True) for _ in range(2)]

    def forward():
        return [functional.batch_norm(x, *running, *affine, True) for x in xs]

    def backward(ys):
        return [torch.autograd.grad(y, (x, *affine), dy) for x, y, dy in zip(xs, ys, dys, strict=True)]

    backward(forward())  # compiles
    first, second, stream = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    with torch.cuda.graph(first, stream=stream):
        ys = forward()
    with torch.cuda.graph(second, stream=stream):
        gradients = backward(ys)
    return [(graph, count, (xs, dys, running, affine, ys, gradients)) for graph in (first, second)]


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
    """Answers each line that it reads. A shape is prepared, and `null` is timed both ways, in µs."""
    import torch

    torch.cuda.set_stream(torch.cuda.Stream())
    cases = []
    for shape in map(json.loads, sys.stdin):
        if shape:
            cases.clear()
            gc.freeze()  # each capture collects garbage, and would walk all of torch
            cases += graphs(shape)
            torch.cuda.synchronize()
        answer = torch.cuda.get_device_name() if shape else [timed(graph, count) for graph, count, _ in cases]
        print(json.dumps(answer), flush=True)


def ask(sides, request):
    for side in sides:
        print(json.dumps(request), file=side.stdin, flush=True)
    return [json.loads(side.stdout.readline()) for side in sides]


def main(other, suite="sample"):
    import shmoo

    sizes = {size.key: size for size in shmoo.shapes(suite=suite) if size.is_usual}.values()
    command, pipes = [sys.executable, __file__, "--serve"], subprocess.PIPE
    sides = [
        subprocess.Popen(command, stdin=pipes, stdout=pipes, text=True, env=os.environ | {"PYTHONPATH": root})
        for root in (os.path.abspath(other), str(Path(__file__).parents[1]))
    ]
    print("Size, MB; then forward and backward: µs there, µs here, and the speed-up")
    gains = []
    for size in sorted(sizes, key=lambda size: size.rows * size.c):
        card, _ = ask(sides, size.tensor_shape)
        rounds = [[ask([side], None)[0] for side in sides] for _ in range(ROUNDS)]
        ways, megabytes = np.median(rounds, 0).T, 2e-6 * size.rows * size.c
        gains.append((megabytes, ways[:, 0] / ways[:, 1]))
        times = "".join(f"{there:11.2f}{here:9.2f}{there / here:7.3f}" for there, here in ways)
        print(f"{size!s:18}{megabytes:8.1f}{times}", flush=True)
    print(f"{card}: geometric means of the speed-up, forward and backward")
    for least, most in (*pairwise(BANDS_MB), (0, math.inf)):
        if band := [gain for megabytes, gain in gains if least <= megabytes < most]:
            forward, backward = np.exp(np.log(band).mean(0))
            print(f"{least} to {most} MB, {len(band)} sizes: {forward:.3f} / {backward:.3f}")
    for side in sides:
        side.communicate()


if __name__ == "__main__":
    serve() if sys.argv[1] == "--serve" else main(*sys.argv[1:])
