"""What each pass over the data computes, and what later passes need of the first."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from math import inf

from heuristics.problem.body import Body
from heuristics.problem.operand import ANY_ITEMSIZE, INDEX, Operand
from schedulers.ir.fusion import Fusion, reduced_by, summand
from schedulers.ir.graph import operand_of, varying, walk
from schedulers.ir.pointwise import POINTWISE
from schedulers.ir.reducers import VARIANCES
from schedulers.ir.types import Types
from schedulers.ir.value import Value

# Working out a random number again takes about as long as reading this many bytes.
RANDOM_BYTES = 4


class Liveness:
    """Pass n runs the reductions of stage n + 1, and the last pass runs none.

    A value is tiled if it varies along the reduction. The others are worked out once for each result.
    """

    def __init__(
        self, fusion: Fusion, types: Types, tiled: Collection[Operand], full_size: Collection[Operand]
    ) -> None:
        self.fusion, self.types = fusion, types
        self._operands = {operand.name: operand for operand in tiled}
        self.tiled = varying(fusion.values, {name for name in self._operands if name in fusion.inputs})
        depth = len(fusion.stages)
        self.stored: list[dict[str, Value]] = [{} for _ in range(depth + 1)]
        """The full-size outputs that each pass writes."""
        for name, value in fusion.outputs.items():
            if name in self._operands:
                self.stored[value.stage if self._operands[name].early else depth][name] = value
        self.roots = [[arg for node in stage for arg in reduced_by(node)] for stage in fusion.stages] + [[]]
        """What each pass works out for every element."""
        for roots, stored, stage in zip(self.roots, self.stored, [*fusion.stages, []], strict=True):
            roots += [*(node.args[1] for node in stage if node.detail.reducer.index), *stored.values()]
        self.roots[-1] += [summand(total) for total in fusion.second_sums if summand(total) in self.tiled]
        self._first = self.needed(self.roots[0] if depth else ())
        self._later = self.needed(root for roots in self.roots[1:] for root in roots)
        large = {operand.name for operand in full_size if not operand.late}
        gathered = [value for value in self._first if value.op == "load"]
        # What later passes read from memory, and the first pass can load for them.
        self._inputs = [
            value
            for value in self._later
            if value in gathered or (operand_of(value) in large and not self.waits_for_a_load(value))
        ]

    def waits_for_a_load(self, value: Value) -> bool:
        """Whether it is a gather whose index must itself be loaded for each element."""
        names = filter(None, map(operand_of, self.needed(value.args)))
        return any(not name.startswith(INDEX) for name in names)

    def needed(self, roots: Iterable[Value], leaves: Collection[Value] = ()) -> list[Value]:
        """The tiled values that a pass works out, each after its arguments."""
        return [value for value in walk(roots, False, leaves) if value in self.tiled]

    def itemsize(self, value: Value) -> int:
        """In a register. A bool that the kernel works out has one to itself."""
        dtype = self.types.stored[value]
        return ANY_ITEMSIZE[dtype] if operand_of(value) or self.types.held(value) != "bool" else 4

    def kept(self) -> list[Value]:
        """The fewest bytes of an element that later passes can start from, when it stays in registers."""
        return self._cheapest({value: self.itemsize(value) for value in (*self._first, *self._inputs)})

    def read_back(self) -> dict[Value, str]:
        """Outputs of the first pass that later ones had better read than work out again from its inputs."""
        outputs = {v: n for n, v in self.stored[0].items() if self._holds_exactly(self._operands[n], v)}
        costs = {value: RANDOM_BYTES for value in self._first if value.op == "random"}
        costs |= {value: self._operands[name].itemsize for value, name in outputs.items()}
        costs |= {value: self.itemsize(value) for value in self._inputs}
        return {v: outputs[v] for v in self._cheapest(costs) if v in outputs and v not in self._inputs}

    def _holds_exactly(self, output: Operand, value: Value) -> bool:
        return output.dtype in (self.types.stored[value], self.types.held(value))

    def _cheapest(self, costs: Mapping[Value, int]) -> list[Value]:
        early = [value for value in self._later if value.stage == 0]
        sources = [v for v in early if v in self._inputs or (v.op == "random" and v in self._first)]
        wanted = {arg for value in self._later if value.stage for arg in value.args}
        wanted.update(root for roots in self.roots[1:] for root in roots)
        # Of two choices with as many bytes, the one with fewer values wins.
        weights = {value: len(early) * costs.get(value, inf) + 1 for value in early}
        return _minimum_cut(weights, sources, wanted)

    def body(self) -> Body:
        each_pass = [self.needed(roots) for roots in self.roots]
        reductions = [node for stage in self.fusion.stages for node in stage]
        kept = self.kept()
        repeated = [value for roots in self.roots[1:] for value in self.needed(roots, kept)]
        instructions = sum(_instructions(value) for value in each_pass[0])
        instructions += sum(_instructions(value) for value in repeated if value not in kept)
        held = [v for v in dict.fromkeys(repeated) if v in kept or self._is_held_input(v)]
        loaded = [v for v in dict.fromkeys((*self._first, *self._later)) if self._is_held_input(v)]
        states = [*(sum(n.detail.reducer.uncounted for n in stage) for stage in self.fusion.stages), 0]
        state_types = (self.types.arguments[node][0] for node in reductions)
        gathers = [v for v in dict.fromkeys((*self._first, *self._later)) if v.op == "load"]
        tables = {operand_of(value): self.itemsize(value) for value in gathers}
        return Body(
            instructions=instructions + sum(node.detail.reducer.instructions for node in reductions),
            kept_itemsizes=tuple(map(self.itemsize, held)) if held and set(held) != set(loaded) else None,
            row_values=max(n + self._row_values(values) for n, values in zip(states, each_pass, strict=True)),
            variance=any(node.detail.reducer in VARIANCES for node in reductions),
            state_itemsize=max(map(ANY_ITEMSIZE.__getitem__, state_types), default=4),
            regathered_bytes=sum(map(self.itemsize, gathers)) - sum(tables.values()),
        )

    def _is_held_input(self, value: Value) -> bool:
        name = operand_of(value) or INDEX
        return not name.startswith(INDEX) and not (name in self._operands and self._operands[name].late)

    def _row_values(self, values: Iterable[Value]) -> int:
        """Those that differ from one result to the next. Plain numbers take no register of a lane."""
        used = {arg for value in values for arg in value.args if arg not in self.tiled}
        return sum(any(v.op in ("input", "load", "state") for v in walk([arg], False)) for arg in used)


def _instructions(value: Value) -> int:
    return POINTWISE[value.op].instructions if value.op in POINTWISE else int(value.op == "cast")


def _minimum_cut(
    weights: Mapping[Value, float], sources: Iterable[Value], sinks: Collection[Value]
) -> list[Value]:
    """The lightest values through which every path from a source to a sink goes, nearest to the sources.

    It pushes flow along shortest paths until none is left. A value is an edge from its entry to its exit.
    """
    room: dict[object, dict[object, float]] = defaultdict(dict)
    room["source"] = {(value, "entry"): inf for value in sources}
    for value, weight in weights.items():
        room[value, "entry"][value, "exit"] = weight
        for arg in () if (value, "entry") in room["source"] else value.args:
            room[arg, "exit"][value, "entry"] = inf
        if value in sinks:
            room[value, "exit"]["sink"] = inf
    while True:
        came_from: dict[object, object] = {"source": None}
        queue: deque[object] = deque(["source"])
        while queue:
            here = queue.popleft()
            for there in [there for there, left in room[here].items() if left and there not in came_from]:
                came_from[there] = here
                queue.append(there)
        if "sink" not in came_from:
            return [v for v in weights if (v, "entry") in came_from and (v, "exit") not in came_from]
        path = []
        end: object = "sink"
        while end != "source":
            path.append((came_from[end], end))
            end = came_from[end]
        flow = min(room[start][end] for start, end in path)
        for start, end in path:
            room[start][end] -= flow
            room[end][start] = room[end].get(start, 0) + flow
