"""The few largest elements of a row, in one pass.

Each element becomes one int64, its *key*: above, its bits in an order that sorts as floats do, and below, its
number counted down. So no two keys are equal, and the first of equal elements wins. NaN is the largest, as in
torch. A lane keeps its largest keys in order.
"""

from collections.abc import Iterator
from functools import cache

from schedulers.ir.reducers import Reducer

# Every lane holds this many keys in registers, two for each.
MOST_CHOSEN = 16


@cache
def largest_keys(count: int) -> Reducer:
    if not 1 <= count <= MOST_CHOSEN:
        raise ValueError(f"topk takes a k from 1 to {MOST_CHOSEN}, not {count}")
    state = tuple(f"key{n}_" for n in range(count))
    update = [("rest", f"tl.where({{mask}}, {{value}}, {-(2**63)})")]
    for part in state:
        update += [("pair", f"in_order({{{part}}}, {{rest}})"), (part, "{pair}[0]"), ("rest", "{pair}[1]")]
    return Reducer(
        name=f"top{count}",
        state=state,
        identity=(-(2**63),) * count,
        update=tuple(update),
        merge=tuple(_merge(state)),
        on_integers="as they are",
        instructions=6 * count,
    )


def _merge(state: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Of two falling lists, the larger of each pair from opposite ends are the largest of all.

    Those fall and then rise, which the second half of Batcher's bitonic sort puts in order. It needs a power
    of two, so the list counts as longer, with keys before it that are larger than any.
    """
    for part, opposite in zip(state, reversed(state), strict=True):
        yield part, f"tl.maximum({{{part}_a}}, {{{opposite}_b}})"
    length = 1 << (len(state) - 1).bit_length()
    padded: list[str | None] = [*[None] * (length - len(state)), *state]
    for distance in (length >> n for n in range(1, length.bit_length())):
        for place in (place for place in range(length) if not place & distance):
            if (first := padded[place]) and (second := padded[place + distance]):
                yield f"{first}, {second}", f"in_order({{{first}}}, {{{second}}})"
