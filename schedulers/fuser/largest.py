"""The op that stands for a `topk` in a graph. Each of its results has one element for each row."""

import torch
from torch import Tensor

_library = torch.library.Library("schedulers", "FRAGMENT")
_library.define("topk(Tensor x, int dim, *, int k) -> Tensor[]")
OP = torch.ops.schedulers.topk


def _one_by_one(x: Tensor, dim: int, *, k: int) -> list[Tensor]:
    """The k values, and then their places. This runs only where the report says that the op was left."""
    parts = (part for whole in x.topk(k, dim) for part in whole.split(1, dim))
    return [part.clone(memory_format=torch.contiguous_format) for part in parts]


_library.impl("topk", _one_by_one, "CompositeExplicitAutograd")
torch.library.register_fake(OP.default, _one_by_one, lib=_library)
