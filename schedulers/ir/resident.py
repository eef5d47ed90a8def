"""Cheaper forms of reductions, for a block that holds a whole row in its registers.

A running variance or softmax pays for each element, and again in each merge of lanes, so that memory is read
once. With the row at hand, two rounds of plain sums cost less.
"""

import math

from schedulers.ir.fusion import Fusion
from schedulers.ir.graph import rebuilt
from schedulers.ir.reducers import EXPONENTIALS, WELFORD, WELFORD_WITH_INFINITIES
from schedulers.ir.softmax_sums import SoftmaxSums
from schedulers.ir.types import Types
from schedulers.ir.value import SHARE, Value, where

# Two sums that differ by less than this differ only by their rounding.
ROUNDING = 2**-20
# The largest floats of each type are just below 2 to this power.
_RANGES = {"float32": 128, "float64": 1024}


def _moments(x: Value, dtype: str) -> tuple[Value, ...]:
    share, top = Value("scalar", detail=SHARE), _RANGES[dtype]
    rough = (x * share).sum()
    # Around a huge mean, even the square of a rounding error overflows. Such a row is scaled down, exactly,
    # in the instruction that subtracts the mean.
    huge = rough.abs() > 2.0 ** (top // 3)
    down, up = where(huge, 2.0 ** -(top // 2), 1.0), where(huge, 2.0 ** (top // 2), 1.0)
    # The deviations add up to the error of that mean. Correcting for it keeps constant data exact.
    centre = rough * down
    deviation = x * down - centre
    error, squares = deviation.sum(), (deviation * deviation).sum()
    shift = error * share
    excess = error * shift
    is_constant = squares < excess * (1 + ROUNDING)
    return 1 / share, (centre + shift) * up, where(is_constant, 0, (squares - excess) * up * up)


def _moments_with_infinities(x: Value, dtype: str) -> tuple[Value, ...]:
    count, mean, squares = _moments(x, dtype)
    return count, where(mean.abs() < math.inf, mean, (x * Value("scalar", detail=SHARE)).sum()), squares


def _exponentials(x: Value, dtype: str) -> tuple[Value, ...]:
    peak = x.amax()
    return peak, where(peak.abs().eq(math.inf), 1, (x - peak).exp().sum())


FORMS = {WELFORD: _moments, WELFORD_WITH_INFINITIES: _moments_with_infinities, EXPONENTIALS: _exponentials}


def resident_form(fusion: Fusion, types: Types) -> Fusion:
    def state(value: Value) -> Value | None:
        if value.op == "state" and isinstance(layout := value.args[0].detail.reducer.layout, SoftmaxSums):
            return layout.in_two_passes(value.args[0].args)[int(value.detail)]
        if value.op != "state" or not (form := FORMS.get(value.args[0].detail.reducer)):
            return None
        dtype = types.held(value)  # a float, also where the reduction takes integers
        part: Value = form(value.args[0].args[0].to(dtype), dtype)[value.detail]
        return part

    return Fusion(fusion.name, **rebuilt(fusion.outputs, state))
