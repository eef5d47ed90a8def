"""One rounding for each value that meets its own maximum or mean again.

A GPU's compiler joins a multiplication and the addition after it into one instruction, which does not round
the product. With `t = x * 0.3`, `t.amin()` would see rounded products and `t - t.amin()` unrounded ones, so
that could be negative. The compiler also chooses anew in each pass. So the products behind such a reduction
are marked, and the generator has them rounded.
"""

from schedulers.ir.fusion import Fusion, reduced_by
from schedulers.ir.graph import walk
from schedulers.ir.reducers import PRODUCT, SUM
from schedulers.ir.types import Types
from schedulers.ir.value import Value, constant

# The detail of a value that is marked.
ROUNDED = "rounded"
# The last instruction of each is a multiplication.
_PRODUCTS = ("mul", "div", "random")


def with_rounded_products(fusion: Fusion, types: Types) -> Fusion:
    reductions = (node for stage in fusion.stages for node in stage)
    read = [
        arg for node in reductions if node.detail.reducer not in (SUM, PRODUCT) for arg in reduced_by(node)
    ]
    behind = [
        v for v in walk(read, through_reductions=False) if v.op in _PRODUCTS and types.counts_as_float(v)
    ]
    if not behind:
        return fusion
    forms = _forms(fusion, types)
    marked, new = {forms[value] for value in behind}, dict[Value, Value]()
    for value in fusion.values:
        detail = ROUNDED if forms[value] in marked else value.detail
        new[value] = Value(value.op, tuple(new[arg] for arg in value.args), detail)
    return Fusion(fusion.name, **{name: new[value] for name, value in fusion.outputs.items()})


def _forms(fusion: Fusion, types: Types) -> dict[Value, Value]:
    """Each value's arithmetic on floats, at whatever place: a gather repeats it at another one."""
    forms: dict[Value, Value] = {}
    for value in fusion.values:
        if not types.counts_as_float(value):
            forms[value] = constant(0)
        elif value.op == "load":
            forms[value] = Value("input", detail=value.detail.tensor)
        else:
            forms[value] = Value(value.op, tuple(forms[arg] for arg in value.args), value.detail)
    return forms
