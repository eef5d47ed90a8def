"""A model with what it takes to train it."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from torch import Tensor, nn


def _only_loss(forward: Callable[..., Tensor], *batch: Tensor) -> tuple[None, Tensor]:
    return None, forward(*batch)


class Trainable(NamedTuple):
    model: nn.Module
    data: Callable[[], Sequence[Tensor]]
    """A random batch, on the default device."""
    run: Callable[..., tuple[Tensor | None, Tensor]] = _only_loss
    """Takes `forward`, compiled or not, and a batch's tensors. Returns an output to check, and the loss."""
    learning_rate: float = 0.01
    loss: Callable[..., Tensor] | None = None
    """From a batch's tensors. If there is one, it is compiled in place of the model."""
    clips: bool = False
    """Whether it trains as language models do, with clipping and AdamW in place of SGD."""
    narrow: Sequence[nn.Module] = ()
    """Layers that autocast does not reach, so that their weights must have its type."""

    @property
    def forward(self) -> Callable[..., Any]:
        return self.loss or self.model


def library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise ValueError(
            f"this model needs {name}, which cannot be imported ({error}); "
            f"run pip install '.[{name}]' in the reduction-schedulers checkout"
        ) from None
