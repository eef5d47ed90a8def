"""Spells the ops on tensors that are short along one dimension once for each place along it.

Each *part* keeps that dimension, with a length of 1. A sum along it becomes a few additions.
"""

from functools import partial, reduce
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, shape_of, value_of
from schedulers.fuser.building import Builder
from schedulers.torch_internals import compiling

_ATEN = aten.aten
_FOLDS = {_ATEN.sum: _ATEN.add.Tensor, _ATEN.amax: _ATEN.maximum.default, _ATEN.amin: _ATEN.minimum.default}


def is_fold(node: Node, dim: int) -> bool:
    """Whether it reduces floats along just that dimension, which counts from the end."""
    if op_of(node) not in _FOLDS or node.kwargs:
        return False
    source = value_of(node.args[0])
    return bool(aten.reduced_dims(node) == [dim + source.dim()] and source.is_floating_point())


def is_long(node: Node, dim: int) -> bool:
    """Whether it is a tensor that varies along that dimension."""
    return isinstance(value := value_of(node), Tensor) and value.dim() >= -dim and shape_of(node)[dim] != 1


class Parts:
    """`dim` counts from the end, and has `count` places."""

    def __init__(self, dim: int, count: int) -> None:
        self.dim, self.count = dim, count
        self.known: dict[Node, list[Node]] = {}

    def of(self, node: Node, user: Node) -> list[Node]:
        """Any that are not known yet are made now, where `user` can have them."""
        if node in self.known:
            return self.known[node]
        if not is_long(node, self.dim):
            return [node] * self.count
        if op_of(node) is _ATEN.expand and not is_long(node.all_input_nodes[0], self.dim):
            shape = shape_of(node)
            shape[self.dim] = 1
            return [Builder(user).shaped(_ATEN.expand.default, node.all_input_nodes[0], shape)] * self.count
        if aten.is_pointwise(node) and len(node.all_input_nodes) == 1:  # such as a gradient's cast
            return self.spell(node)
        cut = partial(Builder(user).call, _ATEN.slice.Tensor, node, self.dim)
        return [cut(number, number + 1) for number in range(self.count)]

    def spell(self, node: Node) -> list[Node]:
        """For a pointwise op."""
        given, build = {arg: self.of(arg, node) for arg in node.all_input_nodes}, Builder(node)

        def arguments(number: int) -> Any:
            return map_arg(node.args, lambda arg: given[arg][number])

        self.known[node] = [build.again(arguments(number)) for number in range(self.count)]
        return self.known[node]

    def fold(self, node: Node) -> None:
        combine = partial(Builder(node).call, _FOLDS[op_of(node)])
        self.put_in_place_of(node, reduce(combine, self.of(node.all_input_nodes[0], node)))

    def put_in_place_of(self, node: Node, part: Node) -> None:
        if value_of(node).dim() < value_of(part).dim():
            part = Builder(node).call(_ATEN.squeeze.dim, part, self.dim)
        node.replace_all_uses_with(part if compiling.is_backward(node) else Builder(node).laid_out(part))
