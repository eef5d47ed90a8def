"""Run a fusion on tensors: describe them, get params, and keep the launcher for the next call."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from math import gcd
from typing import NamedTuple

import torch

from heuristics import Device, Operand, Problem, ReductionParams, check, schedule
from heuristics.device import MAX_ACCESS_BYTES
from schedulers import tuned
from schedulers.codegen.intrinsics import INTERPRETED
from schedulers.codegen.program import generate
from schedulers.fusion import Fusion
from schedulers.runtime.launch import Launcher, TooManyBlocks
from schedulers.runtime.probe import probe_device

KEPT_LAUNCHERS = 4096  # far more layers than a model has, and still a bound when sizes keep changing
# With no card, picks are those for this one.
INTERPRETED_DEVICE = Device.named("h100")


class Layout(NamedTuple):
    """All that a kernel depends on in a tensor."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int


def run(
    fusion: Fusion,
    dims: tuple[int, ...],
    tensors: Mapping[str, torch.Tensor],
    scalars: Mapping[str, float],
    params: ReductionParams | None = None,
) -> None:
    """Reduce `dims`. Inputs and outputs have one rank, and broadcast to the first one's shape."""
    device = common_device(tensors)
    if params is not None and not isinstance(params, ReductionParams):
        raise TypeError(f"params must be a ReductionParams, not {type(params).__name__}")
    key = (fusion, dims, layouts(tensors), device)
    try:
        launcher(*key, params, tuned.current())(tensors, scalars)
    except TooManyBlocks:
        if params is not None:
            raise
        params = schedule(problem_of(*key[:3]), probe_device(device), cooperative=False)
        launcher(*key, params, None)(tensors, scalars)


def layouts(tensors: Mapping[str, torch.Tensor]) -> tuple[Layout, ...]:
    return tuple(
        Layout(name, t.dtype, t.shape, t.stride(), gcd(t.data_ptr(), MAX_ACCESS_BYTES))
        for name, t in tensors.items()
    )


def common_device(tensors: Mapping[str, torch.Tensor]) -> torch.device:
    (first, device), *others = ((name, tensor.device) for name, tensor in tensors.items())
    for name, other in others:
        if other != device:
            raise RuntimeError(
                f"expected all tensors on one device, but {first} is on {device}, {name} on {other}"
            )
    if device.type == "cpu" and not INTERPRETED:
        raise RuntimeError(
            "these ops need CUDA tensors. To run CPU tensors in Triton's interpreter (slow, for checking "
            "results), set TRITON_INTERPRET=1 before Triton is imported"
        )
    if device.type not in ("cpu", "cuda"):
        raise RuntimeError(f"these ops need CUDA tensors, and {first} is on {device}")
    return device


def problem_of(fusion: Fusion, dims: tuple[int, ...], tensors: tuple[Layout, ...]) -> Problem:
    operands = [
        Operand(
            name,
            str(dtype).removeprefix("torch."),
            tuple(stride if extent > 1 else 0 for extent, stride in zip(shape, strides, strict=True)),
            alignment,
            output=name in fusion.outputs,
        )
        for name, dtype, shape, strides, alignment in tensors
    ]
    return Problem.fused(tensors[0].shape, dims, operands, fusion.accumulators, op=fusion.name)


@lru_cache(KEPT_LAUNCHERS)
def launcher(
    fusion: Fusion,
    dims: tuple[int, ...],
    tensors: tuple[Layout, ...],
    device: torch.device,
    params: ReductionParams | None,
    winners: tuned.Winners | None,
) -> Launcher:
    problem = problem_of(fusion, dims, tensors)
    card = probe_device(device) if device.type == "cuda" else INTERPRETED_DEVICE
    if params is None:
        params = (winners and winners.find(problem, card)) or schedule(problem, card)
    else:
        # The interpreter launches phase by phase, so params for a card of any size will do.
        check(problem, replace(card, sm_count=2**20) if INTERPRETED else card, params)
    return Launcher(generate(fusion, problem, params), device)
