"""The places where Inductor runs a pass of ours, with the user's own passes left as they are."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from typing import Any, cast

from torch import fx
from torch._functorch._aot_autograd import graph_compile
from torch._guards import CompileContext, compile_context
from torch._inductor import config, custom_graph_pass, select_algorithm
from torch._inductor.codegen import common
from torch._inductor.utils import get_all_devices, get_donated_idxs
from torch.utils._config_module import _UNSET_SENTINEL

# Inductor asks only an instance of its own class for a `uuid`.
GraphPass = custom_graph_pass.CustomGraphPass


def as_list(passes: Any) -> list[Any]:
    """An option's value may be no pass, one, or several."""
    return list(passes) if isinstance(passes, list | tuple) else [passes] if passes else []


def setting(option: str) -> Any:
    return getattr(config, option)


def amend_option(option: str, amend: Callable[[Any], Any]) -> None:
    """From now on, Inductor reads the option as `amend` of the value that the user gave it.

    Setting it would not do: a later value would replace ours, and in newer releases each thread has its own.
    An option that this release lacks is skipped.
    """
    if not (entry := cast(Any, config)._config.get(option)):
        return

    def amended(entry: Any) -> Any:
        given = entry.user_override
        given = given.get() if isinstance(given, ContextVar) else given
        return amend(entry.default if given is _UNSET_SENTINEL else given)

    entry.__class__ = type("Amended", (type(entry),), {"env_value_force": property(amended)})


def run_last_after_autograd(run: Callable[[fx.Graph], None], key: Callable[[], str | None]) -> None:
    """As each device's own pass, which follows the user's. `key` goes into the key of Inductor's caches."""
    common.init_backend_registration()
    for device, earlier in common.custom_backend_passes.items():
        if not isinstance(earlier, _DevicePass):
            common.custom_backend_passes[device] = _DevicePass(device, earlier, run, key)


class _DevicePass(custom_graph_pass.CustomGraphModulePass):
    def __init__(
        self, device: str, earlier: Any, run: Callable[[fx.Graph], None], key: Callable[[], str | None]
    ) -> None:
        self._device, self._earlier, self._run, self._key = device, earlier, run, key

    def __call__(self, module: fx.GraphModule) -> None:
        if self._earlier:
            self._earlier(module)
        used = {device.type for device in get_all_devices(module)}
        if self._device == [each for each in common.custom_backend_passes if each in used][-1]:  # only once
            self._run(module.graph)

    def uuid(self) -> Any:
        """With no key of ours, it is what it would be without us.

        A backward may overwrite the saved tensors that autograd donates, and a retained graph donates none.
        Inductor's own key does not tell the two apart.
        """
        earlier, own = self._earlier and self._earlier.uuid(), self._key()
        return (earlier, own, tuple(get_donated_idxs() or ())) if own else earlier


def keep_biases_in_products(applies: Callable[[], bool]) -> None:
    """From now on, max-autotune leaves out `addmm` where it can have `bias_addmm`, as the default mode does.

    The first copies the bias into every row before the product, which takes up to twice the time. But the
    second takes the host longer to call, and on a slow host that is all that Inductor's timer sees.
    """

    def without_copies(choices: list[Any]) -> list[Any]:
        if applies() and any(choice.name == "bias_addmm" for choice in choices):
            return [choice for choice in choices if choice.name != "addmm"]
        return choices

    select_algorithm.add_preprocessing_fn(without_copies)


def before_backward(prepare: Callable[[CompileContext], bool]) -> None:
    """From now on, each graph's backward is compiled in a context of its own, which `prepare` gets first.

    If that returns True, the backward is compiled at once, but that result is dropped. So it is still
    compiled when it first runs, mostly from the cache. Only then does torch know whether the graph is to be
    retained, and so whether backward may overwrite what was saved.
    """
    stages: Any = graph_compile
    compile_backward = stages._aot_stage2b_bw_compile

    def in_own_context(*arguments: Any, **named: Any) -> Any:
        context = copy(CompileContext.try_get())
        rehearses = context and prepare(context)
        with compile_context(context):
            postponed, compiled = compile_backward(*arguments, **named)
            if compiled is None and rehearses:
                given = inspect.signature(compile_backward).bind(*arguments, **named).arguments
                at_once = replace(given["aot_config"], force_non_lazy_backward_lowering=True)
                with suppress(Exception):  # the real compile will raise it, if backward is ever run
                    compile_backward(**given | {"aot_config": at_once})
        return postponed, compiled

    stages._aot_stage2b_bw_compile = in_own_context
