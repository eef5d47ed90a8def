"""Walking and rebuilding a graph of values."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping

from schedulers.ir.value import Value


def walk(
    roots: Iterable[Value], through_reductions: bool = True, leaves: Container[Value] = ()
) -> Iterator[Value]:
    """Each value that `roots` need, once, after its arguments. It does not look behind `leaves`."""
    seen: set[Value] = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        value, ready = stack.pop()
        if ready:
            yield value
        elif value not in seen:
            seen.add(value)
            stack.append((value, True))
            if (through_reductions or value.op != "state") and value not in leaves:
                stack += [(arg, False) for arg in reversed(value.args)]


def operand_of(value: Value) -> str | None:
    """The name of the tensor that `value` reads, if it reads one."""
    return value.detail if value.op == "input" else value.detail.operand if value.op == "load" else None


def varying(values: Iterable[Value], inputs: Container[str | None]) -> set[Value]:
    """Those that follow from `inputs` with no reduction between. `values` are in the order of `walk`."""
    found: set[Value] = set()
    for value in values:
        if operand_of(value) in inputs or (value.op != "reduce" and not found.isdisjoint(value.args)):
            found.add(value)
    return found


def rebuilt(outputs: Mapping[str, Value], change: Callable[[Value], Value | None]) -> dict[str, Value]:
    """From the inputs up, each value with its new arguments, or what `change` gives in place of that."""
    new: dict[Value, Value] = {}
    for value in walk(outputs.values()):
        same = Value(value.op, tuple(new[arg] for arg in value.args), value.detail)
        changed = change(same)
        new[value] = same if changed is None else changed
    return {name: new[value] for name, value in outputs.items()}


def substituted(
    outputs: Mapping[str, Value], substitutes: Mapping[Value, Value], through_reductions: bool = True
) -> dict[str, Value]:
    """With each of `substitutes` put in as it is."""
    new = dict(substitutes)
    for value in walk(outputs.values(), through_reductions, leaves=substitutes):
        if value not in new:
            new[value] = Value(value.op, tuple(new.get(arg, arg) for arg in value.args), value.detail)
    return {name: new[value] for name, value in outputs.items()}
