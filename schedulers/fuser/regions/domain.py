"""The axes over which a region runs, and where each of its tensors lies along them.

The domain starts as the shape of a reduction's input. A view that splits a dimension splits an axis, so that
in the end every dimension of every tensor is some whole axes.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from math import prod
from typing import Any

import sympy

Extent = Any
"""An int, or with dynamic shapes a sympy expression."""


def quotient(whole: Extent, part: Extent) -> Extent | None:
    """None unless `part` divides `whole` in every call."""
    if isinstance(whole, int) and isinstance(part, int):
        return None if whole % part else whole // part
    ratio, rest = sympy.fraction(sympy.cancel(sympy.sympify(whole) / part))
    if rest != 1 or any(not number.is_Integer for number in ratio.atoms(sympy.Number)):
        return None
    return int(ratio) if ratio.is_Integer else ratio


class Axis:
    def __init__(self, extent: Extent, reduced: bool) -> None:
        self.extent, self.reduced = extent, reduced
        self.parts: tuple[Axis, ...] = ()

    def split(self, outer: Extent, inner: Extent) -> None:
        self.parts = (Axis(outer, self.reduced), Axis(inner, self.reduced))


Place = tuple[tuple[Axis, ...], ...]
"""For each dimension of a tensor, its axes, outermost first. A dimension of size 1 has none."""


class Elsewhere(Axis):
    """Stands for all the axes of a tensor that lies behind a move, and is needed at computed indices."""

    def __init__(self, large: bool, repeated: bool) -> None:
        """About every element of the domain needs one of a `large` tensor, or several if it is `repeated`."""
        super().__init__(0, reduced=False)
        self.large, self.repeated = large, repeated


@cache
def elsewhere(large: bool, repeated: bool) -> Place:
    return ((Elsewhere(large, repeated),),)


def moved(place: Place) -> Elsewhere | None:
    axis = place[0][0] if place and place[0] else None
    return axis if isinstance(axis, Elsewhere) else None


def leaves(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """With each axis that has been split replaced by its parts."""
    return tuple(leaf for axis in axes for leaf in (leaves(axis.parts) if axis.parts else (axis,)))


def axes_of(place: Place) -> tuple[Axis, ...]:
    return leaves(axis for dimension in place for axis in dimension)


def same(first: Place, second: Place) -> bool:
    return first == second or list(map(leaves, first)) == list(map(leaves, second))


def regrouped(axes: Iterable[Axis], shape: Sequence[Extent]) -> Place | None:
    """The place of a tensor of this shape whose elements run through `axes` in order, if there is one."""
    waiting, place = list(leaves(axes))[::-1], []
    for extent in shape:
        dimension = []
        while extent != 1:
            if not waiting:
                return None
            axis = waiting.pop()
            if (rest := quotient(extent, axis.extent)) is not None:
                dimension.append(axis)
                extent = rest
            elif (inner := quotient(axis.extent, extent)) is not None:
                axis.split(extent, inner)
                waiting += axis.parts[::-1]
            else:
                return None
        place.append(tuple(dimension))
    return None if waiting else tuple(place)


class Domain:
    def __init__(self, shape: Sequence[Extent], dims: Sequence[int]) -> None:
        self.place: Place = tuple(() if n == 1 else (Axis(n, dim in dims),) for dim, n in enumerate(shape))

    @property
    def axes(self) -> tuple[Axis, ...]:
        return axes_of(self.place)

    @property
    def reduced(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if axis.reduced)

    @property
    def reduce_size(self) -> Extent:
        return prod(axis.extent for axis in self.reduced)

    def is_full(self, place: Place) -> bool:
        return len(axes_of(place)) == len(self.axes) and not moved(place)

    def is_per_result(self, place: Place) -> bool:
        """Whether it has exactly the axes that are kept."""
        return set(axes_of(place)) == {axis for axis in self.axes if not axis.reduced}

    def halving_axis(self, place: Place, dim: int) -> Axis | None:
        """For half of a row, the axis that says which half: the reduced one of length 2 before `dim`."""
        axes, own = self.axes, leaves(place[dim])
        before = axes[axes.index(own[0]) - 1] if own and own[0] is not axes[0] else None
        usable = before and before.extent == 2 and before.reduced and before not in axes_of(place)
        return before if usable else None
