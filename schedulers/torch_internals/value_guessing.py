"""Fake tensors that a model's own code can run on, with or without a GPU."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

aten: Any = torch.ops.aten


class Guessing(FakeTensorMode):
    """Fake tensors for code that also looks at values. It sees zeros, but `nonzero` finds one element.

    So a check for NaNs passes, and a loop over the experts that were chosen runs once.
    """

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten._grouped_mm.default and args[0].dtype == torch.float32:
            with self:  # the real op takes fp32, and torch's fake one does not
                return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs or {}).float()
        try:
            return super().dispatch(func, types, args, kwargs or {})
        except (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException):
            device = next(t.device for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, Tensor))
        with _disable_current_modes():
            args, kwargs = pytree.tree_map_only(fake_tensor.FakeTensor, _guess, (args, kwargs or {}))
            if func is aten.nonzero.default:
                args = (args[0].clone(memory_format=torch.contiguous_format),)
                args[0].view(-1)[:1] = 1
            results = func(*args, **kwargs)
        with self:
            return pytree.tree_map_only(Tensor, lambda result: _blank(result, device), results)


def _guess(like: Tensor) -> Tensor:
    return torch.zeros((), dtype=like.dtype).expand(like.shape)


def _blank(like: Tensor, device: torch.device) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)
