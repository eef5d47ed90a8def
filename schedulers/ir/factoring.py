"""Sums over a second set of axes that come for free, because a reduction adds up the same terms.

A group norm's backward sums dy × gain over a group, and dy over the batch. The gain is constant along a
column, so one running sum of dy for each column serves both.
"""

from collections.abc import Iterator, Set
from functools import lru_cache, reduce
from operator import mul

from schedulers.ir.fusion import Fusion
from schedulers.ir.reducers import SUM
from schedulers.ir.value import Value, rewritten, varying

Terms = tuple[Value, ...]


@lru_cache(256)
def factored_form(fusion: Fusion, tiled_inputs: frozenset[str]) -> Fusion | None:
    """Each summed output as terms × factor, and the sums of those terms with their own factor as a second
    argument. None unless all the summed outputs have such a sum."""
    tiled = varying(fusion.values, tiled_inputs)
    sums = [node for stage in fusion.stages[:1] for node in stage if node.detail.reducer is SUM]
    parts = {node: _parts(node.args[0], tiled) for node in sums}
    products = {terms: reduce(mul, terms) for terms, _ in parts.values() if terms}
    outputs = {}
    for name, value in fusion.summed.items():
        terms, factor = _parts(value, tiled)
        if factor.stage or terms not in products:
            return None
        outputs[name] = (products[terms] * factor).sum(axis_set=1)
    states = {
        node: (Value("state", (Value("reduce", (products[terms], factor), node.detail),), 0),)
        for node, (terms, factor) in parts.items()
        if terms
    }
    return Fusion(fusion.name, **rewritten(fusion.outputs, states.get) | outputs)


def _parts(value: Value, tiled: Set[Value]) -> tuple[Terms, Value]:
    """The factors that vary along a column, and the product of the others."""
    factors = list(_factors(value, tiled))
    constant = [factor for factor in factors if factor not in tiled] or [Value("constant", (), 1.0)]
    return tuple(factor for factor in factors if factor in tiled), reduce(mul, constant)


def _factors(value: Value, tiled: Set[Value]) -> Iterator[Value]:
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        # A product that is met twice stays whole, or repeated squaring would never end.
        if value.op == "mul" and value in tiled and value not in seen:
            seen.add(value)
            pending += reversed(value.args)
        else:
            yield value
