"""What `schedulers.leave_sms_free` costs alone, and what it gains beside a collective. Needs one GPU.

A kernel that spins on a second stream stands in for an all-reduce. Like NCCL's, each of its blocks keeps
about half of an SM's threads. The work is a batch norm's backward, called several times.
"""

import argparse
import statistics

import torch
import triton
from triton.language.extra.cuda import globaltimer

import schedulers
from schedulers import functional
from schedulers.measuring.garbage import collector_paused
from shmoo.terminal import table_text

SHAPES = [(128, 512, 7, 7), (128, 256, 28, 28), (128, 256, 56, 56)]
FREE_SMS = (0, 16, 32)
COLLECTIVE_BLOCKS, COLLECTIVE_WARPS = 16, 16
WORK_US = 1000
ROUNDS = 9


@triton.jit(do_not_specialize=["nanoseconds"])
def spin(nanoseconds):
    end = globaltimer() + nanoseconds
    while globaltimer() < end:
        pass


def backward_graph(shape, calls):
    x = torch.randn(shape, device="cuda", dtype=torch.float16).to(memory_format=torch.channels_last)
    weight, dy = torch.ones(shape[1], device="cuda", requires_grad=True), torch.randn_like(x)
    y = functional.batch_norm(x.requires_grad_(), None, None, weight, weight, True)
    torch.autograd.grad(y, x, dy, retain_graph=True)  # compiles
    graph = torch.cuda.CUDAGraph()
    with collector_paused(), torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(calls):
            torch.autograd.grad(y, x, dy, retain_graph=True)
    return graph, (y, dy)


def time_us(graph, collective_us):
    """Until both the work and the collective have ended."""
    own, side, times = torch.cuda.current_stream(), torch.cuda.Stream(), []
    for _ in range(ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        spin[(1,)](300_000, num_warps=COLLECTIVE_WARPS)  # so that the host has queued all that follows
        start.record()
        side.wait_stream(own)
        with torch.cuda.stream(side):
            spin[(COLLECTIVE_BLOCKS,)](int(1000 * collective_us), num_warps=COLLECTIVE_WARPS)
        spin[(1,)](5_000, num_warps=COLLECTIVE_WARPS)  # the collective starts first
        graph.replay()
        own.wait_stream(side)
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end))
    return statistics.median(times)


def main():
    torch.cuda.set_stream(torch.cuda.Stream())
    print(f"{torch.cuda.get_device_name()}: µs alone, and beside a collective of {WORK_US} µs")
    rows = []
    for shape in SHAPES:
        schedulers.leave_sms_free(0)
        graph, _tensors = backward_graph(shape, 4)
        calls = max(1, round(WORK_US * 4 / time_us(graph, 0)))
        for count in FREE_SMS:
            schedulers.leave_sms_free(count)
            graph, _tensors = backward_graph(shape, calls)
            alone, beside = time_us(graph, 0), time_us(graph, WORK_US)
            rows.append((str(shape), str(calls), str(count), f"{alone:.0f}", f"{beside:.0f}"))
    print(table_text(rows, ("shape", "calls", "SMs free", "alone", "beside")))


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    main()
