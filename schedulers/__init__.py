"""Run reductions: generated Triton kernels, an API for fusers, and PyTorch ops on top of them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from heuristics.version import __version__
from schedulers.ir.fusion import Fusion
from schedulers.ir.value import Value, index, rand, scalar, tensor, where
from schedulers.planning.plans import Plan, plan, why_not
from schedulers.planning.preferences import leave_sms_free, load_winners, set_batch_invariant
from schedulers.planning.source import generated_source
from schedulers.planning.tensors import TensorSpec

if TYPE_CHECKING:
    from schedulers import functional, fuser, nn
    from schedulers.fuser.capturing import capture
    from schedulers.fuser.hooks import disable, enable
    from schedulers.fuser.verifying.step import verify
    from schedulers.runtime.probe import probe_device

__all__ = [
    "Fusion",
    "Plan",
    "TensorSpec",
    "Value",
    "__version__",
    "capture",
    "disable",
    "enable",
    "functional",
    "fuser",
    "generated_source",
    "index",
    "leave_sms_free",
    "load_winners",
    "nn",
    "plan",
    "probe_device",
    "rand",
    "scalar",
    "set_batch_invariant",
    "tensor",
    "verify",
    "where",
    "why_not",
]


def __getattr__(name: str) -> Any:
    # These import torch, which takes seconds, and which generating source does not need.
    if name in ("functional", "fuser", "nn"):
        return import_module(f"schedulers.{name}")
    if name == "capture":
        return import_module("schedulers.fuser.capturing").capture
    if name in ("disable", "enable"):
        return getattr(import_module("schedulers.fuser.hooks"), name)
    if name == "verify":
        return import_module("schedulers.fuser.verifying.step").verify
    if name == "probe_device":
        return import_module("schedulers.runtime.probe").probe_device
    raise AttributeError(f"module 'schedulers' has no attribute {name!r}")
