"""A fusion: named outputs, and what follows from their graph alone."""

from schedulers.ir.value import Value, checked_name, is_index, walk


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
        self.inputs = self._names("input")
        self.scalars = self._names("scalar")
        if both := set(self.scalars) & {*self.inputs, *outputs}:
            raise ValueError(f"{min(both)} names both a scalar and a tensor")
        # The outputs that are sums over the second set of axes, and what each adds up.
        self.summed = {n: v.args[0].args[0] for n, v in outputs.items() if _in_second_set(v)}
        reductions = [v for v in self.values if v.op == "reduce" and v.detail.axis_set == 0]
        depth = max((value.stage for value in reductions), default=0)
        # The reductions of one stage run side by side, and share one exchange between blocks.
        self.stages = [[value for value in reductions if value.stage == n + 1] for n in range(depth)]
        self.accumulators = tuple(sum(len(v.detail.reducer.state) for v in stage) for stage in self.stages)
        reduced = {value.detail for value in walk(reductions) if value.op == "input"}
        self.late = {name for name in self.inputs if reductions and name not in {*reduced, *outputs}}

    def __repr__(self) -> str:
        given = (name for name in (*self.inputs, *self.scalars) if not name.startswith("_"))
        return f"<Fusion {self.name}({', '.join(given)}) -> {', '.join(self.outputs)}>"

    def _names(self, op: str) -> list[str]:
        return list(dict.fromkeys(value.detail for value in self.values if value.op == op))

    def obstacle(self) -> str | None:
        """Why no schedule can run this graph, whatever its tensors."""
        used = {arg for value in self.values for arg in value.args}
        if any(map(_in_second_set, used)):
            return "a sum over the second set of axes can only be an output: no block has all of it"
        if any(map(is_index, used)):
            return "an index can only be an output: arithmetic is in floating point, which would round it"
        if in_place := set(self.summed) & set(self.inputs):
            return f"{min(in_place)} is a sum over the second set of axes, which cannot be updated in place"
        return None


def _in_second_set(value: Value) -> bool:
    return value.op == "state" and value.args[0].detail.axis_set == 1
