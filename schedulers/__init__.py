"""Run reductions: generated Triton kernels, and PyTorch ops on top of them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from schedulers.source import generated_source
from schedulers.tuned import load_winners

if TYPE_CHECKING:
    from schedulers import functional
    from schedulers.runtime.probe import probe_device

__all__ = ["functional", "generated_source", "load_winners", "probe_device"]


def __getattr__(name: str) -> Any:
    # These import torch, which takes seconds, and which generating source does not need.
    if name == "functional":
        return import_module("schedulers.functional")
    if name == "probe_device":
        return import_module("schedulers.runtime.probe").probe_device
    raise AttributeError(f"module 'schedulers' has no attribute {name!r}")
