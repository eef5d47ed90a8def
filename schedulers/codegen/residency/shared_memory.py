"""Tiles that the first pass leaves in shared memory as they stream past."""

from collections.abc import Sequence

from heuristics import Operand
from heuristics.model.resources import LATE_TILES
from schedulers.codegen.addressing.slots import Slots
from schedulers.codegen.addressing.tiles import Steps, Tile
from schedulers.codegen.maths.state import StageState
from schedulers.codegen.passes import Passes
from schedulers.codegen.residency.batch import Batch, Fetch
from schedulers.codegen.residency.residence import Residence, Turn


class InSharedMemory(Residence):
    """A block's first steps. It keeps the large inputs of the first pass, and reads any others again."""

    turn, part, uses_shared_memory = Turn.ON_CHIP, "shared", True

    def __init__(self, passes: Passes, earlier: Sequence[Residence], count: int, length: int) -> None:
        """It has `count` tiles. The last pass keeps the other inputs of `length` of them in flight."""
        super().__init__(passes, earlier)
        self.addressing.add_part("shared", 0, count)
        first = passes.operands(passes.fetched(passes.roots[0]))
        operands = [operand for operand in self.addressing.problem.large_inputs if operand in first]
        self._slots, self._length = Slots(self.addressing, operands, "shared"), length

    def begin_tile(self) -> None:
        if self.addressing.grid.reentrant:
            self.code.barrier("the last entrance has read its tiles")
        if self.phases.per_stage:
            with self.phases.after_first_launch():  # only in the interpreter, where the first pass has ended
                self._slots.start_copies("tile")
                self.code.do("await_copies()")

    def keep(self, operand: Operand, source: str, step: str) -> None:
        if operand in self._slots.operands:
            self._slots.keep(operand, source, step)

    def reduce(self, state: StageState) -> None:
        if state.index:
            with self.phases.during(state.index):
                self._use(state.index, LATE_TILES)

    def finish(self) -> None:
        self._use(self.passes.last, self._length)

    def _use(self, number: int, length: int) -> None:
        self.code.barrier("another thread may have filled the slots that this one reads")
        values = self.passes.fetched(self.passes.roots[number])
        in_slots = [self.passes.expressions.operand(value) in self._slots.operands for value in values]
        # Shared memory answers at once. Only other inputs need several loads in flight.
        steps = Steps(1 if all(in_slots) else length, "(step + {})", self.part)
        batch = _FromSlots(self.passes, steps, self._slots)
        fetches = [batch.fetch(value, at_once=here) for value, here in zip(values, in_slots, strict=True)]
        batch.loop(number, fetches, "shared")


class _FromSlots(Batch):
    def __init__(self, passes: Passes, steps: Steps, slots: Slots) -> None:
        super().__init__(passes, "shared", steps)
        self._slots = slots

    def read(self, fetch: Fetch, number: str, tile: Tile) -> str:
        if fetch.operand not in self._slots.operands:
            return super().read(fetch, number, tile)
        slot = "step" if self.steps.length == 1 else f"tl.minimum(step + {number}, shared - 1)"
        return self._slots.read(fetch.operand, slot, tile)
