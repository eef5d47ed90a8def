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
    """Our error in that group over stock's."""
    tensor: str
    """The one that adds most to that."""
    fused: float
    stock: float


def _number(error: float | None) -> float:
    return inf if error is None else error


def _of_group(errors: Iterable[float | None]) -> float:
    """Each tensor counts alike, or a matrix's gradient would hide that of a norm's weight."""
    numbers = list(map(_number, errors))
    return hypot(*numbers) / sqrt(len(numbers))


def worst(fused: Errors, stock: Errors) -> Worst | None:
    """The group in which we compare worst. Tensors that are not finite in stock either are left out."""
    found = []
    for group in sorted(fused.keys() & stock.keys()):
        theirs = {name: _number(error) for name, error in stock[group].items() if isfinite(_number(error))}
        if ours := {name: _number(fused[group].get(name)) for name in theirs}:
            own, other = _of_group(ours.values()), _of_group(theirs.values())
            tensor = max((ours[name] - theirs[name], name) for name in ours)[1]
            found.append(Worst(group, max(own, LEAST_ERROR) / max(other, LEAST_ERROR), tensor, own, other))
    return max(found, key=lambda each: each.ratio, default=None)
