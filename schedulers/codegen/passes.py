"""What each pass over the data needs and does, wherever its tiles are."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from heuristics import Operand
from schedulers.codegen.addressing.tiles import Steps, Tile
from schedulers.codegen.maths.expressions import Expressions
from schedulers.codegen.maths.state import StageState
from schedulers.codegen.outputs.second_sums import SumsAlong
from schedulers.codegen.phases import Phases
from schedulers.ir.value import Value


class Traffic(NamedTuple):
    """What all of a block's residences must know of each other's loads."""

    reads_twice: bool
    """Whether later passes read some tiles from memory."""
    in_flight: Callable[[int], int]
    """Of so many tiles, how many have room in registers for all their inputs."""
    late_tiles: int
    """Tiles of the late inputs that are in flight together."""
    starts_together: bool
    """Whether the assembler must be made to start all of a batch's loads before it uses one."""


class Passes:
    """Pass n feeds `states[n]`, and the last one feeds the second sums. Each writes its own outputs.

    During a pass, each lane of the tile has a running state of its own, whose variables end in `_lanes`.
    """

    def __init__(self, expressions: Expressions, sums: SumsAlong, phases: Phases, traffic: Traffic) -> None:
        self.expressions, self.sums, self.phases, self.traffic = expressions, sums, phases, traffic
        self.addressing, self.code = expressions.addressing, expressions.code
        self.liveness = expressions.liveness
        self.states, self.last = expressions.states, len(expressions.states)
        self.roots = [*self.liveness.roots[:-1], [*self.liveness.stored[-1].values(), *sums.terms]]
        """What each pass works out for every element."""
        self.later_roots = [root for roots in self.roots[1:] for root in roots]

    def is_fetchable(self, value: Value) -> bool:
        """Whether it is read from an address that is known with no other load and no reduction."""
        operand = self.expressions.operand(value)
        if operand is None or operand.virtual or value.stage:
            return False
        return not self.liveness.waits_for_a_load(value)

    def fetched(self, roots: Iterable[Value], known: Collection[Value] = ()) -> list[Value]:
        """What can be loaded ahead for `roots`, beside the values that are `known`."""
        return [v for v in self.liveness.needed(roots, known) if v not in known and self.is_fetchable(v)]

    def all_fetched(self, kept: Collection[Value] = ()) -> list[Value]:
        """The same for all passes, where the first leaves some values `kept` for the others."""
        return list(dict.fromkeys([*self.fetched(self.roots[0]), *self.fetched(self.later_roots, kept)]))

    def operands(self, values: Iterable[Value]) -> list[Operand]:
        """Those that the values read."""
        return list(filter(None, map(self.expressions.operand, values)))

    def outputs(self, number: int) -> dict[Operand, Value]:
        return {
            self.expressions.operands[name]: value for name, value in self.liveness.stored[number].items()
        }

    def start_lanes(self, state: StageState) -> None:
        height, width = self.addressing.shape
        state.start((height, width // self._lane_vector(state)), "_lanes")

    def accumulate(self, number: int, steps: Steps, tile: Tile) -> None:
        """Takes in tile number `u` of `steps`, whose values have been worked out."""
        if number == self.last:
            self.sums.add(steps, tile.mask)
            return
        # Steps are taken in order and only the last can be masked, so the step is the count so far.
        state = self.states[number]
        self.update(state, tile, steps.at("u"), "_lanes", self._lane_vector(state))

    def update(self, state: StageState, tile: Tile, seen: str, suffix: str, vector: int) -> None:
        expressions = self.expressions
        for node in state.reductions:
            taken = zip(node.args, expressions.types.arguments[node], strict=False)
            arguments = [expressions.in_tile(arg, dtype) for arg, dtype in taken]
            arguments += [expressions.in_tile(node.args[-1])] if node.detail.reducer.index else []
            state.update(node, arguments, tile.mask, seen, suffix, vector)

    def merge_lanes(self, state: StageState) -> None:
        """Leaves a state for each column."""
        addressing = self.addressing
        for counter in state.counters:
            self.code.let(taken=addressing.count_elements())
            self.code.assign(f"{counter}_lanes", f"taken.to({state.dtype(counter)})")
        if not addressing.inner and (lanes := addressing.column_lanes):
            state.reduce_rows("_lanes", lanes)
        else:
            state.reduce("_lanes", addressing.reduce_axis)

    def _lane_vector(self, state: StageState) -> int:
        """The elements that share one lane of the running state."""
        return self.addressing.vector if self.addressing.inner and state.gains_by_vector else 1
