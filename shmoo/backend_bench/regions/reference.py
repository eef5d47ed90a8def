"""A region's exact results: the same function, run eagerly in float64."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class _Exact(TorchFunctionMode):
    """Inside, a cast to another floating type does nothing, and dropout keeps what `mask` says."""

    def __init__(self, mask: Tensor | None) -> None:
        super().__init__()
        self._mask = mask

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.dropout:
            return args[0] * self._mask / (1 - kwargs["p"])
        if func is Tensor.view and args[-1] is torch.int32:  # the code expects fp32's bits
            return args[0].float().view(torch.int32)
        if kwargs.get("dtype") is torch.float32:
            kwargs = kwargs | {"dtype": torch.float64}
        if func is Tensor.float or (func is Tensor.to and getattr(args[-1], "is_floating_point", 0) is True):
            return args[0].double()
        return func(*args, **kwargs)


def exactly(function: Callable[..., Any], mask: Tensor | None) -> Callable[..., Any]:
    """The function for float64 inputs. It does without cuDNN, which lacks some layouts in that type."""

    def run(*inputs: Tensor) -> Any:
        with torch.backends.cudnn.flags(enabled=False), _Exact(mask):
            return function(*inputs)

    return run


def in_float64(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [
        t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t for t in tensors
    ]
