"""Adds nodes to a graph whose nodes all have fake results."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node

from heuristics.problem.axes import memory_order
from schedulers.fuser import aten
from schedulers.fuser.aten import value_of
from schedulers.fuser.reporting import origins
from schedulers.torch_internals import compiling


def erase_unused(nodes: Iterable[Node]) -> None:
    """Those that nothing uses, and then all that only they used."""
    waiting = set(nodes)
    while waiting:
        waiting.remove(node := max(waiting))
        if not node.users and not node.is_impure():
            waiting.update(node.all_input_nodes)
            node.graph.erase_node(node)


def _order_of(node: Node) -> list[int]:
    return memory_order(list(map(compiling.size_hint, value_of(node).stride())))


def long_dims(node: Node) -> list[int]:
    """Those that are longer than 1, in the order that they have in memory."""
    return [dim for dim in _order_of(node) if aten.shape_of(node)[dim] != 1]


class Builder:
    """Each new node counts as part of the same call in the user's model as `like`, and comes before it."""

    def __init__(self, like: Node, before: Node | None = None) -> None:
        """New nodes may come `before` another instead."""
        self._like, self._before = like, before or like

    @cached_property
    def _sizes(self) -> compiling.SizeNodes:
        return compiling.SizeNodes(self._like.graph)

    def call(self, target: Any, *arguments: Any, **named: Any) -> Node:
        with self._like.graph.inserting_before(self._before):
            node = self._like.graph.call_function(target, arguments, named)
        node.meta = origins.inherited(self._like) | {"val": compiling.fake_result(node)}
        return node

    def again(self, arguments: Any) -> Node:
        """The same op as `like`, with all that is known of it, on other arguments."""
        node = self.call(self._like.target, *arguments, **self._like.kwargs)
        node.meta = {key: value for key, value in self._like.meta.items() if key != "tensor_meta"} | node.meta
        return node

    def shaped(self, target: Any, node: Node, shape: list[Any]) -> Node:
        """For an op that takes a tensor and the shape of its result, which may have symbolic sizes."""
        if aten.shape_of(node) == shape:
            return node
        return self.call(target, node, self.size_nodes(shape))

    def arange(self, length: Node | int, device: torch.device, dtype: torch.dtype = torch.int64) -> Node:
        options = {"start": 0, "step": 1, "dtype": dtype, "device": device, "requires_grad": False}
        return self.call(aten.prims.iota.default, length, **options)

    def length_of(self, node: Node, dim: int) -> Node | int:
        """A symbolic one is asked of the tensor, since it may depend on data."""
        length = aten.shape_of(node)[dim]
        return length if isinstance(length, int) else self.call(aten.aten.sym_size.int, node, dim)

    def numbers(self, length: Any, dim: int, device: torch.device) -> Node:
        """From 0 on, as int32, along a dimension that counts from the end."""
        row = self.arange(self.size_nodes([length])[0], device, torch.int32)
        return self.shaped(aten.aten.reshape.default, row, [length, *[1] * (-dim - 1)])

    def as_a_reduction(self, row_values: Node, shape: list[Any], dim: int) -> Node:
        """The same values, as the maxima of their copies along whole rows. A kernel takes no pass for that.

        A region grows only around a reduction, and this gives one to a backward that has no other left.
        """
        copies = self.shaped(aten.aten.expand.default, row_values, shape)
        return self.call(aten.aten.amax.default, copies, [dim], True)

    def laid_out(self, node: Node) -> Node:
        """With its dimensions in the order that `like` has in memory. A caller or a view may depend on it."""
        if long_dims(node) == long_dims(self._like):
            return node
        order, permute = _order_of(self._like), aten.aten.permute.default
        dense = self.call(
            aten.aten.clone.default, self.call(permute, node, order), memory_format=torch.contiguous_format
        )
        return self.call(permute, dense, [order.index(dim) for dim in range(len(order))])

    def size_nodes(self, sizes: list[Any]) -> list[Any]:
        builders = list(map(self._sizes.builder, sizes))
        with self._like.graph.inserting_before(self._before):
            return [build() for build in builders]

    def converted(self, node: Node, dtype: torch.dtype) -> Node:
        convert = aten.prims.convert_element_type.default
        return node if value_of(node).dtype == dtype else self.call(convert, node, dtype)
