"""Where the function that Dynamo is compiling lies in the user's model.

After a graph break, or in a model that is compiled block by block, that function belongs to one part of it.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torch import fx, nn
from torch._dynamo import convert_frame, eval_frame, symbolic_convert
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
    """Of a bound method too, and of the `*args` that a method's decorator gets."""
    value = value[0] if type(value) is tuple and value else value
    return getattr(value, "__self__", value) if inspect.ismethod(value) else value


def _tracer() -> Any:
    """None for a compile ahead of time."""
    return getattr(symbolic_convert.tls, "current_tx", None)


def owner() -> Owner | None:
    """Failing those variables, the function's first argument."""
    if not (tracer := _tracer()):
        return None
    named, rest, _ = inspect.getargs(tracer.f_code)
    values = {name: tracer.f_locals.get(name) for name in (*_VARIABLES, *named[:1])}
    values = {name: value for name, value in values.items() if not isinstance(value, tuple)}
    if rest and not tracer.f_code.co_argcount:
        values[rest] = tracer.f_locals.get(rest)
    found = (Owner(_module_in(value), name) for name, value in values.items())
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


def modules_around(node: fx.Node) -> dict[str, int]:
    """The `id` of each module whose call a node of Dynamo's lies in, by its key in the node's stack."""
    ids = {key: key.partition("@")[0] for key in node.meta.get("nn_module_stack") or ()}
    return {key: int(number) for key, number in ids.items() if number.isdigit()}


def rename_modules(nodes: Iterable[fx.Node], names: Mapping[int, str]) -> None:
    """Dynamo notes how it reached each module, which may be through decorators. `names` has them by `id`."""
    for node in nodes:
        for key, number in modules_around(node).items():
            if number in names:
                stack = node.meta["nn_module_stack"]
                path = f"L['self'].{names[number]}".removesuffix(".")
                node.meta["nn_module_stack"] = {**stack, key: (path, stack[key][1])}


def reuse_only_if(own: Owner, holds: Callable[[nn.Module], bool], meaning: str) -> None:
    """Dynamo runs one compiled function for all modules of a class. Now it asks `holds` of each first."""

    def build(builder: Any, guard: Any) -> None:
        builder.get_guard_manager(guard).add_lambda_guard(lambda x: holds(_module_in(x)), [meaning], None)

    install_guard(LocalSource(own.variable).make_guard(build))


def ends_in_a_break(module: fx.GraphModule) -> bool:
    """Whether more of the same function will be compiled as another graph."""
    return bool(getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False))


def is_a_whole_call(module: fx.GraphModule) -> bool:
    """Whether the graph has all that the innermost of `calling_modules` does in this call."""
    if not (tracer := _tracer()) or ends_in_a_break(module) or ends_in_a_break(tracer.output):
        return False
    frame, is_outside_dynamo = inspect.currentframe(), False
    while frame := frame and frame.f_back:
        if frame.f_code is convert_frame.CatchErrorsWrapper.__call__.__code__:
            is_outside_dynamo = True
        elif is_outside_dynamo and frame.f_code is nn.Module._wrapped_call_impl.__code__:
            return True
        elif is_outside_dynamo and not frame.f_globals.get("__name__", "").startswith("torch."):
            break  # the user's code has already begun
    return False
