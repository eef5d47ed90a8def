"""What the benchmarks of plans share: kernels that compile side by side, and one way to time them."""

import statistics
from collections.abc import Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context

import torch

from heuristics.arithmetic import cdiv, clamp
from schedulers import Fusion, Plan, TensorSpec, formulas, plan, probe_device, tensor
from schedulers.codegen.program import Program
from schedulers.runtime.compiler import await_compiles, compile_ahead
from schedulers.runtime.launch import Launcher

REPLAYS = 9
SCALARS = {"eps": 1e-5}
# A graph's calls take sets of tensors in turn, which together are this many times the L2, up to a limit.
L2_MULTIPLE, FEWEST_CALLS, MOST_CALLS = 3, 4, 48

x, target = tensor("x"), tensor("target")
FUSIONS = {
    "softmax": formulas.softmax("softmax"),
    "rms_norm": formulas.norm(formulas.Norm("rms_norm", bias=False)),
    "layer_norm": formulas.norm(formulas.Norm("layer_norm")),
    "layer_norm_backward": formulas.norm_backward(formulas.Norm("layer_norm")),
    "log_probabilities": Fusion("log_probabilities", chosen=x.gather(1, target) - x.logsumexp()),
}


def row_plan(name: str, rows: int, length: int, dtype: str = "bfloat16", **pins: object) -> Plan:
    fusion, full, each = FUSIONS[name], TensorSpec((rows, length), dtype), TensorSpec((rows, 1), "float32")
    tensors = {"x": full, "dy": full, "mean": each, "rstd": each, "target": TensorSpec((rows, 1), "int64")}
    tensors |= dict.fromkeys(("weight", "bias"), TensorSpec((length,), dtype)) | {"chosen": each}
    used = {name: spec for name, spec in tensors.items() if name in (*fusion.inputs, *fusion.outputs)}
    return plan(fusion, used, 1, second_dims=0 if fusion.summed else None, device=probe_device(), **pins)


def compile_all(programs: Iterable[Program], processes: int | None) -> None:
    with ProcessPoolExecutor(processes, mp_context=get_context("spawn")) as pool:
        for program in programs:
            compile_ahead(pool, program, probe_device())
        await_compiles()


def tensors_for(planned: Plan) -> dict[str, torch.Tensor]:
    """Floats are random, and indices 0."""
    made = {}
    for name, dtype, shape, strides, _ in planned.layouts:
        made[name] = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="cuda")
        made[name].copy_(torch.randn(shape, device="cuda") * made[name].is_floating_point())
    return made


def run(program: Program, tensors: Mapping[str, torch.Tensor]) -> None:
    Launcher(program, next(iter(tensors.values())).device)(tensors, SCALARS)


def times_us(planned: Plan, programs: Iterable[Program]) -> list[float]:
    """Of each program on the plan's tensors, in a CUDA graph. A small kernel of torch's parts the calls."""
    count = clamp(cdiv(L2_MULTIPLE * planned.device.l2_bytes, planned.problem.moved_bytes), 1, MOST_CALLS)
    first, spacer = tensors_for(planned), torch.zeros(1, dtype=torch.int32, device="cuda").bitwise_not_
    sets = [first, *({name: t.clone() for name, t in first.items()} for _ in range(count - 1))]
    calls, graphs = sets * cdiv(FEWEST_CALLS, count), []
    for program in (None, *programs):
        launcher, graph = (
            program and Launcher(program, next(iter(first.values())).device),
            torch.cuda.CUDAGraph(),
        )
        with torch.cuda.stream(torch.cuda.Stream()):
            for capturing in (False, True):
                torch.cuda.synchronize()
                if capturing:
                    graph.capture_begin()
                for tensors in calls:
                    spacer()
                    if launcher:
                        launcher(tensors, SCALARS)
            graph.capture_end()
        graphs.append(graph)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS * len(graphs) + 1)]
    for graph in graphs:  # the first replay uploads it
        graph.replay()
    events[0].record()
    for graph, event in zip(graphs * REPLAYS, events[1:], strict=True):
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    spans = [1e3 * start.elapsed_time(end) / len(calls) for start, end in pairwise(events)]
    spacers, *medians = (statistics.median(spans[n :: len(graphs)]) for n in range(len(graphs)))
    return [median - spacers for median in medians]
