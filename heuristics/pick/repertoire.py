"""Few kernels for one fusion whose sizes keep changing. Each new kernel stalls a step while it compiles."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from math import gcd
from typing import Any

from heuristics.arithmetic import cdiv, floor_pow2
from heuristics.device import MAX_ACCESS_BYTES, Device
from heuristics.model.cost import predicted_us
from heuristics.model.geometry import Geometry
from heuristics.params import ReductionParams, varied
from heuristics.pick.facts import is_narrow
from heuristics.pick.refitting import looping, refitted
from heuristics.pick.scheduling import schedule
from heuristics.problem import Problem

MOST_KERNELS = 8
# A second kernel must gain this share of the time. Each further one must gain so many times more, which
# saves the last places for the sizes that are served worst.
FIRST_GAIN, GAIN_GROWTH = 0.04, 1.4
# The last place, and any beyond it, is for a size that no kernel can run, or only so many times too slowly.
WORST_SLOWDOWN = 4


def _without_its_grid(params: ReductionParams) -> Hashable:
    return varied(params, {"entrances": 1})


class Repertoire:
    """The first size gets its own pick. A later one gets a kernel that is there, unless that costs too much.

    A new kernel is then picked for a somewhat longer reduction, and for the least alignment so far.
    """

    def __init__(self, most: int = MOST_KERNELS) -> None:
        self.most = most
        self._kernels: dict[Hashable, ReductionParams] = {}
        self._first_extents: tuple[int, ...] = ()
        self._divisor = MAX_ACCESS_BYTES  # of every innermost extent so far

    def pick(
        self,
        problem: Problem,
        device: Device,
        own: ReductionParams,
        pins: Mapping[str, Any],
        kernel_of: Callable[[ReductionParams], Hashable] = _without_its_grid,
    ) -> ReductionParams:
        """In place of `own`, the problem's own pick. `kernel_of` tells kernels apart as the compiler does."""
        self._divisor = gcd(self._divisor, problem.extents[-1])
        self._first_extents = self._first_extents or problem.extents
        new, count = own, len(self._kernels)
        if count:
            with suppress(ValueError):  # the pick for a longer reduction may split this one too finely
                longer = self._rounded_up(problem)
                pick = looping(longer, schedule(longer, device, **pins))
                # A staged kernel with no tile to spare masks only its last one, and so serves few lengths.
                new = _spread(
                    problem, device, varied(pick, {"unroll_factor": pick.unroll_factor + pick.staged})
                )
        slowdown = 1 + FIRST_GAIN * GAIN_GROWTH ** (count - 1) if count < self.most - 1 else WORST_SLOWDOWN
        longest = slowdown * predicted_us(problem, device, new)
        times = _times(problem, device, self._kernels.values())
        for params in sorted(times, key=times.__getitem__):
            if times[params] <= longest and kernel_of(params) in self._kernels:
                return params
        self._kernels.setdefault(kernel_of(new), new)
        return new

    def _rounded_up(self, problem: Problem) -> Problem:
        """Each extent that changes becomes the next of 2, 3, 4, 6, 8, 12 and so on."""
        innermost = len(problem.extents) - 1
        # Lengths that are only sometimes even are not worth kernels of their own.
        divisor = 1 if is_narrow(problem, self._divisor) else self._divisor
        for axis, (extent, first) in enumerate(zip(problem.extents, self._first_extents, strict=False)):
            if extent != first and (problem.reduced[axis] or axis == innermost):
                step = max(1, floor_pow2(extent) // 2)
                misaligning = divisor % MAX_ACCESS_BYTES if axis == innermost else 0
                problem = _resized(problem, axis, max(2, cdiv(extent, step) * step - misaligning))
        return problem


def _times(
    problem: Problem, device: Device, picks: Iterable[ReductionParams]
) -> dict[ReductionParams, float]:
    """Those that can run the problem, as they would run it, each with its predicted time."""
    times = {}
    for pick in picks:
        with suppress(ValueError):
            params = _spread(problem, device, pick)
            times[params] = predicted_us(problem, device, params)
    return times


def _spread(problem: Problem, device: Device, params: ReductionParams) -> ReductionParams:
    """Where nothing is reduced, blocks exchange nothing, and so one kernel serves any number of splits."""
    if problem.is_elementwise and params.grid_splits > 1:
        splits = cdiv(Geometry(problem, params).max_splits, params.unroll_factor)
        params = varied(params, {"grid_splits": max(2, splits)})
    return refitted(problem, device, params)


def _resized(problem: Problem, axis: int, extent: int) -> Problem:
    old = problem.extents[axis]

    def stretched(strides: tuple[int, ...]) -> tuple[int, ...]:
        span = strides[axis] * old
        return tuple(s // old * extent if span and s % span == 0 else s for s in strides)

    return replace(
        problem,
        extents=(*problem.extents[:axis], extent, *problem.extents[axis + 1 :]),
        operands=tuple(replace(o, strides=stretched(o.strides)) for o in problem.operands),
    )
