"""Spare a pass over a convolution's input or result."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from schedulers.fuser.pre_autograd.dynamo_nodes import name_of, reading_exposed_memory, tensor_of
from schedulers.fuser.pre_autograd.replacing import define, insert, replaceable, swap
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling, example_of

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")


def _add_bias(x: Tensor, bias: Tensor) -> Tensor:
    return x + bias.to(x.dtype).view(-1, *[1] * (x.dim() - 2))


ADD_BIAS = define("spelled_bias", "Tensor x, Tensor bias", _add_bias)


def part_from_bias(visit: Visit) -> Iterator[Node]:
    """torch saves the result with its bias, which takes a pass to add. Now the next kernel adds it."""
    for node in replaceable(visit, _has_a_bias):
        convolve: Any = node.target
        with node.graph.inserting_before(node):
            bare = node.graph.call_function(convolve, (*node.args[:2], None, *node.args[3:]), node.kwargs)
        bare.meta = dict(node.meta)
        added = insert(node, ADD_BIAS, bare, node.args[2])
        compiling.rename_source(added, "bias")
        yield swap(node, added)


def _has_a_bias(node: Node) -> bool:
    if name_of(node) not in _CONVOLUTIONS or len(node.args) < 3 or tensor_of(node.args[2]) is None:
        return False
    is_batched = bool(example_of(node).dim() == int(name_of(node)[4]) + 2)
    return is_batched and not _is_gated_later(node)


def _is_gated_later(node: Node) -> bool:
    """As in squeeze and excitation. Where a sum is used on both sides of another convolution, autograd saves
    what the second use gives as well. For a convolution's own result it does not."""
    first, last = min(node.users, default=node), max(node.users, default=node)
    if name_of(last) not in ("mul", "imul", "mul_"):
        return False
    between = takewhile(lambda other: other is not last, _from(first))
    return any(name_of(other) in (*_CONVOLUTIONS, "linear") for other in between)


def _from(node: Node) -> Iterator[Node]:
    while True:
        yield node
        node = node.next


def keep_channels_last(visit: Visit) -> Iterator[Node]:
    """For a call of `contiguous` that a convolution with channels-last weights would only undo."""
    found = replaceable(visit, _is_undone)
    exposed = reading_exposed_memory(visit.graph) if found else ()
    for node in found:
        if node not in exposed:
            # Still a copy, since the model may overwrite the original. Inductor drops it.
            node.target, node.kwargs = "clone", {"memory_format": torch.channels_last}
            yield node


def _is_undone(node: Node) -> bool:
    if node.op != "call_method" or node.target != "contiguous" or node.kwargs or len(node.args) > 1:
        return False
    x, source = tensor_of(node), tensor_of(node.args[0])
    if x is None or source is None or source is x or x.dim() != 4:  # it may make no copy at all
        return False
    readers = all(_is_channels_last_convolution(user) and node not in user.args[1:] for user in node.users)
    return readers and source.is_contiguous(memory_format=torch.channels_last)


def _is_channels_last_convolution(node: Node) -> bool:
    result = tensor_of(node)
    if name_of(node) not in _CONVOLUTIONS or result is None:
        return False
    return compiling.size_hint(result.stride(1)) == 1
