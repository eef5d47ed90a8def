"""What the benchmarks of plans share: kernels that compile side by side, and one way to time them."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch

from heuristics.arithmetic import cdiv, clamp
from schedulers import Fusion, Plan, TensorSpec, formulas, plan, probe_device, tensor
from schedulers.codegen.program import Program
from schedulers.measuring.timers import Timer, in_turns
from schedulers.runtime.compiler import await_compiles, compile_ahead
from schedulers.runtime.launch import Launcher
from shmoo.measure.footprint import L2_MULTIPLE, MOST_SETS
from shmoo.measure.timing import timer_factory

TURNS, TURN_MS = 2, 1.0
SCALARS = {"eps": 1e-5}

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
    """Of each program on the plan's tensors, as a sweep times it. Calls take copies of them in turn."""
    count = clamp(cdiv(L2_MULTIPLE * planned.device.l2_bytes, planned.problem.moved_bytes), 1, MOST_SETS)
    first = tensors_for(planned)
    sets = [first, *({name: t.clone() for name, t in first.items()} for _ in range(count - 1))]
    launchers = [Launcher(program, next(iter(first.values())).device) for program in programs]
    calls = [[partial(launcher, tensors, SCALARS) for tensors in sets] for launcher in launchers]
    for own in calls:  # a kernel cannot be loaded while a graph is captured
        own[0]()

    def timers() -> list[Timer]:
        return list(map(timer_factory("spaced", "rotate"), calls))

    return [timing.time_us for timing in in_turns(timers, TURNS, TURN_MS)]
