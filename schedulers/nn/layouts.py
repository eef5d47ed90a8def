"""The layouts of torch's results, on which a model that was written for torch may count.

Our results keep their input's order of axes, so an input is put in the order that torch's result would have.
Where that takes a copy, torch's own op makes one too.
"""

from itertools import pairwise

import torch
from torch import Tensor

from schedulers.ops.like_torch import like_torch

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@like_torch
def channels_last_or_contiguous(x: Tensor) -> Tensor:
    if x.is_contiguous():
        return x
    if x.dim() in _CHANNELS_LAST:
        layout = _CHANNELS_LAST[x.dim()]
        if x.is_contiguous(memory_format=layout):
            return x
        # A slice of a channels-last tensor counts as one.
        strides = [x.stride(axis) for axis in (1, *range(x.dim() - 1, 1, -1), 0)]
        if strides[0] > 0 and all(inner <= outer for inner, outer in pairwise(strides)):
            return x.contiguous(memory_format=layout)
    return x.contiguous()


@like_torch
def for_group_norm(x: Tensor) -> Tensor:
    """torch has a channels-last kernel only for the CPU."""
    return x.contiguous() if x.is_cuda else channels_last_or_contiguous(x)


def for_batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """On a GPU, torch's own kernel keeps any order of axes. cuDNN, which takes the common cases, does not."""
    if x.is_cuda:
        by_cudnn = (
            x.dtype != torch.bfloat16
            and x.dim() > 2
            and weight is not None
            and bias is not None
            and weight.dtype != torch.float16
            and torch.backends.cudnn.enabled
        )
        if not by_cudnn:
            return x
    return channels_last_or_contiguous(x)
