"""Cheaper forms of reductions, for a block that holds a whole row in its registers.

A running variance or softmax pays for each element, and again in each merge of lanes, so that memory is read
once. With the row at hand, two rounds of plain sums cost less.
"""

import math
from functools import lru_cache

from schedulers.ir.fusion import Fusion
from schedulers.ir.reducers import EXPONENTIALS, WELFORD
from schedulers.ir.value import SHARE, Value, where

# Two sums that differ by less than this differ only by their rounding.
ROUNDING = 2**-20


def _moments(x: Value) -> tuple[Value, ...]:
    share = Value("scalar", detail=SHARE)
    rough = (x * share).sum()
    # The deviations add up to the error of that mean. Correcting for it keeps constant data exact.
    deviation = x - rough
    error, squares = deviation.sum(), (deviation * deviation).sum()
    shift = error * share
    excess = error * shift
    return 1 / share, rough + shift, where(squares <= excess * (1 + ROUNDING), 0, squares - excess)


def _exponentials(x: Value) -> tuple[Value, ...]:
    peak = x.amax()
    return peak, where(peak.abs().eq(math.inf), 1, (x - peak).exp().sum())


_FORMS = {WELFORD: _moments, EXPONENTIALS: _exponentials}


@lru_cache(256)
def resident_form(fusion: Fusion) -> Fusion:
    new: dict[Value, Value] = {}
    states: dict[Value, tuple[Value, ...]] = {}
    for value in fusion.values:
        if value.op == "reduce" and value.detail.reducer in _FORMS:
            states[value] = _FORMS[value.detail.reducer](new[value.args[0]])
        elif value.op == "state" and value.args[0] in states:
            new[value] = states[value.args[0]][value.detail]
        else:
            new[value] = Value(value.op, tuple(new[arg] for arg in value.args), value.detail)
    return Fusion(fusion.name, **{name: new[value] for name, value in fusion.outputs.items()})
