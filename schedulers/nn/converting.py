"""Turn a model's norms into ours."""

from typing import Any, TypeVar

import torch

from schedulers.nn import class_swap, modules
from schedulers.nn.base import Fused

Model = TypeVar("Model", bound=torch.nn.Module)

_OURS: dict[type, type] = {
    getattr(torch.nn, name): kind
    for name, kind in vars(modules).items()
    if isinstance(kind, type) and issubclass(kind, Fused) and hasattr(torch.nn, name)
}


def convert(model: Model, *, keep_layout: bool = False) -> Model:
    """Swap torch's normalization modules for ours, in place, and return `model`. Subclasses stay as they are.

    Results have the strides of torch's. With `keep_layout` they keep their input's order of axes, which saves
    copies in a channels-last model, but can break a `.view` that counts on a contiguous result.
    """
    for module in class_swap.checked(model).modules():
        if type(module) in _OURS and not class_swap.has_our_names(module):
            class_swap.become(module, _OURS[type(module)], keep_layout=keep_layout)
    return model


def convert_sync_batchnorm(module: Model, process_group: Any = None) -> Model:
    """Make each batch norm a `SyncBatchNorm` with the same activation, in place, and return `module`.

    That includes timm's `BatchNormAct2d`. Any other subclass with a `forward` of its own raises a TypeError,
    and nothing changes.
    """
    modules.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
    return module
