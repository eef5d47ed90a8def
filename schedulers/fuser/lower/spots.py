"""Which element of a tensor an element of the region needs, as arithmetic on its place along the axes."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from math import prod
from operator import add
from typing import NamedTuple

import sympy

from schedulers.fuser.regions.domain import Axis, Extent, Place, leaves, quotient
from schedulers.ir.places import ALWAYS, both
from schedulers.ir.value import Value, constant, index

# Indices below this are worked out in 32 bits, in half the instructions. A sum of two still fits.
NARROW_LIMIT = 2**30


class AxesChanged(Exception):
    """The region's axes, or those of an input, are other ones now. Lowering must begin again."""


class Digit(NamedTuple):
    """A number below `extent`: `base` times `scale`, plus `offset`.

    The base varies along `axes`. None stands for the place along them, or with no axes for 0.
    """

    extent: Extent
    axes: tuple[Axis, ...]
    base: Value | None = None
    scale: int = 1
    offset: Extent = 0

    @property
    def counts(self) -> bool:
        """Whether it is just the place along its axes."""
        return self.base is None and (self.scale, self.offset) == (1, 0)

    @property
    def is_whole(self) -> bool:
        return self.counts and prod(axis.extent for axis in self.axes) == self.extent


Index = tuple[Digit, ...]
"""Along one dimension, the most significant digit first. A reshape only regroups digits, at no cost."""


class Spot(NamedTuple):
    indices: tuple[Index, ...]
    wanted: Value = ALWAYS
    """Where it is false, the indices may be out of range, and the element is not used."""

    @staticmethod
    def of(place: Place) -> "Spot":
        return Spot(tuple(map(along, place)))

    def replaced(self, dim: int, new: Index, inside: Value = ALWAYS) -> "Spot":
        indices = list(self.indices)
        indices[dim] = new
        return Spot(tuple(indices), both(self.wanted, inside))

    def is_plain(self, dim: int) -> bool:
        """Whether its index there is the place along some axes, and in range even where not wanted."""
        first, *rest = self.indices[dim] or (Digit(1, ()),)
        fits = self.wanted is ALWAYS or is_at_most(prod(axis.extent for axis in first.axes), first.extent)
        return first.counts and fits and all(digit.is_whole for digit in rest)

    def within(self, outer: "Spot") -> "Spot":
        return Spot(self.indices, both(outer.wanted, self.wanted))

    def broadcast_from(self, shape: Sequence[Extent]) -> "Spot":
        """In an argument of this shape."""
        own = self.indices[len(self.indices) - len(shape) :]
        return Spot(tuple(() if n == 1 else each for n, each in zip(shape, own, strict=True)), self.wanted)


def along(axes: Iterable[Axis]) -> Index:
    return tuple(Digit(axis.extent, (axis,)) for axis in leaves(axes))


def axes_in(digits: Iterable[Digit]) -> tuple[Axis, ...]:
    return tuple(dict.fromkeys(axis for digit in digits for axis in digit.axes))


def is_at_most(first: Extent, second: Extent) -> bool:
    """In every call."""
    gap = second - first
    return (isinstance(gap, int) or sympy.expand(gap).is_Integer) and bool(sympy.expand(gap) >= 0)


def _are_narrow(*numbers: Extent) -> bool:
    return all(isinstance(number, int) and abs(number) < NARROW_LIMIT for number in numbers)


class Arithmetic:
    """On the indices of one region."""

    def __init__(self, axes: Sequence[Axis], integer: Callable[[Extent], Value]) -> None:
        self._axes, self._integer = axes, integer

    def integer(self, number: Extent) -> Value:
        plain = number if isinstance(number, int) else sympy.expand(number)
        return self._integer(int(plain) if isinstance(plain, sympy.Integer) else plain)

    def number(self, digits: Index, wide: bool = False) -> Value:
        """The index that these digits spell. It has 64 bits if it must be `wide`, or might not fit in 32."""
        digit = self._joined(digits)
        counted = prod(axis.extent for axis in digit.axes) if digit.base is None else 1
        sizes = (digit.extent, digit.offset, digit.scale * counted)
        narrow = not wide and _are_narrow(*sizes)
        if digit.base is not None:
            base = digit.base if narrow else digit.base.to("int64")
        elif digit.axes:
            base = index(*map(self._axes.index, digit.axes))
            base = base.to("int32") if narrow else base
        else:
            return self.integer(digit.offset).to("int32" if narrow else "int64")
        scaled = base if digit.scale == 1 else base * digit.scale
        return scaled if digit.offset == 0 else scaled + self.integer(digit.offset)

    def shifted(self, digits: Index, extent: Extent, scale: int, offset: Extent) -> tuple[Index, Value]:
        """An index times `scale` plus `offset`, in a dimension of this extent; and whether it lies inside."""
        old = self._joined(digits)
        if (scale, offset, extent) == (1, 0, old.extent):
            return digits, ALWAYS
        new = old._replace(extent=extent, scale=old.scale * scale, offset=old.offset * scale + offset)
        inside, reach = ALWAYS, (old.extent - 1) * scale + offset + 1
        number = self.number((new,), wide=not _are_narrow(reach))
        if not is_at_most(0, offset):
            inside = number >= 0
        if not is_at_most(reach, extent):
            inside = both(inside, number < self.integer(extent))
        return () if extent == 1 else along(new.axes) if new.is_whole else (new,), inside

    def clamped(self, digits: Index, extent: Extent) -> Index:
        """The nearest index that lies inside a dimension of this extent."""
        nearest = self.number(digits).clamp(0, self.integer(extent - 1))
        return (Digit(extent, axes_in(digits), nearest),) if digits else ()

    def divided(self, digits: Index, divisor: Extent, extent: Extent) -> tuple[Index, Value]:
        """The quotient, which is below `extent`, and the remainder."""
        if divisor == 1:
            return digits, constant(0).to("int32")
        given = self.number(digits), self.integer(divisor)
        return (Digit(extent, axes_in(digits), Value("quotient", given)),), Value("wrap", given)

    def reshaped(self, digits: Iterable[Digit], shape: Sequence[Extent]) -> tuple[Index, ...]:
        waiting, indices = [digit for digit in digits if digit.extent != 1][::-1], []
        for extent in shape:
            own = []
            while extent != 1:
                digit = waiting.pop()
                if (rest := quotient(extent, digit.extent)) is not None:
                    own.append(digit)
                    extent = rest
                elif (inner := quotient(digit.extent, extent)) is not None:
                    waiting += self._split(digit, extent, inner)[::-1]
                elif waiting:
                    waiting.append(self._joined((digit, waiting.pop())))
                else:
                    raise ValueError("it cannot follow a reshape to sizes that vary")
            indices.append(tuple(own))
        return tuple(indices)

    def _split(self, digit: Digit, outer: Extent, inner: Extent) -> Index:
        if digit.is_whole and len(digit.axes) == 1:
            digit.axes[0].split(outer, inner)
            raise AxesChanged
        high, low = self.divided((digit,), inner, outer)
        return (*high, Digit(inner, digit.axes, low))

    def _joined(self, digits: Index) -> Digit:
        extents = [digit.extent for digit in digits]
        if len(digits) == 1:
            return digits[0]
        if all(digit.is_whole for digit in digits):
            return Digit(prod(extents), axes_in(digits))
        wide = not _are_narrow(prod(extents))
        terms = (self.number((d,), wide) * self.integer(prod(extents[n + 1 :])) for n, d in enumerate(digits))
        return Digit(prod(extents), axes_in(digits), reduce(add, terms))
