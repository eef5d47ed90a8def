"""A model with what it takes to train it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn


class Trainable(NamedTuple):
    model: nn.Module
    data: Callable[[], Sequence[Tensor]]
    """A random batch, on the default device."""
    run: Callable[..., tuple[Tensor, Tensor]]
    """Takes the model, compiled or not, and a batch's tensors. Returns the output to check, and the loss."""
    learning_rate: float = 0.01
