"""The fusion IR: a graph of pointwise nodes and reductions over tensors that broadcast together."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from schedulers.reducers import SUM, WELFORD, Reducer

# How each pointwise op reads in Triton.
POINTWISE = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "rsqrt": "tl.rsqrt({})",
}


@dataclass(frozen=True, eq=False)
class Value:
    """A node. `op` is "input", "scalar", "constant", "reduce", "state" or a key of POINTWISE.

    Every value has the accumulator's type: inputs widen when loaded, and outputs narrow when stored.
    """

    op: str
    args: tuple["Value", ...] = ()
    detail: Any = None  # a name, a number, a Reduction, or the position in a reduction's state

    @cached_property
    def stage(self) -> int:
        """How many reductions must finish, one after another, before this value is known."""
        return max((arg.stage for arg in self.args), default=0) + (self.op == "reduce")

    def __add__(self, other: "Value | float") -> "Value":
        return _pointwise("add", self, other)

    def __sub__(self, other: "Value | float") -> "Value":
        return _pointwise("sub", self, other)

    def __mul__(self, other: "Value | float") -> "Value":
        return _pointwise("mul", self, other)

    def rsqrt(self) -> "Value":
        return _pointwise("rsqrt", self)

    def reduce(self, reducer: Reducer, axis_set: int = 0) -> tuple["Value", ...]:
        """The reducer's final state. The axes of each set are given when the fusion meets its tensors."""
        node = Value("reduce", (self,), Reduction(reducer, axis_set))
        return tuple(Value("state", (node,), position) for position in range(len(reducer.state)))

    def sum(self, axis_set: int = 0) -> "Value":
        return self.reduce(SUM, axis_set)[0]

    def moments(self) -> tuple["Value", "Value"]:
        """The mean, and the sum of squared deviations from it."""
        _, mean, squares = self.reduce(WELFORD)
        return mean, squares


@dataclass(frozen=True)
class Reduction:
    reducer: Reducer
    axis_set: int


def tensor(name: str) -> Value:
    return Value("input", detail=name)


def scalar(name: str) -> Value:
    """A number that is passed at launch."""
    return Value("scalar", detail=name)


def _pointwise(op: str, *args: Value | float) -> Value:
    return Value(
        op, tuple(arg if isinstance(arg, Value) else Value("constant", (), float(arg)) for arg in args)
    )


def walk(roots: Iterable[Value], through_reductions: bool = True) -> Iterator[Value]:
    """Each value that `roots` need, once, after its arguments."""
    seen: set[Value] = set()

    def visit(value: Value) -> Iterator[Value]:
        if value not in seen:
            seen.add(value)
            if through_reductions or value.op != "state":
                for arg in value.args:
                    yield from visit(arg)
            yield value

    for root in roots:
        yield from visit(root)


class Fusion:
    """Named outputs. One that has an input's name updates that tensor in place."""

    def __init__(self, name: str, **outputs: Value) -> None:
        self.name, self.outputs = name, outputs
        self.values = list(walk(outputs.values()))
        self.inputs = self._names("input")
        self.scalars = self._names("scalar")
        reductions = [value for value in self.values if value.op == "reduce"]
        depth = max((value.stage for value in reductions), default=0)
        # The reductions of one stage run side by side, and share one exchange between blocks.
        self.stages = [[value for value in reductions if value.stage == n + 1] for n in range(depth)]
        self.axis_sets = {value.detail.axis_set for value in reductions}
        self.accumulators = tuple(sum(len(v.detail.reducer.state) for v in stage) for stage in self.stages)

    def _names(self, op: str) -> list[str]:
        return list(dict.fromkeys(value.detail for value in self.values if value.op == op))
