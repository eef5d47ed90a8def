"""What the workers do with no GPU: trace a slice as CUDA would, and compile our kernels for a named card."""

from dataclasses import asdict
from typing import Any

import torch

from heuristics import Device
from schedulers import Plan, fuser
from schedulers.fuser.hooks import Backend
from schedulers.fuser.settings import Settings
from schedulers.runtime.fallback import fit
from schedulers.torch_internals.absent_gpu import absent_gpu
from shmoo.backend_bench.sides import FUSED
from shmoo.backend_bench.worker import compiling
from shmoo.backend_bench.zoo.results import Fitted
from shmoo.backend_bench.zoo.slice_module import BuiltSlice
from shmoo.backend_bench.zoo.tasks import cut_of
from shmoo.measure.building import keep_triton_settings

# Those of the latest trace, each once.
_plans: dict[str, Plan] = {}


def trace(draw: dict[str, Any], side: str, card: dict[str, Any], force: bool) -> list[dict[str, Any]]:
    """Takes forward and backward through one side's compiler, as far as its code. Returns the decisions."""
    keep_triton_settings()
    cut, device = cut_of(draw), Device.from_dict(card)
    torch.compiler.reset()
    _plans.clear()
    backend = Backend(Settings(force=force, card=device, on_plan=_note)) if side == FUSED else "inductor"
    with absent_gpu(device), fuser.report() as report:
        built = BuiltSlice(cut, "cuda")
        built.call(torch.compile(built.module, backend=backend), built.inputs[0])
    return compiling.described(report) if side == FUSED else []


def _note(plan: Plan) -> None:
    _plans.setdefault(repr(plan.subject.to_data()), plan)


def compile_plans() -> list[dict[str, Any]]:
    """Of the latest trace."""
    return [asdict(_fitted(plan)) for plan in _plans.values()]


def _fitted(plan: Plan) -> Fitted:
    params, refusals, kernels = fit(plan)
    uses = [kernel._asdict() for kernel in kernels]
    subject = plan.subject
    return Fitted(
        plan.fusion.name, list(subject.shape), params is not None, refusals, uses, subject.to_data()
    )
