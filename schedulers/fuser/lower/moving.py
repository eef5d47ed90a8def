"""What each op that moves elements means: its result at a spot, from its arguments at other spots."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, shape_of, value_of
from schedulers.fuser.lower.spots import Arithmetic, Digit, Index, Spot, axes_in
from schedulers.fuser.regions import moves, placing
from schedulers.fuser.regions.domain import Extent
from schedulers.ir.places import bounded, chosen
from schedulers.ir.value import Value, constant, where
from schedulers.torch_internals import compiling

_ATEN = aten.aten


def _size(argument: Any) -> Extent:
    return compiling.expression(value_of(argument))


def _first_place(start: Any, length: Extent) -> Extent:
    """Of a slice. torch has guarded on its sign, and on its reaching back past the first element."""
    first = _size(start or 0)
    if compiling.size_hint(first) >= 0:
        return first
    return first + length if compiling.size_hint(first + length) >= 0 else 0


class Moving:
    def __init__(
        self,
        arithmetic: Arithmetic,
        value_at: Callable[[Node, Spot], Value],
        fill: Callable[[Any, Any], Value],
    ) -> None:
        """`fill` gives a number as an element of a type."""
        self._arithmetic, self._at, self._fill = arithmetic, value_at, fill

    def value(self, node: Node, spot: Spot) -> Value:
        op, first = op_of(node), node.all_input_nodes[0]
        if op in aten.RESHAPES:
            indices = self._arithmetic.reshaped(chain(*spot.indices), shape_of(first))
            return self._at(first, Spot(indices, spot.wanted))
        if op is _ATEN.expand:
            return self._at(first, spot.broadcast_from(shape_of(first)))
        if op is _ATEN.permute:
            order = placing.permutation(node)
            indices = tuple(spot.indices[order.index(dim)] for dim in range(len(order)))
            return self._at(first, Spot(indices, spot.wanted))
        spellings: dict[Any, Callable[..., Value]] = {
            _ATEN.slice: self._slice,
            _ATEN.select: self._select,
            _ATEN.slice_scatter: self._slice_scatter,
            _ATEN.constant_pad_nd: self._pad,
            _ATEN.cat: self._cat,
            _ATEN.gather: self._gather,
            _ATEN.embedding: self._embedding,
            _ATEN.index: self._index,
            _ATEN._unsafe_index: self._index,
        }
        return spellings[op](spot, *moves.named(node).values())

    def _slice(self, spot: Spot, x: Node, dim: int, start: Any, end: Any, step: int) -> Value:
        length = shape_of(x)[dim]
        index, _ = self._arithmetic.shifted(spot.indices[dim], length, step, _first_place(start, length))
        return self._at(x, spot.replaced(dim, index))

    def _select(self, spot: Spot, x: Node, dim: int, place: Any) -> Value:
        length, indices = shape_of(x)[dim], list(spot.indices)
        index, _ = self._arithmetic.shifted((), length, 1, _first_place(place, length))
        indices.insert(dim % (len(indices) + 1), index)
        return self._at(x, Spot(tuple(indices), spot.wanted))

    def _slice_scatter(
        self, spot: Spot, base: Node, part: Node, dim: int, start: Any, end: Any, step: int
    ) -> Value:
        arithmetic, count = self._arithmetic, shape_of(part)[dim]
        first = _first_place(start, shape_of(base)[dim])
        index, inside = arithmetic.shifted(spot.indices[dim], (count - 1) * step + 1, 1, -first)
        if step > 1 and count != 1:
            index, rest = arithmetic.divided(index, step, count)
            inside = inside & rest.eq(0)
        return chosen(inside, self._at(part, spot.replaced(dim, index, inside)), self._at(base, spot))

    def _pad(self, spot: Spot, x: Node, widths: Sequence[Any], number: Any) -> Value:
        inner = Spot(spot.indices)
        for back, width in enumerate(widths[::2], 1):
            index, inside = self._arithmetic.shifted(
                spot.indices[-back], shape_of(x)[-back], 1, -_size(width)
            )
            inner = inner.replaced(-back, index, inside)
        return chosen(inner.wanted, self._at(x, inner.within(spot)), self._fill(number, value_of(x).dtype))

    def _cat(self, spot: Spot, parts: Sequence[Node], dim: int) -> Value:
        found, first = list[tuple[Value, Value]](), 0
        for part in parts:
            index, inside = self._arithmetic.shifted(spot.indices[dim], shape_of(part)[dim], 1, -first)
            found.append((inside, self._at(part, spot.replaced(dim, index, inside))))
            first += shape_of(part)[dim]
        result = found.pop()[1]
        for inside, value in found:
            result = where(inside, value, result)
        return result

    def _gather(self, spot: Spot, x: Node, dim: int, places: Node, sparse: bool) -> Value:
        shape = shape_of(x)
        indices = tuple(
            self._arithmetic.shifted(own, n, 1, 0)[0] for own, n in zip(spot.indices, shape, strict=True)
        )
        return self._looked_up(x, Spot(indices, spot.wanted), {dim: (places, spot)}, wraps=False)

    def _embedding(self, spot: Spot, table: Node, places: Node, *unused: Any) -> Value:
        rows = Spot(spot.indices[:-1], spot.wanted)
        return self._looked_up(
            table, Spot(((), spot.indices[-1]), spot.wanted), {0: (places, rows)}, wraps=False
        )

    def _index(self, spot: Spot, x: Node, given: Sequence[Node | None]) -> Value:
        tensors = {dim: each for dim, each in enumerate(given) if each is not None}
        rank = max(value_of(each).dim() for each in tensors.values())
        # The indices' dimensions stand in the place of those that they index, if these are neighbours.
        first = min(tensors) if max(tensors) - min(tensors) < len(tensors) else 0
        picked = Spot(spot.indices[first : first + rank], spot.wanted)
        rest = iter((*spot.indices[:first], *spot.indices[first + rank :]))
        indices = tuple(() if dim in tensors else next(rest) for dim in range(value_of(x).dim()))
        places = {dim: (each, picked.broadcast_from(shape_of(each))) for dim, each in tensors.items()}
        return self._looked_up(x, Spot(indices, spot.wanted), places, wraps=True)

    def _looked_up(self, x: Node, spot: Spot, places: dict[int, tuple[Node, Spot]], wraps: bool) -> Value:
        """With `wraps`, a negative index counts from the end."""
        checks = []
        for dim, (tensor, at) in places.items():
            length, axes = shape_of(x)[dim], axes_in(chain(*at.indices))
            if wraps and (roll := moves.roll_shift(tensor)) and roll[1] == length:
                place = Value("wrap", (self._arithmetic.number(at.indices[0]) + roll[0], constant(length)))
            else:
                place, end = self._at(tensor, at).to("int64"), self._arithmetic.integer(length)
                place = bounded(where(place < 0, place + end, place) if wraps else place, end, spot.wanted)
                checks += [place] * (length == 1)
            index: Index = () if length == 1 else (Digit(length, axes, place),)
            spot = spot.replaced(dim, index)
        value = self._at(x, spot)
        for check in checks:  # no address depends on it, and it must still raise
            value = where(check.eq(0), value, self._fill(0, value_of(x).dtype))
        return value
