"""Undoes what a training step does to a model, to its gradients and to the random generators."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from schedulers.fuser.holdings import tables_in


def leaves_behind(results: Iterable[Tensor]) -> Iterator[Tensor]:
    """The tensors that backward would give a gradient."""
    waiting: list[Any] = [result.grad_fn for result in results]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


class Keeper(ExitStack):
    """As its block ends, all that it was told to keep is as it was."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[int, Tensor] = {}

    def keep_random_state(self) -> None:
        # Asking a card for its state would start CUDA on it.
        cards = {t.device.index for t in self.tensors.values() if t.is_cuda}
        cards |= {torch.cuda.current_device()} if torch.cuda.is_initialized() else set()
        self.enter_context(torch.random.fork_rng(sorted(cards)))
        self.callback(random.setstate, random.getstate())
        self.callback(np.random.set_state, np.random.get_state())

    def keep(self, values: Iterable[Any]) -> None:
        """Those that are modules or tensors."""
        for value in values:
            for table in tables_in(value):
                self.callback(table.update, dict(table))  # a step may put another tensor in one's place
                self.keep(each for each in table.values() if isinstance(each, Tensor))
            if isinstance(value, Tensor) and value.is_leaf and id(value) not in self.tensors:
                self.tensors[id(value)] = value
                # The step needs the GPU's memory. A subclass, such as a shard, may not move.
                is_plain = type(value) in (Tensor, nn.Parameter)
                saved = value.detach().to("cpu" if is_plain else value.device, copy=True)
                self.callback(_put_back, value, saved, value.grad)
                value.grad = None


def _put_back(tensor: Tensor, saved: Tensor, gradient: Tensor | None) -> None:
    tensor.grad = gradient
    is_expanded = tensor.layout != torch.strided or 0 in tensor.stride()  # nothing can have written it
    if not is_expanded and not tensor.is_inference():
        tensor.data.copy_(saved)  # unseen by autograd, for which the values never changed
