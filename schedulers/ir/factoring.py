"""Second sums that come for free, because a reduction adds up the same terms.

A group norm's backward sums dy × gain over a group, and dy over the batch. The gain is constant along a
column, so one running sum of dy for each column serves both.
"""

from collections.abc import Callable, Iterator, Set
from itertools import accumulate
from operator import mul

from schedulers.ir.fusion import Fusion, axis_set, reducer_of, summand
from schedulers.ir.graph import rebuilt, varying
from schedulers.ir.reducers import SUM
from schedulers.ir.types import FLOATS, Types
from schedulers.ir.value import Value, constant


def factored_form(fusion: Fusion, types: Types, tiled_inputs: Set[str]) -> tuple[Fusion, list[str]]:
    """Where each output in `summed` is one second sum. Also returns those that come for free.

    Each of these adds up terms × factor. A reduction of those terms has its own factor as a second argument.
    """
    tiled = varying(fusion.values, tiled_inputs)
    sums = [node for stage in fusion.stages[:1] for node in stage if node.detail.reducer is SUM]
    parts = {node: found for node in sums if (found := _parts(node.args[0], tiled, types))}
    products = {product for product, _ in parts.values()}
    free = {}
    for name in fusion.summed:
        total = fusion.outputs[name]
        found = _parts(summand(total), tiled, types) if reducer_of(total) is SUM else None
        if found and found[0] in products and not found[1].stage:
            free[name] = (found[0] * found[1]).sum(axis_set=axis_set(total))
    if not free:
        return fusion, []
    nodes = {node: Value("reduce", found, node.detail) for node, found in parts.items()}
    return Fusion(fusion.name, **rebuilt(fusion.outputs, nodes.get) | free), list(free)


def _parts(value: Value, tiled: Set[Value], types: Types) -> tuple[Value, Value] | None:
    """The product of the factors that vary along a column, and that of the others.

    None unless it is all done in one type of float: in another order, integers would wrap elsewhere.
    """
    dtype = types.held(value)
    factors = list(_factors(value, tiled, lambda product: types.held(product) == dtype))
    terms = list(accumulate((factor for factor in factors if factor in tiled), mul))
    others = list(accumulate((factor for factor in factors if factor not in tiled), mul)) or [constant(1.0)]
    if dtype not in FLOATS or not terms:
        return None
    products = (*terms[1:], terms[-1], *others[1:])
    return (terms[-1], others[-1]) if all(types.held(each) == dtype for each in products) else None


def _factors(value: Value, tiled: Set[Value], may_split: Callable[[Value], bool]) -> Iterator[Value]:
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        # A product that is met twice stays whole, or repeated squaring would never end.
        if (
            value.op == "mul"
            and not value.detail
            and value in tiled
            and value not in seen
            and may_split(value)
        ):
            seen.add(value)
            pending += reversed(value.args)
        else:
            yield value
