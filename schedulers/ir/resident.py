"""Cheaper forms of reductions, for a block that holds a whole row in its registers.

A running variance or softmax pays for each element, and again in each merge of lanes, so that memory is read
once. With the row at hand, two rounds of plain sums cost less.
"""

import math

from schedulers.ir.fusion import Fusion, summand
from schedulers.ir.graph import rebuilt
from schedulers.ir.reducers import EXPONENTIALS, WELFORD, WELFORD_WITH_INFINITIES
from schedulers.ir.softmax_sums import SoftmaxSums
from schedulers.ir.types import Types
from schedulers.ir.value import SHARE, Value, where

# Two sums that differ by less than this differ only by their rounding.
ROUNDING = 2**-20
# The largest floats of each type are just below 2 to this power.
_RANGES = {"float32": 128, "float64": 1024}


def _moments(x: Value, stored: str) -> tuple[Value, ...]:
    share = Value("scalar", detail=SHARE)
    rough = (x * share).sum()
    if stored in ("float16", "bfloat16"):
        # Rounded to the data's own type, the mean of constant data is exact. Any other row has no element
        # between the two, so its variance is at least the square of that rounding error.
        return _around(rough.to(stored), x - rough.to(stored))
    # Around a huge mean, even the square of a rounding error overflows. Such a row is scaled down, exactly,
    # in the instruction that subtracts the mean.
    top = _RANGES["float64" if stored == "float64" else "float32"]
    huge = rough.abs() > 2.0 ** (top // 3)
    down, up = where(huge, 2.0 ** -(top // 2), 1.0), where(huge, 2.0 ** (top // 2), 1.0)
    count, mean, squares = _around(rough * down, x * down - rough * down)
    return count, mean * up, squares * up * up


def _around(centre: Value, deviation: Value) -> tuple[Value, ...]:
    """The deviations add up to the error of a rough mean. Correcting for it keeps constant data exact."""
    share = Value("scalar", detail=SHARE)
    error, squares = deviation.sum(), (deviation * deviation).sum()
    shift = error * share
    excess = error * shift
    is_constant = squares < excess * (1 + ROUNDING)
    return 1 / share, centre + shift, where(is_constant, 0, squares - excess)


def _moments_with_infinities(x: Value, stored: str) -> tuple[Value, ...]:
    count, mean, squares = _moments(x, stored)
    return count, where(mean.abs() < math.inf, mean, (x * Value("scalar", detail=SHARE)).sum()), squares


def _exponentials(x: Value, stored: str) -> tuple[Value, ...]:
    peak = x.amax()
    return peak, where(peak.abs().eq(math.inf), 1, (x - peak).exp().sum())


FORMS = {WELFORD: _moments, WELFORD_WITH_INFINITIES: _moments_with_infinities, EXPONENTIALS: _exponentials}


def resident_form(fusion: Fusion, types: Types) -> Fusion:
    def state(value: Value) -> Value | None:
        if value.op == "state" and isinstance(layout := value.args[0].detail.reducer.layout, SoftmaxSums):
            return layout.in_two_passes(value.args[0].args)[int(value.detail)]
        if value.op != "state" or not (form := FORMS.get(value.args[0].detail.reducer)):
            return None
        x, dtype = summand(value), types.held(value)  # a float, also where the reduction takes integers
        part: Value = form(x.to(dtype), types.of(x) if dtype == "float32" else dtype)[value.detail]
        return part

    return Fusion(fusion.name, **rebuilt(fusion.outputs, state))
