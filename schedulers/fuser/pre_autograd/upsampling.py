"""Spell upsampling by repetition as a broadcast. Its gradient is then a sum, with no atomics."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from schedulers.fuser.pre_autograd.dynamo_nodes import arguments_of, name_of, tensor_of
from schedulers.fuser.pre_autograd.replacing import define, insert, order_of, replaceable, swap, turned_back
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import example_of

_INTERPOLATE_ARGUMENTS = "input size scale_factor mode align_corners recompute_scale_factor antialias"
# torch finds each source through the scale's reciprocal, and only a power of two has an exact one.
EXACT_SCALES = (1, 2, 4, 8)


def _upsample(x: Tensor, times: list[int], dtype: torch.dtype, order: list[int]) -> Tensor:
    """Repeats each element along the dimensions after the channels. `order` is the result's, in memory."""
    repeats = [([1, 1, *times])[dim] for dim in order]
    turned = x.permute(order).to(dtype)
    paired = turned[(slice(None), None) * x.dim()]
    spread = paired.expand([n for pair in zip(turned.shape, repeats, strict=True) for n in pair])
    shape = [n * repeat for n, repeat in zip(turned.shape, repeats, strict=True)]
    return turned_back(spread.clone(memory_format=torch.contiguous_format).view(shape), order)


UPSAMPLE = define("spelled_upsample", "Tensor x, int[] times, ScalarType dtype, int[] order", _upsample)


def repeat_elements(visit: Visit) -> Iterator[Node]:
    for node in replaceable(visit, lambda node: name_of(node) == "interpolate"):
        given, y = arguments_of(node, _INTERPOLATE_ARGUMENTS.split()), example_of(node)
        scales, x = given.get("scale_factor"), tensor_of(given.get("input"))
        if x is None or given.get("mode", "nearest") != "nearest" or not y.requires_grad:
            continue
        times: list[Any] = list(scales) if isinstance(scales, list | tuple) else [scales] * (x.dim() - 2)
        if all(isinstance(n, int | float) and n in EXACT_SCALES for n in times):
            arguments = (given["input"], [int(n) for n in times], y.dtype, order_of(node))
            yield swap(node, insert(node, UPSAMPLE, *arguments))
