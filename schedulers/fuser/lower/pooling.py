"""Pooling and its gradient, written out for each place in a window.

What depends only on the pixel is kept apart from what depends on the channel too. In channels-last tensors,
the compiler then works it out once for a whole vector.
"""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, shape_of
from schedulers.fuser.lower.spots import Arithmetic, Index, Spot
from schedulers.fuser.regions import moves
from schedulers.fuser.regions.domain import Extent
from schedulers.fuser.regions.moves import Span
from schedulers.ir.places import ALWAYS, both, chosen
from schedulers.ir.value import Value, constant, where

# An offset, which is an int8, is never this.
NO_OFFSET = -1


class Tap(NamedTuple):
    """An element and a window that holds it, along one dimension."""

    place: Index
    """Of whichever of the two is read."""
    exists: Value
    step: Value
    """The element's place in the window."""


class Pooling:
    def __init__(self, node: Node, arithmetic: Arithmetic, value_at: Callable[[Node, Spot], Value]) -> None:
        self._node, self._arithmetic, self._at = node, arithmetic, value_at
        self._spans, self._given = moves.spans_of(node), moves.named(node)
        self._source: Any = node.args[0]

    def value(self, spot: Spot) -> Value | tuple[Value, ...]:
        op = op_of(self._node)
        if op in moves.MAX_POOLS:
            return self._largest(spot)
        if op is moves.WINNERS:
            offset, found = self._at(self._given["offsets"], spot), constant(0.0)
            for at, exists, step in self._elements(spot):
                found = where(_won(offset, exists, step), self._at(self._source, at), found)
            return found
        if op is aten.aten.avg_pool2d:
            terms = [(exists, self._at(self._source, at)) for at, exists, _ in self._elements(spot)]
            return _total(terms) * self._share(spot, shape_of(self._source))
        terms = []
        for at, exists, step in self._windows(spot):
            gradient = self._at(self._source, at)
            if op is moves.UNPOOL:
                terms.append((_won(self._at(self._given["offsets"], at), exists, step), gradient))
            else:
                terms.append((exists, gradient * self._share(at, shape_of(self._node))))
        return _total(terms)

    def _largest(self, spot: Spot) -> tuple[Value, Value]:
        """As in torch, the first of equal values wins, or else the last NaN.

        The nearest element stands in for the padding. Meeting it once more changes no winner.
        """
        arithmetic = self._arithmetic

        def taps(index: Index, span: Span, length: Extent) -> Iterator[Tap]:
            for place, exists, step in self._taps(index, span, length):
                if exists is not ALWAYS:
                    place = arithmetic.clamped(place, length)
                    step = arithmetic.number(place) - self._start(index, span)
                yield Tap(place, ALWAYS, step)

        (first, offset), *others = [(self._at(self._source, at), n) for at, _, n in self._crossed(spot, taps)]
        peak = first
        for element, step in others:
            value = _without_floor(element, first)
            wins = (value > peak) | value.isnan()
            peak, offset = where(wins, value, peak), where(wins, step, offset)
        return peak, offset

    def _start(self, window: Index, span: Span) -> Value:
        return self._arithmetic.number(window) * span.stride - span.padding

    def _share(self, window: Spot, image: list[Extent]) -> Value:
        """One over what an average divides by."""
        if divisor := self._given["divisor_override"]:
            return 1 / self._arithmetic.integer(divisor)
        counts = []
        for index, span, length in zip(window.indices[-2:], self._spans, image[-2:], strict=True):
            start, margin = self._start(index, span), span.padding * self._given["count_include_pad"]
            if margin == span.padding and not self._given["ceil_mode"]:
                counts.append(constant(span.length))
            else:
                end = (start + span.length).minimum(self._arithmetic.integer(length + margin))
                counts.append(end - start.maximum(-margin))
        # A row of windows shares the first factor, and a column the second.
        dtype = torch.promote_types(aten.value_of(self._node).dtype, torch.float32)
        return (1 / counts[0].to(dtype)) * (1 / counts[1].to(dtype))

    def _elements(self, window: Spot) -> Iterator[tuple[Spot, Value, Value]]:
        return self._crossed(window, self._taps)

    def _taps(self, window: Index, span: Span, length: Extent) -> Iterator[Tap]:
        for step in range(span.length):
            found = self._arithmetic.shifted(window, length, span.stride, step - span.padding)
            yield Tap(*found, constant(step).to("int32"))

    def _windows(self, element: Spot) -> Iterator[tuple[Spot, Value, Value]]:
        """Counting back from the last that could hold it."""
        arithmetic = self._arithmetic

        def taps(index: Index, span: Span, count: Extent) -> Iterator[Tap]:
            reach = math.prod(digit.extent for digit in index) + span.padding
            padded, _ = arithmetic.shifted(index, reach, 1, span.padding)
            last, rest = arithmetic.divided(padded, span.stride, (reach - 1) // span.stride + 1)
            for back in range(-(-span.length // span.stride)):
                window, exists = arithmetic.shifted(last, count, 1, -back)
                step, is_short = rest + back * span.stride, (back + 1) * span.stride > span.length
                yield Tap(window, both(exists, step < span.length if is_short else ALWAYS), step)

        return self._crossed(element, taps)

    def _crossed(
        self, spot: Spot, taps: Callable[[Index, Span, Extent], Iterator[Tap]]
    ) -> Iterator[tuple[Spot, Value, Value]]:
        """Row by row: where to read the source, whether that exists, and the offset in the window."""
        sides = map(taps, spot.indices[-2:], self._spans, shape_of(self._source)[-2:])
        for row, column in product(*sides):
            exists = both(row.exists, column.exists)
            at = spot.replaced(-2, row.place).replaced(-1, column.place, exists)
            yield at, exists, row.step * self._spans[1].length + column.step


def _won(offset: Value, exists: Value, step: Value) -> Value:
    return offset.eq(chosen(exists, step, NO_OFFSET).to("int8"))


def _total(terms: list[tuple[Value, Value]]) -> Value:
    """Of the terms whose condition holds. An addition can be conditional, which spares choosing a 0."""
    total = chosen(*terms[0], 0.0)
    for holds, term in terms[1:]:
        total = chosen(holds, total + term, total)
    return total


def _without_floor(value: Value, first: Value) -> Value:
    """If both were raised to one number, as by a ReLU, `value` can beat `first` only where it was not."""
    is_alike = value.op == first.op == "maximum" and value.args[1] is first.args[1]
    is_number = is_alike and value.args[1].op == "constant" and not math.isnan(value.args[1].detail)
    return value.args[0] if is_number else value
