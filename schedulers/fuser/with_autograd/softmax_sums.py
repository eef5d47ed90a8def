"""Has the forward add up the rows of a loss's gradient, so that backward reads the logits only once.

The gradient of a softmax needs a sum over each row. In a loss, what that adds up is one gradient for the
whole row, times values that the forward knows: an entropy's is g × p × (log p + 1). So g comes out of the
sum, and the forward works out the rest while it reads the logits anyway.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, shape_of, value_of
from schedulers.fuser.building import Builder, erase_unused
from schedulers.fuser.visit import Visit
from schedulers.fuser.with_autograd.rows import MOST_FOLLOWED, reached, sums_of_long_rows
from schedulers.torch_internals import compiling, joint_graphs

_ATEN = aten.aten
_CONVERT = aten.prims.convert_element_type


class _NotLinear(Exception):
    """What is added up is no sum of row values times values of the forward."""


class _Total(NamedTuple):
    """A sum along rows, in two parts. Each is None for 0."""

    rows: Node | None = None
    """One value for each row."""
    rest: Node | None = None
    """Still to be added up. That reads no large tensor, as for the gradient of a target's logit."""


class _Factor(NamedTuple):
    """A value of the forward by which the terms are multiplied or divided, or a mask of those that count."""

    node: Node
    is_mask: bool = False
    divides: bool = False


def add_up_in_the_forward(visit: Visit) -> Iterator[Node]:
    totals = sums_of_long_rows(visit)
    backward = joint_graphs.after_gradients(visit.graph) if totals else set()
    for total in totals:
        if total not in backward or not _scales_exponentials(total):
            continue
        mover, previous = _Mover(total, backward), total.prev
        try:
            new = mover.replacement()
        except (_NotLinear, ValueError):  # or a size does not follow from the graph's inputs
            erase_unused(_between(previous, total))
            continue
        yield total
        added = _between(previous, total)
        for node in added:
            backward.update([] if backward.isdisjoint(node.all_input_nodes) else [node])
        total.replace_all_uses_with(new)
        erase_unused([*added, total])
        for node in mover.saved:
            _hoist(node)
            joint_graphs.save_from_the_forward(node)


def _between(first: Node, last: Node) -> list[Node]:
    found = []
    while (first := first.next) is not last:
        found.append(first)
    return found


def _scales_exponentials(total: Node) -> bool:
    """Whether its result is multiplied with exponentials, which is so in the gradient of any softmax."""
    size = aten.elements_of(total.all_input_nodes[0])
    users = reached([total], lambda node: list(node.users) if aten.elements_of(node) < size else [])
    behind = (node for user in users if aten.elements_of(user) == size for node in _elementwise_sources(user))
    return any(op_of(node) is _ATEN.exp and aten.elements_of(node) == size for node in behind)


def _is_elementwise(node: Node) -> bool:
    return aten.is_pointwise(node) or op_of(node) in aten.VIEWS or _is_scattered(node)


def _elementwise_sources(node: Node) -> list[Node]:
    return reached([node], lambda each: each.all_input_nodes if _is_elementwise(each) else [])


def _is_zero(node: Any) -> bool:
    return isinstance(node, Node) and aten.is_constant(node) and not node.args[-1]


def _is_scattered(node: Node) -> bool:
    """Whether it is the gradient of a gather."""
    return node.target is _ATEN.scatter_add.default and _is_zero(node.args[0])


def _hoist(node: Node) -> None:
    """Up to its arguments. Autograd would rather save a tensor than work it out in two distant places."""
    first = node.graph.find_nodes(op="placeholder")[-1]
    for each in sorted(reached([node], lambda n: n.all_input_nodes if compiling.is_backward(n) else [])):
        is_free = each is node or _is_elementwise(each) or aten.is_constant(each)
        if is_free and compiling.is_backward(each):
            latest = max([first, *each.all_input_nodes])
            if latest.next is not each:
                latest.append(each)


