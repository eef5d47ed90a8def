"""Arithmetic on a choice between two row values, which are constant along the reduction, is done on those.

A loss's gradient has `where(index == target, -1, 0) * scale` for every logit. `where(index == target,
-scale, 0 * scale)` has the same bits, and leaves only the choice to be made for each.
"""

from collections import Counter
from collections.abc import Container

from schedulers.ir.fusion import Fusion
from schedulers.ir.graph import varying
from schedulers.ir.types import Types
from schedulers.ir.value import Value, where

_OPS = ("mul", "div", "neg", "cast")


def with_choices_last(fusion: Fusion, types: Types, tiled_inputs: Container[str | None]) -> Fusion:
    if types.real != "float32":  # beside fp64, a number's type depends on what it meets
        return fusion
    tiled = varying(fusion.values, tiled_inputs)
    uses = Counter([*fusion.outputs.values(), *(arg for value in fusion.values for arg in value.args)])
    new, choices = dict[Value, Value](), set[Value]()
    for value in fusion.values:
        new[value] = Value(value.op, tuple(new[arg] for arg in value.args), value.detail)
        if value not in tiled or value.op not in ("where", *_OPS):
            continue
        floats = (value, *value.args[value.op == "where" :])
        if any(types.of(each) != "float32" for each in floats):
            continue
        chosen, *others = (arg for arg in value.args if arg in tiled)
        if value.op == "where":
            choices.update([value] if tiled.isdisjoint(value.args[1:]) else [])
        elif chosen in choices and not others and uses[chosen] == 1 and chosen.stage == value.stage:
            condition, *sides = new[chosen].args
            each = (tuple(side if arg is chosen else new[arg] for arg in value.args) for side in sides)
            new[value] = where(condition, *(Value(value.op, args, value.detail) for args in each))
            choices.add(value)
    return Fusion(fusion.name, **{name: new[value] for name, value in fusion.outputs.items()})
