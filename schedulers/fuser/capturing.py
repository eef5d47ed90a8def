"""The plans that the backend would run for a model."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_map_only

from heuristics import Device
from schedulers.codegen.device_library import INTERPRETED
from schedulers.fuser import holdings, hooks
from schedulers.fuser.settings import OPTIONS, Settings
from schedulers.planning.plans import Plan
from schedulers.torch_internals import compiling, inductor_ir
from schedulers.torch_internals.absent_gpu import absent_gpu
from schedulers.torch_internals.trial import trial_call


def capture(
    function: Callable[..., Any], /, *args: Any, card: str | Device | None = None, **kwargs: Any
) -> list[Plan]:
    """Each distinct plan that the backend would run for a call of a module or function, forward and backward.

    No kernel is compiled or run, and tensors may be real, fake or meta. `card` is the GPU to plan for: by
    default this machine's, or with none an H100. The backend's options, such as `force`, are keywords too.
    They change those that `function` was compiled with, or else `enable`'s. All other arguments go to it.
    """
    found: dict[str, Plan] = {}

    def note(plan: Plan) -> None:
        found.setdefault(repr(plan.subject.to_data()), plan)

    options = {name: kwargs.pop(name) for name in OPTIONS if name in kwargs}
    device = Device.named(card) if isinstance(card, str) else card
    settings = replace(hooks.settings_of(function)[0].with_keywords(options), card=device, on_plan=note)

    def lower_only(module: fx.GraphModule, examples: Sequence[Any]) -> Any:
        hooks.prepare(module, settings, {})
        return inductor_ir.compile_without_code(module, examples, {})

    if isinstance(function, partial):  # its tensors need twins too
        args, kwargs = (*function.args, *args), function.keywords | kwargs
        function = function.func
    with ExitStack() as stack:
        if _needs_an_absent_gpu(settings):
            precision = _autocast_type()
            stack.enter_context(absent_gpu(settings.card_for(torch.device("cpu"))))
            stack.enter_context(torch.autocast("cuda", precision, enabled=precision is not None))
        stand_in = compiling.StandIns()
        stack.enter_context(holdings.swapped(function, stand_in))
        args, kwargs = tree_map_only(Tensor, stand_in, (args, kwargs))
        stack.enter_context(trial_call(function, lower_only))(*args, **kwargs)
    return list(found.values())


def _needs_an_absent_gpu(settings: Settings) -> bool:
    """Tracing on the CPU gives other graphs. Those are wanted only for the interpreter to run."""
    for_interpreter = settings.force and INTERPRETED and not settings.card
    return torch.backends.cuda.is_built() and not torch.cuda.is_available() and not for_interpreter


def _autocast_type() -> torch.dtype | None:
    """With no GPU, torch turns CUDA's autocast off. So the CPU's stands for it."""
    if torch.is_autocast_enabled("cpu"):
        return torch.get_autocast_dtype("cpu")
    torch.autocast_increment_nesting()
    if torch.autocast_decrement_nesting():
        warnings.warn(
            'autocast is off, as it is for "cuda" wherever there is no GPU. To capture with it, '
            'use torch.autocast("cpu", dtype)',
            stacklevel=3,
        )
    return None
