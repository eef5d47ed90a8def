"""How far a kernel's results are from the exact ones, and whether rounding explains that."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from schedulers.fuser.verifying.reference import Reference

# Two correct programs round in different places, so either may have somewhat more error than the other.
EAGER_MULTIPLE = 2
# A GPU's fast exponentials and roots are off by a few of fp32's last bits, and a long sum adds up several.
FP32_ALLOWANCE = 2**-16
# A few dozen of those last bits. Whatever such a change of the inputs does to a result, rounding may do too:
# it flips a ReLU whose input is nearly zero, and is all that is left of a sum that cancels.
NUDGE = 2**-18


class Errors(NamedTuple):
    """Of one result. For floats, the root mean square over that of the result. Else the share that differ."""

    ours: float
    eagers: float
    excess: float
    """Ours over what rounding explains, overall or in a single element. Above 1, the result is wrong."""

    def rank(self) -> tuple[float, float]:
        return max(self.excess, 1), self.ours


def worst_errors(reference: Reference, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Errors:
    """Of the worst of a kernel's results."""
    exact, eager = reference.exact(inputs), reference.eager(inputs)

    @cache
    def nudged() -> list[list[Tensor]]:
        return [reference.exact(inputs, nudge) for nudge in (NUDGE, -NUDGE)]

    def nearby(number: int) -> list[Tensor]:
        return [each[number] for each in nudged()]

    found = [
        _errors(ours, eager[n].to(ours.dtype).reshape(ours.shape), exact[n], partial(nearby, n))
        for n, ours in enumerate(results)
    ]
    return max(found, key=Errors.rank)


def _errors(ours: Tensor, eager: Tensor, exact: Tensor, nearby: Callable[[], list[Tensor]]) -> Errors:
    dtype, exact = ours.dtype, exact.reshape(ours.shape)
    if dtype.is_floating_point:
        # What is too large for the type is right as the type has it.
        rounded = exact.to(dtype).double()
        exact = torch.where(rounded.isfinite(), exact.double(), rounded)
        sizes = exact.nan_to_num(0, 0, 0).abs()
        scale = _root_mean_square(sizes) + torch.finfo(torch.float32).tiny
        allowance = max(torch.finfo(dtype).eps / 2, FP32_ALLOWANCE)
        measures = [lambda d: _root_mean_square(d) / scale, lambda d: float((d / (sizes + scale)).max())]
    else:
        allowance, measures = 1 / (2 * ours.numel()), [lambda d: float(d.mean())]
    own, eagers = _distance(ours, exact), _distance(eager, exact)
    # Where eager overflows or gives NaN, ours may do the same, but that excuses nothing elsewhere.
    allowed = [EAGER_MULTIPLE * measure(eagers.nan_to_num(posinf=0)) + allowance for measure in measures]

    def excess(distance: Tensor) -> float:
        return max(measure(distance) / most for measure, most in zip(measures, allowed, strict=True))

    unexplained = own.minimum(_distance(ours, eager))
    if excess(unexplained) > 1:
        moved = torch.maximum(*(_distance(each.reshape(exact.shape), exact) for each in nearby()))
        unexplained = (unexplained - moved.nan_to_num(posinf=0)).clamp(min=0)
    return Errors(measures[0](own), measures[0](eagers), excess(unexplained))


def _distance(found: Tensor, expected: Tensor) -> Tensor:
    """Infinite where they differ and one of them is not finite."""
    if not found.is_floating_point():
        return (found != expected).double()
    found, expected = found.double(), expected.double()
    same = (found == expected) | (found.isnan() & expected.isnan())
    return (found - expected).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def _root_mean_square(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
