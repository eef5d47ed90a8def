"""What all the modules share."""

from types import FunctionType
from typing import Any

import torch
from torch import fx

from schedulers.nn.guard import Guarded
from schedulers.ops.activations import check_activation

_UNTRACED_CALL = torch.nn.Module.__call__  # a tracer puts its own in the place of this


class Leaf(torch.nn.Module):
    """One node in a `torch.fx` trace, as torch's modules are, so that its hooks and its mode stay live."""

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        call = torch.nn.Module.__call__
        if call is not _UNTRACED_CALL:
            traced = [given for given in (*arguments, *named.values()) if isinstance(given, fx.Proxy)]
            # A constant is no proxy, though a parameter is. Looking at that adds a node, so it comes last.
            proxy = traced[0] if traced else getattr(self, "weight", None)
            if isinstance(proxy, fx.Proxy):
                return self._record(proxy.tracer, arguments, named)
        return call(self, *arguments, **named)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith(f"{__package__}."):
            # torch.compile limits how often one code object compiles, so each class gets its own.
            code = Leaf.__call__.__code__.replace(co_name=cls.__name__)
            cls.__call__ = FunctionType(code, globals())  # type: ignore[method-assign]

    def _record(self, tracer: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        def as_one_node(*arguments: Any, **named: Any) -> Any:
            return tracer.create_proxy("call_module", tracer.path_of_module(self), arguments, named)

        return tracer.call_module(self, as_one_node, arguments, named)


class Fused(Leaf, Guarded):
    """A normalization, with its activation."""

    keep_layout = True
    """Whether the result keeps the input's order of axes, also where torch's would not."""

    def __init__(self, *arguments: Any, activation: str | None = None, **options: Any) -> None:
        check_activation(activation)
        super().__init__(*arguments, **options)
        self.activation = activation

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self.activation!r}" if self.activation else "")