class _Mover:
    """Rewrites one sum. `dim` counts from the end, as broadcasting does."""

    def __init__(self, total: Node, backward: set[Node]) -> None:
        self._total, self._backward, self._build = total, backward, Builder(total)
        self._source = total.all_input_nodes[0]
        self._dim = aten.reduced_dims(total)[0] - value_of(self._source).dim()
        self._size, self._visits = aten.elements_of(self._source), 0
        self._reads_logits = cache(self._reads_a_large_tensor)
        self.saved: list[Node] = []

    def replacement(self) -> Node:
        build, dim, shape = self._build, self._dim, shape_of(self._source)
        rows, rest = self._sum(self._source, ())
        if rows is None:
            raise _NotLinear
        if rest is None:
            new = build.as_a_reduction(rows, shape, dim)
        else:
            rest = build.call(
                _ATEN.sum.dim_IntList, build.shaped(_ATEN.expand.default, rest, shape), [dim], True
            )
            rest.meta = self._total.meta | rest.meta  # it is still the gradient's sum
            new = build.call(_ATEN.add.Tensor, rest, rows)
        new = build.shaped(_ATEN.view.default, new, shape_of(self._total))
        return build.converted(new, value_of(self._total).dtype)

    def _reads_a_large_tensor(self, node: Node) -> bool:
        sources = _elementwise_sources(node)
        stored = (n for n in sources if not _is_elementwise(n) and not aten.is_constant(n))
        return len(sources) >= MOST_FOLLOWED or any(aten.elements_of(n) >= self._size for n in stored)

    def _length(self, node: Any) -> Any:
        shape = shape_of(node) if isinstance(value_of(node), torch.Tensor) else []
        return shape[self._dim] if len(shape) >= -self._dim else 1

    def _row_value(self, node: Any) -> Any:
        """With a length of 1 along the row, if it is the same all along it. Else None."""
        if not isinstance(node, Node) or self._length(node) == 1:
            return node
        if op_of(node) is _ATEN.expand:
            return self._row_value(node.args[0])
        if aten.is_pointwise(node) and node in self._backward and not node.kwargs:
            arguments = [self._row_value(arg) for arg in node.args]
            return None if None in arguments else self._build.call(node.target, *arguments)
        return None

    def _sum(self, node: Node, factors: tuple[_Factor, ...]) -> _Total:
        """Of `node` times the `factors`."""
        self._visits += 1
        if self._visits > MOST_FOLLOWED or compiling.is_checkpointed(node):
            raise _NotLinear
        if _is_zero(node) and all(factor.is_mask for factor in factors):
            return _Total()
        if not any(map(self._reads_logits, (node, *(factor.node for factor in factors)))):
            return _Total(rest=self._product(node, factors))
        if node not in self._backward:
            return _Total(self._forward_sum(self._product(node, factors)))
        if (row := self._row_value(node)) is not None:
            return self._scaled_sum(row, factors)
        if node.kwargs:
            raise _NotLinear
        return self._sum_by_op(node, factors)

    def _sum_by_op(self, node: Node, factors: tuple[_Factor, ...]) -> _Total:
        op = op_of(node)
        args: Any = node.args
        if op in (_ATEN.add, _ATEN.sub) and all(isinstance(value_of(arg), torch.Tensor) for arg in args):
            first, second = (self._sum(arg, factors) for arg in args)
            return self._added(first, self._each(_ATEN.neg.default, second) if op is _ATEN.sub else second)
        if op is _ATEN.neg:
            return self._each(_ATEN.neg.default, self._sum(args[0], factors))
        if op is _ATEN.mul:
            return self._sum_of_product(args[0], args[1], factors)
        if op is aten.prims.fma:
            return self._added(self._sum_of_product(args[0], args[1], factors), self._sum(args[2], factors))
        if op is _ATEN.div and (row := self._row_value(args[1])) is not None:
            return self._scaled(_ATEN.div.Tensor, self._sum(args[0], factors), row, factors)
        if op is _ATEN.div and args[1] not in self._backward:
            return self._sum(args[0], (_Factor(args[1], divides=True), *factors))
        if op is _ATEN.where:
            return self._sum_of_choice(args[0], args[1], args[2], factors)
        if op is _CONVERT and value_of(args[0]).is_floating_point():
            # A cast of the user's rounds each term. Any other leaves it in fp32 inside a kernel.
            if compiling.is_users_cast(node) and value_of(node).itemsize < value_of(args[0]).itemsize:
                raise _NotLinear
            return self._sum(args[0], factors)
        if op in (_ATEN.expand, _ATEN.clone):
            return self._sum(args[0], factors)
        if op in aten.RESHAPES and self._dim == -1 and self._length(args[0]) == self._length(node):
            return self._sum_of_view(node, factors)
        if _is_scattered(node) and args[1] % value_of(node).dim() - value_of(node).dim() == self._dim:
            return self._sum_of_scattered(node, factors)
        raise _NotLinear

    def _sum_of_product(self, a: Any, b: Any, factors: tuple[_Factor, ...]) -> _Total:
        for one, other in ((a, b), (b, a)):
            if (
                isinstance(value_of(other), torch.Tensor)
                and other in self._backward
                and one not in self._backward
            ):
                if (row := self._row_value(one)) is not None:
                    return self._scaled(_ATEN.mul.Tensor, self._sum(other, factors), row, factors)
                return self._sum(other, (_Factor(one), *factors))
        for one, other in ((a, b), (b, a)):
            if isinstance(value_of(other), torch.Tensor) and (row := self._row_value(one)) is not None:
                return self._scaled(_ATEN.mul.Tensor, self._sum(other, factors), row, factors)
        raise _NotLinear

    def _sum_of_choice(self, condition: Node, a: Node, b: Node, factors: tuple[_Factor, ...]) -> _Total:
        if condition in self._backward:
            raise _NotLinear
        opposite = self._build.call(_ATEN.logical_not.default, condition)
        sides = [(side, mask) for side, mask in ((a, condition), (b, opposite)) if not _is_zero(side)]
        totals = [self._sum(side, (_Factor(mask, is_mask=True), *factors)) for side, mask in sides]
        return self._added(*totals, *[_Total()] * (2 - len(totals)))

    def _sum_of_view(self, node: Node, factors: tuple[_Factor, ...]) -> _Total:
        build, outer, inner = self._build, shape_of(node), shape_of(node.all_input_nodes[0])
        if aten.elements_of(node) != self._size:
            raise _NotLinear

        def reshaped(tensor: Node, given: list[Any], wanted: list[Any]) -> Node:
            length = self._length(tensor)
            whole = build.shaped(_ATEN.expand.default, tensor, [*given[:-1], length])
            return build.shaped(_ATEN.reshape.default, whole, [*wanted[:-1], length])

        inside = tuple(factor._replace(node=reshaped(factor.node, outer, inner)) for factor in factors)
        parts = self._sum(node.all_input_nodes[0], inside)
        return _Total(*(None if part is None else reshaped(part, inner, outer) for part in parts))

    def _sum_of_scattered(self, node: Node, factors: tuple[_Factor, ...]) -> _Total:
        """Only the gathered places count."""
        build, (_, dim, places, gradients) = self._build, tuple[Any, ...](node.args)
        others = [n for axis, n in enumerate(shape_of(node)) if axis != dim % value_of(node).dim()]
        lined_up = others == [
            n for axis, n in enumerate(shape_of(places)) if axis != dim % value_of(node).dim()
        ]
        if places in self._backward or not lined_up or shape_of(places) != shape_of(gradients):
            raise _NotLinear
        if any(factor.is_mask for factor in factors) or aten.elements_of(node) != self._size:
            raise _NotLinear
        if not factors:  # only its places or gradients are as large as the logits
            raise _NotLinear
        whole = build.shaped(_ATEN.expand.default, self._product(self._number(1.0), factors), shape_of(node))
        self.saved.append(build.call(_ATEN.gather.default, whole, dim, places))
        terms = build.call(_ATEN.mul.Tensor, build.converted(gradients, torch.float32), self.saved[-1])
        is_one = self._length(terms) == 1
        return _Total(terms if is_one else build.call(_ATEN.sum.dim_IntList, terms, [self._dim], True))

    def _scaled_sum(self, row: Node, factors: tuple[_Factor, ...]) -> _Total:
        build, one = self._build, self._number(1.0)
        total = self._forward_sum(self._product(one, factors))
        scaled = build.call(_ATEN.mul.Tensor, build.converted(row, torch.float32), total)
        return _Total(self._still_masked(scaled, total, factors))

    def _scaled(self, target: Any, total: _Total, row: Any, factors: tuple[_Factor, ...]) -> _Total:
        scaled = self._each(target, total, row)
        if not isinstance(row, Node):
            return scaled
        pairs = zip(scaled, total, strict=True)
        return _Total(*(new and old and self._still_masked(new, old, factors) for new, old in pairs))

    def _still_masked(self, scaled: Node, plain: Node, factors: tuple[_Factor, ...]) -> Node:
        """A row that is masked whole gives 0, even if what scales it is not finite."""
        if not any(factor.is_mask for factor in factors):
            return scaled
        return self._build.call(_ATEN.where.self, self._build.call(_ATEN.eq.Scalar, plain, 0), plain, scaled)

    def _number(self, number: float) -> Node:
        options = {"dtype": torch.float32, "device": value_of(self._total).device}
        return self._build.call(_ATEN.full.default, [], number, **options)

    def _product(self, node: Node, factors: tuple[_Factor, ...]) -> Node:
        """In the order in which backward would have applied them."""
        build = self._build
        node = build.converted(node, torch.float32)
        for factor, is_mask, divides in factors:
            if is_mask:
                node = build.call(_ATEN.where.self, factor, node, self._number(0.0))
            elif divides:  # the reciprocal of a tiny probability is infinite, and 0 times that is NaN
                node = build.call(_ATEN.div.Tensor, node, build.converted(factor, torch.float32))
            elif aten.is_constant(node) and node.args == ([], 1.0):
                node = build.converted(factor, torch.float32)
            else:
                node = build.call(_ATEN.mul.Tensor, node, build.converted(factor, torch.float32))
        return node

    def _forward_sum(self, terms: Node) -> Node:
        if aten.elements_of(terms) != self._size or any(
            map(compiling.is_checkpointed, _elementwise_sources(terms))
        ):
            raise _NotLinear
        self.saved.append(self._build.call(_ATEN.sum.dim_IntList, terms, [self._dim], True))
        return self.saved[-1]

    def _each(self, target: Any, total: _Total, *others: Any) -> _Total:
        return _Total(*(None if part is None else self._build.call(target, part, *others) for part in total))

    def _added(self, first: _Total, second: _Total) -> _Total:
        pairs = zip(first, second, strict=True)
        return _Total(
            *(
                b if a is None else a if b is None else self._build.call(_ATEN.add.Tensor, a, b)
                for a, b in pairs
            )
        )
