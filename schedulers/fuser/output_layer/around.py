"""The nodes around the op. It has one row for each of the product's, and the graph's tensors may not."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import value_of
from schedulers.fuser.building import Builder
from schedulers.fuser.output_layer.members import reached
from schedulers.fuser.output_layer.rows import Cut, Place, shape_of
from schedulers.fuser.output_layer.scaling import Scaling
from schedulers.runtime.slabs import FP16_GRADIENT, sum_dtype

_ATEN = aten.aten


def rows_first(rank: int, place: Place) -> list[int]:
    return [*place.dims, *(dim for dim in range(rank) if dim not in place.dims)]


def undone(order: Sequence[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


def put_in_place_of(old: Node, size: Any) -> None:
    """In all its uses. A size may be a node or a number."""
    for user in list(old.users):
        user.args, user.kwargs = torch.fx.map_arg(
            (user.args, user.kwargs), lambda arg: size if arg is old else arg
        )


class Around(Builder):
    """Its place moves, and it brings along any argument that the graph makes only later."""

    def __init__(self, product: Node, at: Node) -> None:
        super().__init__(at)
        self._product, self._numbers = product, dict[tuple[Cut, ...], Node]()

    def move_to(self, at: Node) -> None:
        self._like = self._before = at

    def call(self, target: Any, *arguments: Any, **named: Any) -> Node:
        node = super().call(target, *arguments, **named)
        later = reached(node.all_input_nodes, lambda arg: arg.all_input_nodes if node < arg else ())
        for arg in sorted(arg for arg in later if node < arg):  # such as a mask that backward makes
            node.prepend(arg)
        return node

    def size(self, size: Any) -> Any:
        return self.size_nodes([size])[0]

    def widened(self, node: Node) -> Node:
        return self.converted(node, sum_dtype(value_of(node).dtype))

    def reshaped(self, node: Node, shape: Sequence[Any]) -> Node:
        if shape_of(node) == list(shape):
            return node
        return self.call(_ATEN.view.default, self._dense(node), self.size_nodes(list(shape)))

    def permuted(self, node: Node, order: Sequence[int]) -> Node:
        return node if list(order) == sorted(order) else self.call(_ATEN.permute.default, node, list(order))

    def matrix(self, node: Node) -> Node:
        """From a batch whose matrices are all the same one."""
        return node if len(shape_of(node)) == 2 else self.call(_ATEN.select.int, node, 0, 0)

    def as_rows(self, node: Node, place: Place, spread: Sequence[Any] | None) -> Node:
        """A matrix. A row that was sliced away repeats the first that was not, so its target is valid."""
        if spread:
            node = self.call(_ATEN.expand.default, node, self.size_nodes(list(spread)))
        node = self.permuted(node, rows_first(len(shape_of(node)), place))
        shape, count = shape_of(node), len(place.dims)
        node = self.reshaped(node, [prod(shape[:count]), prod(shape[count:])])
        if not place.cuts:
            return node
        return self.call(
            _ATEN.index.Tensor, node, [self.call(_ATEN.clamp_min.default, self._number(place.cuts), 0)]
        )

    def from_rows(self, node: Node, place: Place, shape: Sequence[Any]) -> Node:
        width = shape_of(node)[1]
        for cut in place.cuts:
            node = self.reshaped(node, [cut.outer, cut.length, cut.inner, width])
            node = self.call(
                _ATEN.slice.Tensor, node, 1, self.size(cut.start), self.size(cut.start + cut.count)
            )
        order = rows_first(len(shape), place)
        return self._dense(self.permuted(self.reshaped(node, [shape[dim] for dim in order]), undone(order)))

    def are_kept(self, cuts: tuple[Cut, ...]) -> Node:
        """A column that says which of the product's rows these slices keep."""
        return self.call(_ATEN.unsqueeze.default, self.call(_ATEN.ge.Scalar, self._number(cuts), 0), 1)

    def at_seed_one(self, scaling: Scaling) -> dict[Node, Node]:
        """For each node from the seed to the slab, a twin that forward can work out."""
        if scaling.seed is None:
            return {}
        seed = value_of(scaling.seed)
        twins = {
            scaling.seed: self.call(
                _ATEN.full.default, [1] * seed.dim(), 1, dtype=seed.dtype, device=seed.device
            )
        }
        for node in scaling.between:
            arguments, named = torch.fx.map_arg((node.args, node.kwargs), lambda arg: twins.get(arg, arg))
            twins[node] = self.call(node.target, *arguments, **named)
        return twins

    def boost_for(self, gradients: Sequence[Node]) -> Node:
        """The power of two that brings the largest of them near `FP16_GRADIENT`."""
        peak = None
        for gradient in gradients:
            sizes = self.call(_ATEN.abs.default, self.converted(gradient, torch.float32))
            own = self.call(_ATEN.amax.default, sizes, list(range(len(shape_of(sizes)))))
            peak = own if peak is None else self.call(_ATEN.maximum.default, peak, own)
        exponent = self.call(_ATEN.floor.default, self.call(_ATEN.log2.default, peak))
        # With no finite gradient above 0, any power will do.
        exponent = self.call(_ATEN.clamp_max.default, self.call(_ATEN.clamp_min.default, exponent, -64), 64)
        return self.call(
            _ATEN.mul.Tensor,
            self.call(_ATEN.exp2.default, self.call(_ATEN.neg.default, exponent)),
            FP16_GRADIENT,
        )

    def _dense(self, node: Node) -> Node:
        if value_of(node).is_contiguous():
            return node
        return self.call(_ATEN.clone.default, node, memory_format=torch.contiguous_format)

    def _number(self, cuts: tuple[Cut, ...]) -> Node:
        """For each of the product's rows, its number after the slices, or -1."""
        if cuts not in self._numbers:
            count, device = cuts[-1].outer * cuts[-1].count * cuts[-1].inner, value_of(self._product).device
            node = self.arange(self.size(count), device)
            for cut in reversed(cuts):
                ends = [0, 0, self.size(cut.start), self.size(cut.length - cut.start - cut.count)]
                node = self.reshaped(node, [cut.outer, cut.count, cut.inner])
                node = self.call(_ATEN.constant_pad_nd.default, node, ends, -1)
            self._numbers[cuts] = self.reshaped(node, [prod(shape_of(self._product)[:-1])])
        return self._numbers[cuts]
