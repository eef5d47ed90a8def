"""Indices for `gather` that say more than a number does. The backend spells the ops that move elements so."""

from schedulers.ir.value import Value, constant, where

ALWAYS = constant(1).to("bool")


def guarded(place: Value, wanted: Value = ALWAYS) -> Value:
    """A gather at this index reads no memory, and has no meaning, except where it is `wanted`.

    There the index must be in range, which is not checked.
    """
    return Value("guarded", (wanted, place, constant(0)))


def bounded(place: Value, length: Value, wanted: Value = ALWAYS) -> Value:
    """Raises if it is out of range where it is `wanted`. The result is always in range."""
    return Value("bounded", (chosen(wanted, place, 0), length))


def both(first: Value, second: Value) -> Value:
    return second if first in (ALWAYS, second) else first if second is ALWAYS else first & second


def chosen(condition: Value, a: Value, b: Value | float) -> Value:
    return a if condition is ALWAYS else where(condition, a, b)


def unguarded(place: Value) -> tuple[Value, Value]:
    """The arguments of `guarded`; or any other index, which is always wanted."""
    return (place.args[1], place.args[0]) if place.op == "guarded" else (place, ALWAYS)
