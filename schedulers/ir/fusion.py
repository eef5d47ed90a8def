"""A fusion: named outputs, and what follows from their graph alone."""

from schedulers.ir.graph import operand_of, walk
from schedulers.ir.reducers import Reducer
from schedulers.ir.value import SUM_HINT, Value, checked_name


class Fusion:
    """Named outputs, made from `tensor` and `scalar`. One with an input's name updates it in place."""

    def __init__(self, name: str, /, **outputs: Value) -> None:
        self.name, self.outputs = checked_name(name), outputs
        if not outputs:
            raise ValueError(f"{name} has no outputs: give them as keywords")
        for output, value in outputs.items():
            if not isinstance(value, Value):
                raise TypeError(f"the output {output} must be a Value, not {type(value).__name__}")
            checked_name(output)
        self.values = list(walk(outputs.values()))
        self.inputs = list(dict.fromkeys(filter(None, map(operand_of, self.values))))
        self.integers = [value.detail for value in self.values if value.op == "integer"]
        self.scalars = [value.detail for value in self.values if value.op in ("scalar", "integer")]
        if both := set(self.scalars) & {*self.inputs, *outputs}:
            raise ValueError(f"{min(both)} names both a scalar and a tensor")
        if len(set(self.scalars)) < len(self.scalars):
            raise ValueError(f"a scalar of {name} is both a float and an integer")
        # A second sum is one over a set of axes other than `dims`, and a maximum counts as one. These are
        # the outputs that are made of such sums, each with its sums.
        self.second_sums = [value for value in self.values if is_second_sum(value)]
        self.summed = {
            output: sums
            for output, value in (outputs.items() if self.second_sums else ())
            if (sums := [v for v in walk([value], through_reductions=False) if is_second_sum(v)])
        }
        reductions = [v for v in self.values if v.op == "reduce" and v.detail.axis_set == 0]
        depth = max((value.stage for value in reductions), default=0)
        # The reductions of one stage run side by side, and share one exchange between blocks.
        self.stages = [[value for value in reductions if value.stage == n + 1] for n in range(depth)]
        self.accumulators = tuple(sum(len(v.detail.reducer.state) for v in stage) for stage in self.stages)
        reduced = {operand_of(value) for value in walk(reductions)}
        self.late = {name for name in self.inputs if reductions and name not in {*reduced, *outputs}}

    def __repr__(self) -> str:
        given = (name for name in (*self.inputs, *self.scalars) if not name.startswith("_"))
        return f"<Fusion {self.name}({', '.join(given)}) -> {', '.join(self.outputs)}>"

    def obstacle(self) -> str | None:
        """Why no schedule can run this graph, whatever its tensors."""
        if not self.second_sums:
            return None
        reduced = walk(value.args[0] for value in self.values if value.op == "reduce")
        beside = walk((self.outputs[name] for name in self.summed), through_reductions=False)
        if any(map(is_second_sum, reduced)) or any(map(_needs_a_block, beside)):
            return (
                "a sum over a second set of axes can only be an output, alone or in arithmetic with "
                f"numbers and other such sums: no block has all of it. {SUM_HINT}"
            )
        for name, sums in self.summed.items():
            if len(set(map(axis_set, sums))) > 1:
                return f"{name} combines sums over different sets of axes"
            if name in self.inputs:
                return f"{name} is a sum over a second set of axes, which cannot be updated in place"
        return None


def is_second_sum(value: Value) -> bool:
    return value.op == "state" and axis_set(value) > 0


def axis_set(state: Value) -> int:
    number: int = state.args[0].detail.axis_set
    return number


def reducer_of(state: Value) -> Reducer:
    reducer: Reducer = state.args[0].detail.reducer
    return reducer


def summand(total: Value) -> Value:
    """What a sum adds up."""
    return total.args[0].args[0]


def reduced_by(reduction: Value) -> tuple[Value, ...]:
    """The values that it takes of each element."""
    return reduction.args[: reduction.detail.reducer.inputs]


def _needs_a_block(value: Value) -> bool:
    return value.op in ("input", "load", "gather", "roll") or (value.op == "state" and not axis_set(value))
