"""Whether our errors are worse than stock's."""

from collections.abc import Iterable
from math import hypot, inf, isfinite, sqrt
from typing import NamedTuple

Errors = dict[str, dict[str, float | None]]
"""For each group, such as the outputs, each tensor's relative error. None where it is not finite."""

MOST_ERROR_RATIO = 2.0
# An error below this comes from the order of fp32 sums, and says nothing about either side.
LEAST_ERROR = 1e-5


class Worst(NamedTuple):
    group: str
    ratio: float
    """Our error over stock's, in the whole group or in one tensor."""
    tensor: str
    """The group's worst."""
    fused: float
    stock: float


def _number(error: float | None) -> float:
    return inf if error is None else error


def _of_group(errors: Iterable[float | None]) -> float:
    """Each tensor counts alike, or a matrix's gradient would hide that of a norm's weight."""
    numbers = list(map(_number, errors))
    return hypot(*numbers) / sqrt(len(numbers))


def worst(fused: Errors, stock: Errors) -> Worst | None:
    """The group or the tensor in which we compare worst. Those that are not finite in stock are left out."""
    found = []
    for group in sorted(fused.keys() & stock.keys()):
        theirs = {name: _number(error) for name, error in stock[group].items() if isfinite(_number(error))}
        if ours := {name: _number(fused[group].get(name)) for name in theirs}:
            usual = _of_group(theirs.values())
            # Stock may be all but exact in one tensor by luck, so there it counts as no better than usual.
            singles = [_compared(group, name, ours[name], max(theirs[name], usual)) for name in sorted(ours)]
            single = max(singles, key=lambda each: each.ratio)
            found += [single, _compared(group, single.tensor, _of_group(ours.values()), usual)]
    return max(found, key=lambda each: each.ratio, default=None)


def _compared(group: str, tensor: str, fused: float, stock: float) -> Worst:
    return Worst(group, max(fused, LEAST_ERROR) / max(stock, LEAST_ERROR), tensor, fused, stock)
