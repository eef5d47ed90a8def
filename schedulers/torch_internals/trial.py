"""Compiles a user's model once, for a look at it, apart from the user's own compiles."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any, cast

import torch
from torch import nn
from torch._C._dynamo.eval_frame import reset_code
from torch._dynamo import config as dynamo_config
from torch._dynamo import convert_frame, eval_frame
from torch._functorch import config as functorch_config
from torch._inductor import list_mode_options


@contextmanager
def trial_call(fn: Callable[..., Any], backend: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """Yields `fn` compiled anew with `backend`, backward at once, even where parts are compiled already.

    Dynamo keeps what it compiled with each function's code, and only so much for each. So that is dropped
    afterwards. With no graph break, it is only the code of the wrapper here.
    """

    def call(*arguments: Any, **named: Any) -> Any:
        return fn(*arguments, **named)

    compiled: list[CodeType] = []
    fresh = FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    with (
        cast(Any, dynamo_config).patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20),
        cast(Any, functorch_config).patch(force_non_lazy_backward_lowering=True, enable_autograd_cache=False),
        torch.compiler.set_stance("default", force_backend=backend),
        convert_frame.register_bytecode_hook(lambda code, new: compiled.append(code)),
    ):
        try:
            yield torch.compile(fresh, backend=backend, dynamic=False)
        finally:
            for code in compiled:
                reset_code(code)


def compiled_with(model: Any) -> tuple[Any, dict[str, Any]]:
    """The backend and the options that torch.compile got for a function, a module or its first such part."""
    calls = [model]
    if isinstance(model, nn.Module):
        calls = [
            call for part in model.modules() for call in (part._compiled_call_impl, vars(part).get("forward"))
        ]
    for call in filter(inspect.isfunction, calls):
        context = inspect.getclosurevars(call).nonlocals.get("self")
        if isinstance(context, eval_frame.OptimizeContext):
            wrapper: Any = eval_frame.innermost_backend(cast(Any, context.callback))
            if isinstance(wrapper, torch._TorchCompileWrapper):
                mode, options = (wrapper.kwargs.get(name) for name in ("mode", "options"))
                return wrapper.compiler_fn, dict(options or list_mode_options(mode or "default"))
            return "inductor", dict(getattr(wrapper, "config", {}))
    return None, {}


def tables_of(module: nn.Module) -> list[dict[str, Any]]:
    """Of its own attributes, parameters and buffers."""
    return [vars(module), module._parameters, module._buffers]
