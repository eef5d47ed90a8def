"""Writes a slab's maths as a graph of its own.

Each tensor keeps its rank there. The last of its rows' dimensions has the slab's rows, and the others have
length 1. So an op keeps its arguments, unless one of them is a shape.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Graph, Node, map_arg

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, value_of
from schedulers.fuser.output_layer import rows
from schedulers.fuser.output_layer.around import Around, rows_first, undone
from schedulers.fuser.output_layer.members import Exit, Members
from schedulers.fuser.output_layer.rows import Cut, Need, Place, has_tensors, shape_of
from schedulers.runtime.slabs import row_stride, sum_dtype
from schedulers.torch_internals import nested_graphs

_ATEN = aten.aten
_SHAPED = frozenset({_ATEN.expand, _ATEN.full})
_OF_CONSTANTS = aten.CONSTANTS | aten.VIEWS | {aten.prims.iota, aten.prims.convert_element_type}


class Input(NamedTuple):
    """A dense tensor, but for the gaps between rows of logits."""

    shape: Sequence[int]
    """With `by_rows`, that of one row."""
    by_rows: bool
    dtype: torch.dtype
    device: torch.device
    row_stride: int = 0


class Writer:
    """The graph's inputs are the number of rows, each product's logits, and then `given`."""

    def __init__(self, members: Members, around: Around, gradients: Mapping[Node, Node]) -> None:
        """`gradients` take the place of the inputs that depend on the loss's gradient."""
        self._members, self._around, self._gradients = members, around, gradients
        self.graph, self._made = Graph(), dict[Any, Node]()
        self._last_input = self._rows = self.graph.placeholder("rows")
        self.inputs: list[Input] = []
        self.given: list[tuple[Node, bool]] = []
        for product in members.products:
            logits = value_of(product)
            width = int(logits.shape[-1])
            described = Input([width], True, logits.dtype, logits.device, row_stride(width, logits.dtype))
            place, slab = members.places[product], self._placeholder(described, is_gradient=False)
            if logits.dim() > 2:
                slab = self._call(_ATEN.reshape.default, slab, self._shape(product, place))
            self._made[product, place] = slab

    def value_for(self, node: Node, exit: Exit) -> Node:
        """A matrix with the slab's rows, or with one row for a total."""
        source, place = exit.source, self._members.places[exit.source]
        if exit.factor:
            source, place = self._behind_views(source, place)
            return self._once(
                (source, "matrix"), lambda: self._as_matrix(self._member(source, place), source, place)
            )
        value, rank = self._member(source, place), len(shape_of(source))
        if exit.kind in ("reduced", "total"):
            wide = sum_dtype(value_of(node).dtype)
            if wide != value_of(source).dtype:
                value = self._call(aten.prims.convert_element_type.default, value, wide, like=node)
        if exit.kind == "total":
            if place.cuts:
                zero = self._call(_ATEN.full.default, [], 0, dtype=wide, device=value_of(node).device)
                value = self._call(_ATEN.where.self, self._kept(place, place.cuts, rank), value, zero)
            total = self._call(_ATEN.sum.dim_IntList, value, aten.reduced_dims(node), like=node)
            return self._call(_ATEN.reshape.default, total, [1, -1])
        if exit.kind == "reduced":
            overload = {_ATEN.sum: "dim_IntList", _ATEN.mean: "dim"}.get(op_of(node), "default")
            dims = [dim for dim in range(rank) if dim not in place.dims]
            value = self._call(getattr(op_of(node), overload), value, dims, True, like=node)
        return self._as_matrix(value, source, place)

    def _behind_views(self, node: Node, place: Place) -> tuple[Node, Place]:
        """Both gradients' products read one tensor, each through views of its own."""
        while op_of(node) in aten.RESHAPES | {_ATEN.permute}:
            source = node.all_input_nodes[0]
            if (
                not (at := self._members.places.get(source))
                or sum(n != 1 for n in shape_of(source)) > len(at.dims) + 1
            ):
                break
            node, place = source, at
        return node, place

    def _as_matrix(self, value: Node, node: Node, place: Place) -> Node:
        if (order := rows_first(len(shape_of(node)), place)) != sorted(order):
            value = self._call(_ATEN.permute.default, value, order)
        return self._call(_ATEN.reshape.default, value, [self._rows, -1])

    def _member(self, node: Node, place: Place) -> Node:
        return self._once((node, place), lambda: self._respelled(node, place))

    def _once(self, key: Any, make: Callable[[], Node]) -> Node:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _respelled(self, node: Node, place: Place) -> Node:
        op, needs, given = op_of(node), rows.needs_of(node, place) or {}, tuple[Any, ...](node.args)

        def own(arg: Node) -> Any:
            if arg not in needs:
                return self._shared(arg) if has_tensors(arg) else int(value_of(arg))
            return (
                self._member(arg, needs[arg].place)
                if self._members.has(arg, needs[arg])
                else self._by_rows(arg, needs[arg])
            )

        if rows.moves_rows(node, place):
            if op is _ATEN.slice:
                return cast(Node, own(given[0]))
            kept = self._kept(place, needs[given[1]].place.cuts, len(shape_of(node)))
            return self._call(_ATEN.where.self, kept, own(given[1]), own(given[0]), like=node)
        if op in aten.RESHAPES:
            return self._call(_ATEN.reshape.default, own(given[0]), self._shape(node, place), like=node)
        if op in _SHAPED:
            shape = self._shape(node, place)
            arguments = (shape, map_arg(given[1], own)) if op is _ATEN.full else (own(given[0]), shape)
            return self._call(node.target, *arguments, like=node, **node.kwargs)
        if op in rows.BY_NUMBER:
            numbers = self._call(aten.prims.iota.default, self._rows, **given[1][0].kwargs)
            indices = [numbers, own(given[1][1])]
            return self._call(node.target, own(given[0]), indices, *map_arg(given[2:], own), like=node)
        if takes_a_number(node):
            return self._call(op.Tensor, own(given[0]), self._shared(given[1]), like=node, **node.kwargs)
        arguments, named = map_arg((given, node.kwargs), own)
        return self._call(node.target, *arguments, like=node, **named)

    def _by_rows(self, node: Node, need: Need) -> Node:
        def make() -> Node:
            whole = self._around.as_rows(self._gradients.get(node, node), *need)
            rank, shape = len(need.shape or shape_of(node)), self._shape(node, need.place, need.shape)
            order = rows_first(rank, need.place)
            value = self._call(
                _ATEN.reshape.default,
                self._input(whole, True, node in self._gradients),
                [shape[d] for d in order],
            )
            return (
                value if order == sorted(order) else self._call(_ATEN.permute.default, value, undone(order))
            )

        return self._once((node, need.place, need.shape and len(need.shape), "rows"), make)

    def _shared(self, node: Node) -> Node:
        def make() -> Node:
            if not has_tensors(node):
                kind = torch.int64 if isinstance(value_of(node), torch.SymInt) else torch.float32
                device = self.inputs[0].device
                return self._input(
                    self._around.call(_ATEN.scalar_tensor.default, node, dtype=kind, device=device),
                    False,
                    False,
                )
            if not _is_constant(node):
                return self._input(self._gradients.get(node, node), False, node in self._gradients)
            arguments, named = map_arg((node.args, node.kwargs), self._shared)
            return self._call(node.target, *arguments, like=node, **named)

        return self._once(node, make)

    def _kept(self, place: Place, cuts: tuple[Cut, ...], rank: int) -> Node:
        column = self._once(("kept", cuts), lambda: self._input(self._around.are_kept(cuts), True, False))
        shape = [self._rows if dim == place.dims[-1] else 1 for dim in range(rank)]
        return self._call(_ATEN.reshape.default, column, shape)

    def _shape(self, node: Node, place: Place, spread: Sequence[Any] | None = None) -> list[Any]:
        own = value_of(node).shape
        own = [*[1] * (len(spread or own) - len(own)), *own]
        return [
            self._rows if d == place.dims[-1] else 1 if d in place.dims else int(n) for d, n in enumerate(own)
        ]

    def _input(self, node: Node, by_rows: bool, is_gradient: bool) -> Node:
        self.given.append((node, by_rows))
        tensor = value_of(node)
        shape = list(map(int, tensor.shape[by_rows:]))
        return self._placeholder(Input(shape, by_rows, tensor.dtype, tensor.device), is_gradient)

    def _placeholder(self, described: Input, is_gradient: bool) -> Node:
        self.inputs.append(described)
        kind = nested_graphs.GRADIENT_INPUT if is_gradient else nested_graphs.FORWARD_INPUT
        with self.graph.inserting_after(self._last_input):
            self._last_input = self.graph.placeholder(f"{kind}_{len(self.inputs)}")
        return self._last_input

    def _call(self, target: Any, *arguments: Any, like: Node | None = None, **named: Any) -> Node:
        node = self.graph.call_function(target, arguments, named)
        node.meta = nested_graphs.meta_without_values(like) if like else {}
        return node


def takes_a_number(node: Node) -> bool:
    """Whether it is arithmetic with a symbolic number, such as a mean's count. That becomes a tensor."""
    is_symbolic = len(node.args) == 2 and isinstance(node.args[1], Node) and not has_tensors(node.args[1])
    return is_symbolic and op_of(node) in (_ATEN.add, _ATEN.sub, _ATEN.mul, _ATEN.div)


def _is_constant(node: Node) -> bool:
    """A region holds such a node as a number or an index, and would have to read it as an input."""
    return op_of(node) in _OF_CONSTANTS and all(map(_is_constant, node.all_input_nodes))
