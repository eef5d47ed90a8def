"""Where the function that Dynamo is compiling lies in the user's model.

After a graph break, or in a model that is compiled block by block, that function belongs to one part of it.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx, nn
from torch._dynamo import eval_frame, symbolic_convert
from torch._dynamo.guards import install_guard
from torch._dynamo.source import LocalSource

# A method's own module, and the one that Dynamo's wrapper calls, as it does each of torch's own.
_VARIABLES = ("self", "fn")
# They add nothing to the names that the user knows.
_WRAPPERS = (eval_frame.OptimizedModule, nn.DataParallel, nn.parallel.DistributedDataParallel)


class Owner(NamedTuple):
    """The module that the function belongs to."""

    module: nn.Module
    variable: str
    """The function's name for it."""


def _module_in(value: Any) -> Any:
    """Of a bound method too."""
    return getattr(value, "__self__", value) if inspect.ismethod(value) else value


def owner() -> Owner | None:
    """Failing those variables, the function's first argument."""
    tracer: Any = getattr(symbolic_convert.tls, "current_tx", None)  # None for a compile ahead of time
    names = (*_VARIABLES, *tracer.f_code.co_varnames[:1]) if tracer else ()
    found = (Owner(_module_in(tracer.f_locals.get(name)), name) for name in names)
    return next((each for each in found if isinstance(each.module, nn.Module)), None)


def calling_modules() -> list[tuple[nn.Module, bool]]:
    """Those whose calls are under way, from the outermost. Each comes with whether it was compiled."""
    calls, frame = list[nn.Module](), inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code is nn.Module._wrapped_call_impl.__code__:
            calls.insert(0, frame.f_locals["self"])
    wrapped = [each._orig_mod for each in calls if isinstance(each, eval_frame.OptimizedModule)]
    # Dynamo's wrapper calls one of torch's own modules from inside the function that is being compiled.
    calls += [each for each in wrapped if each not in calls]
    return [
        (each, each in wrapped or each._compiled_call_impl is not None)
        for each in calls
        if not isinstance(each, _WRAPPERS)
    ]


def named_layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """As `named_modules` gives them, but with no trace of torch.compile, and a shared one under each name."""
    return [
        (".".join(part for part in name.split(".") if part != "_orig_mod"), layer)
        for name, layer in model.named_modules(remove_duplicate=False)
    ]


def reuse_only_if(own: Owner, holds: Callable[[nn.Module], bool], meaning: str) -> None:
    """Dynamo runs one compiled function for all modules of a class. Now it asks `holds` of each first."""

    def build(builder: Any, guard: Any) -> None:
        builder.get_guard_manager(guard).add_lambda_guard(lambda x: holds(_module_in(x)), [meaning], None)

    install_guard(LocalSource(own.variable).make_guard(build))


def ends_in_a_break(module: fx.GraphModule) -> bool:
    """Whether more of the same function will be compiled as another graph."""
    return bool(getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False))
