"""The plans that the backend would run for a model."""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import fx

from schedulers.fuser import hooks
from schedulers.fuser.settings import Settings
from schedulers.planning.plans import Plan
from schedulers.torch_internals import compiling, inductor_ir


def capture(
    function: Callable[..., Any], /, *inputs: Any, cooperative: bool = True, force: bool = False
) -> list[Plan]:
    """Each distinct plan that the backend would run for a call of a module or function, forward and backward.

    No kernel is compiled or run, and tensors may be real, fake or meta. With no GPU, plans are for an H100.
    `cooperative` and `force` are the backend's options.
    """
    found: dict[str, Plan] = {}

    def note(plan: Plan) -> None:
        found.setdefault(repr(plan.subject.to_data()), plan)

    settings = Settings(cooperative=cooperative, force=force, on_plan=note)

    def lower_only(module: fx.GraphModule, examples: Sequence[Any]) -> Any:
        hooks.prepare(module, settings, {})
        return inductor_ir.compile_without_code(module, examples, {})

    def call(*arguments: Any) -> Any:
        if isinstance(function, torch.nn.Module):
            return torch.func.functional_call(function, state, arguments)
        return function(*arguments)

    named = (
        [*function.named_parameters(), *function.named_buffers()]
        if isinstance(function, torch.nn.Module)
        else []
    )
    state, arguments = compiling.stand_ins((dict(named), inputs))
    # Dynamo keeps what it compiled with the function's code, and only so much for each.
    fresh = FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    with compiling.uncached():
        torch.compile(fresh, backend=lower_only, dynamic=False)(*arguments)
    return list(found.values())
