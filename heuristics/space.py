"""The schedules that are worth timing: a grid around the heuristic's pick, and variations on the pick."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import gcd
from typing import Any

from heuristics.arithmetic import cdiv, clamp, powers_of_two
from heuristics.device import Device
from heuristics.geometry import Geometry
from heuristics.heuristic import schedule
from heuristics.params import ReductionParams
from heuristics.problem import Problem

Pins = Mapping[str, Any]
Point = tuple[int, ...]
"""Doublings from the pick, in vector, tile width, warps and blocks."""

STEPS = (-1, 0, 1)


def candidates(problem: Problem, device: Device, **pins: Any) -> list[ReductionParams]:
    """Distinct legal schedules that have the pinned values. The first is the heuristic's pick."""
    schedule(problem, device, **pins)  # names a pin that is illegal, or cannot be hashed
    space = _space(problem, device, tuple(pins.items()))
    return list(dict.fromkeys([space.pick, *space.variations, *space.grid.values()]))


def neighbours(problem: Problem, device: Device, params: ReductionParams) -> list[ReductionParams]:
    """The candidates that are one step from `params`, which is a candidate itself."""
    space = _space(problem, device, ())
    places = [point for point, there in space.grid.items() if there == params]
    near = [there for point, there in space.grid.items() if any(_distance(point, p) == 1 for p in places)]
    return [n for n in dict.fromkeys(space.variations * (params == space.pick) + near) if n != params]


def _distance(a: Point, b: Point) -> int:
    return sum(abs(x - y) for x, y in zip(a, b, strict=True))


class _Space:
    def __init__(self, problem: Problem, device: Device, pins: Pins) -> None:
        self.problem, self.device, self.pins = problem, device, pins
        self.pick = schedule(problem, device, **pins)
        points = sorted(product(STEPS, repeat=3), key=lambda point: sum(map(abs, point)))
        self.grid = {point: params for point in points if (params := self._at(point))}
        self.variations = [params for change in self._changes() if (params := self._pinned(change))]

    def _pinned(self, pins: Pins) -> ReductionParams | None:
        with suppress(ValueError):
            return schedule(self.problem, self.device, **{**pins, **self.pins})
        return None

    def _at(self, point: Point) -> ReductionParams | None:
        fields = ("vectorize_factor", "tile_width", "num_warps")
        return self._pinned({f: int(getattr(self.pick, f) * 2**n) for f, n in zip(fields, point, strict=True)})

    def _changes(self) -> Iterator[Pins]:
        yield {"flip_grid": True}
        yield {"reentrant": True}


_space = lru_cache(64)(lambda problem, device, pins: _Space(problem, device, dict(pins)))
