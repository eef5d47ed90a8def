"""Few kernels for one fusion whose sizes keep changing. Each new kernel stalls a step while it compiles."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from math import gcd, log, sqrt
from typing import Any

from heuristics.arithmetic import cdiv, ceil_pow2, floor_pow2
from heuristics.device import MAX_ACCESS_BYTES, WARP_SIZE, Device
from heuristics.model.cost import predicted_us
from heuristics.model.geometry import Geometry
from heuristics.model.resources import REGISTER_BYTES
from heuristics.params import ReductionParams, varied
from heuristics.pick.facts import LARGE_WARPS, is_narrow
from heuristics.pick.inner import MANY_LOADS
from heuristics.pick.refitting import looping, refitted
from heuristics.pick.scheduling import schedule
from heuristics.problem import Problem

MOST_KERNELS = 8
# A size's *loss* is the logarithm of its slowdown. A second kernel is made once its lack has lost this much.
# Each further one must have lost so many times more, which saves the last places for the worst served.
FIRST_LOSS, LOSS_GROWTH = 0.15, 1.25
# The model cannot tell so small a slowdown from none.
UNSURE_SLOWDOWN = 1.05
# The last place, and any beyond it, is for a size that no kernel can run, or only so many times too slowly.
WORST_SLOWDOWN = 4
# With no pipeline, a block loads nothing while it works on a batch. A longer batch than a size needs takes
# the registers of the blocks that would load meanwhile.
LONG_BATCH_SLOWDOWN = 1.3
# In a shorter row, the two ends cost more than narrow loads do.
SHORTEST_PEELED_HELD_ROW = 640


def _without_its_grid(params: ReductionParams) -> Hashable:
    return varied(params, {"entrances": 1})


class Repertoire:
    """The first size gets its own pick. A later one gets a kernel that is there, until that costs too much.

    A new kernel is then picked for a somewhat longer reduction, and for the least alignment so far.
    """

    def __init__(self, most: int = MOST_KERNELS) -> None:
        self.most = most
        self._kernels: dict[Hashable, ReductionParams] = {}
        self._losses = defaultdict[Hashable, float](float)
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
                new = _spread(problem, device, _for_any_shorter(self._rounded_up(problem), device, pins))
        times = _times(problem, device, own, self._kernels.values())
        best = next((p for p in sorted(times, key=times.__getitem__) if kernel_of(p) in self._kernels), None)
        if best and count < self.most - 1:
            if not self._has_lost_enough(new, times[best] / _time(problem, device, own, new)):
                return best
        elif best and predicted_us(problem, device, best) <= WORST_SLOWDOWN * predicted_us(
            problem, device, new
        ):
            return best
        self._kernels.setdefault(kernel_of(new), new)
        return new

    def _has_lost_enough(self, missing: ReductionParams, slowdown: float) -> bool:
        """For want of that kernel, over all sizes so far. Sizes that come often thus get kernels first."""
        key = _without_its_grid(missing)
        self._losses[key] += max(0, log(slowdown / UNSURE_SLOWDOWN))
        return bool(self._losses[key] > FIRST_LOSS * LOSS_GROWTH ** (len(self._kernels) - 1))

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


def _for_any_shorter(problem: Problem, device: Device, pins: Mapping[str, Any]) -> ReductionParams:
    """A staged kernel is quick only for one number of steps, and a narrow one is slow for even lengths.

    So rows that a block holds are peeled, in as few warps as can be, since each has work at a row's ends.
    """
    params = schedule(problem, device, **pins)
    pins = {"staged": False, **pins}
    is_held = params.persistent and params.grid_splits == 1 and not problem.is_elementwise
    is_odd = params.vectorize_factor * problem.itemsize < REGISTER_BYTES
    if is_held and is_odd and problem.can_peel and problem.reduce_size >= SHORTEST_PEELED_HELD_ROW:
        warp = WARP_SIZE * problem.peeled_view.max_vectorize_factor()
        warps = min(LARGE_WARPS, ceil_pow2(cdiv(problem.reduce_size, MANY_LOADS * warp)))
        pins = {"peeled": True, "num_warps": warps, "tile_width": warps * warp, **pins}
    return looping(problem, schedule(problem, device, **pins))


def _time(problem: Problem, device: Device, own: ReductionParams, params: ReductionParams) -> float:
    """The cost model's, and two costs that it sees too little of, since a size's `own` pick avoids them."""
    geometry = Geometry(problem, params)
    held = params.held_tiles * params.grid_splits * params.row_fold * geometry.reduce_tile
    # Until most tiles are masked, it expects memory to hide more of their cost than it does.
    masked = sqrt(min(max(1, held / geometry.problem.reduce_size), 2))
    streams = params.num_stages == 1 and not (params.persistent or own.persistent)
    crowds = streams and params.unroll_factor > own.unroll_factor
    return predicted_us(problem, device, params) * masked * (LONG_BATCH_SLOWDOWN if crowds else 1)


def _times(
    problem: Problem, device: Device, own: ReductionParams, picks: Iterable[ReductionParams]
) -> dict[ReductionParams, float]:
    """Those that can run the problem, as they would run it, each with its predicted time."""
    times = {}
    for pick in picks:
        with suppress(ValueError):
            params = _spread(problem, device, pick)
            times[params] = _time(problem, device, own, params)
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
