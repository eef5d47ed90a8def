"""Keeps the meaning of a fusion that was saved under the first rules for types, by adding casts to it.

Under those rules a comparison of floats was itself a float, and so were `where(c, 1, 0)` and any power. Bools
were added and multiplied as int64. A written-out softmax of integers subtracted their maximum as a float.
One fp64 tensor or cast had every float worked out in fp64.
"""

from collections.abc import Mapping

from schedulers.ir.fusion import Fusion
from schedulers.ir.graph import rebuilt, substituted, walk
from schedulers.ir.pointwise import POINTWISE, Kind
from schedulers.ir.types import FLOATS, WHOLE, Types, in_float64, promoted
from schedulers.ir.value import Value, constant


def migrated(fusion: Fusion, tensors: Mapping[str, str]) -> Fusion:
    """`tensors` has the type of each input and output. Where the rules agree, the outputs stay the same."""
    if any(value.op in ("view", "key") for value in fusion.values):  # these came after the first rules
        return fusion
    casts = {f"_{value.detail}": value.detail for value in fusion.values if value.op == "cast"}
    types, flags = Types(None, {**tensors, **casts}), set[Value]()

    def with_casts(value: Value, dtype: str) -> Value:
        """Casts the arguments that are no floats yet. A whole number that is to be one needs no cast."""
        kept = len(value.args) - len(promoted(value)) if value.op == "where" else 0
        args = list(value.args)
        for number, arg in enumerate(promoted(value), kept):
            if types.of(arg) == WHOLE and dtype in FLOATS:
                args[number] = constant(float(arg.detail)) if value.op == "where" else arg
            elif types.of(arg) not in (*FLOATS, dtype):
                args[number] = arg.to(dtype)
        return Value(value.op, tuple(args), value.detail)

    def change(value: Value) -> Value | None:
        if not promoted(value) or value.op in ("cast", "state"):
            return None
        kind = POINTWISE[value.op].kind if value.op in POINTWISE else None
        given = {types.of(arg) for arg in promoted(value)}
        among_flags = all(arg in flags or types.of(arg) == WHOLE for arg in promoted(value))
        if kind is Kind.COMPARISON or value.op in ("gather", "roll"):
            if among_flags or (kind and given & FLOATS):
                flags.add(value)
            return None
        if kind in (Kind.REAL, Kind.TEST):
            return None
        if among_flags or (value.op == "pow" and not given & FLOATS):
            return with_casts(value, "bool" if kind is Kind.BITS else "float32")
        return with_casts(value, "int64") if given == {"bool"} and value.op in ("add", "mul") else None

    outputs = _with_float_peaks(rebuilt(fusion.outputs, change), types)
    return Fusion(fusion.name, **in_float64(outputs, types) if types.real == "float64" else outputs)


def depends_on_rules(fusion: Fusion, tensors: Mapping[str, str]) -> bool:
    """Whether the first rules would read it otherwise than today's."""
    try:
        return migrated(fusion, tensors).outputs != fusion.outputs
    except ValueError:  # they refused it, as with an index that `where` chooses between two numbers
        return True


def _with_float_peaks(outputs: dict[str, Value], types: Types) -> dict[str, Value]:
    values = set(walk(outputs.values()))
    shifted = (value.args[0] for value in values if value.op == "sub" and not types.counts_as_float(value))
    peaks = {k.amax(): k.to("float32").amax() for k in shifted if (k - k.amax()).exp().sum() in values}
    return substituted(outputs, peaks) if peaks else outputs
