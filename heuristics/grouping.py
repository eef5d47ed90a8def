"""Which reduced axes a `grouped` schedule treats as kept, and the problem as it then looks."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING

from heuristics.params import varied

if TYPE_CHECKING:
    from heuristics.problem import Problem


def required_axes(problem: "Problem") -> tuple[int, ...]:
    """The reduced axes that a summed output keeps, as a group norm's weight gradient keeps its channels."""
    if not problem.summed or problem.sums_across:
        return ()
    return tuple(
        axis for axis, stride in enumerate(problem.summed[0].strides) if stride and problem.reduced[axis]
    )


def group_axes(problem: "Problem") -> tuple[int, ...]:
    """Those that are required; else the innermost run, if a kept axis parts it from other reduced ones."""
    plain = bool(problem.accumulators) and problem.passes == 1
    if plain or problem.sums_across or problem.group_size > 1:
        return ()
    rank = len(problem.extents)
    first = rank - problem.reduced[::-1].index(False)
    apart = any(problem.reduced[axis] and problem.extents[axis] > 1 for axis in range(first))
    return required_axes(problem) or (tuple(range(first, rank)) if apart else ())


def grouped_view(problem: "Problem") -> "Problem":
    """The same tensors, with the group's axes as the last kept ones."""
    axes, grouped = range(len(problem.extents)), problem.group_axes
    if not grouped:
        return problem
    columns = [*(axis for axis in axes if not problem.reduced[axis] and problem.extents[axis] > 1), *grouped]
    # None stands for an axis of extent 1, where no reduced one is left.
    rows: list[int | None] = [axis for axis in axes if problem.reduced[axis] and axis not in grouped]
    order = [*columns, *rows] if axes[-1] in rows else [*(rows or [None]), *columns]

    def ordered(values: Sequence[int], filler: int) -> tuple[int, ...]:
        return tuple([filler if axis is None else values[axis] for axis in order])

    return replace(
        problem,
        extents=ordered(problem.extents, 1),
        reduced=tuple(axis not in columns for axis in order),
        operands=tuple(varied(o, {"strides": ordered(o.strides, 0)}) for o in problem.operands),
        group_size=prod(problem.extents[axis] for axis in grouped),
    )
