"""Changes a module's class, while it stays the same object.

So its parameters, buffers and hooks stay too, and so do an optimizer's references to them.
"""

from collections.abc import Collection
from typing import Any

from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from schedulers.nn.base import Fused


def checked(model: Module) -> Module:
    if not isinstance(model, Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    return model


def has_our_names(module: Module) -> bool:
    return hasattr(module, "activation") or hasattr(module, "keep_layout")


def obstacle(module: Module, plain_forwards: Collection[object]) -> str | None:
    """Why the module cannot become one of ours, which does what `plain_forwards` do."""
    if type(module).forward not in plain_forwards or "forward" in vars(module):
        return "it has a forward of its own, which would be lost"
    if isinstance(module, LazyModuleMixin):
        return "it has no parameters yet, so run the model once first"
    if is_parametrized(module):
        return "its parametrizations would be lost, so add them afterwards"
    if not isinstance(module, Fused) and has_our_names(module):
        return "its attribute `activation` or `keep_layout` would change its meaning"
    return None


def become(module: Module, kind: type, **attributes: Any) -> None:
    module.__class__ = kind
    module.__setstate__(vars(module) | attributes)
