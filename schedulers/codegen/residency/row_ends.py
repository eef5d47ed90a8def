"""The two ends of peeled rows: one small tile in registers, with a running state of its own."""

from collections.abc import Sequence

from heuristics import Operand
from schedulers.codegen.addressing.peeled import PeeledRows
from schedulers.codegen.addressing.tiles import Steps, Tile
from schedulers.codegen.maths.state import StageState
from schedulers.codegen.passes import Passes
from schedulers.codegen.residency.batch import Batch
from schedulers.codegen.residency.residence import Residence, Turn

ENDS = "_ends"  # the suffix of its variables, whose shape is not the other tiles'


class RowEnds(Residence):
    turn = Turn.LOOSE

    def __init__(self, passes: Passes, earlier: Sequence[Residence], rows: PeeledRows) -> None:
        super().__init__(passes, earlier)
        self._rows, self._batch = rows, _Ends(passes, rows)
        # Only a row's first block has them. With no reduction to join, the others skip their instructions.
        self._in_a_branch = not passes.states and rows.grid.splits > 1

    def load_early(self) -> None:
        """First of all, and once for every pass: a wait for them would hold up the whole block."""
        if not self._in_a_branch:
            self._load()
            return
        # The compiler loads each row's values anew for this tile's layout, which must be in the branch too.
        expressions = self.passes.expressions
        with self.code.when("split == 0"), self.code.scope("_again"), expressions.anew():
            expressions.work_out_per_result(self.passes.roots[0], 0)
            self._load()
            self._use(0)

    def begin_reduction(self, state: StageState) -> None:
        state.start(self._rows.ends_shape, ENDS)

    def reduce(self, state: StageState) -> None:
        with self.phases.during(state.index):
            self._use(state.index)

    def end_reduction(self, state: StageState) -> None:
        state.reduce(ENDS, 1, into=ENDS)
        state.absorb("", ENDS)

    def finish(self) -> None:
        if not self._in_a_branch:
            self._use(self.passes.last)

    def _load(self) -> None:
        with self.code.scope(ENDS):
            self._batch.load_first([self._batch.fetch(value) for value in self.passes.all_fetched()])

    def _use(self, number: int) -> None:
        values = self.passes.fetched(self.passes.roots[number])
        if self.passes.outputs(number):
            self.code.barrier("several threads load each end, and an output may lie over its input")
        with self.code.scope(ENDS):
            self._batch.use(number, [self._batch.fetch(value) for value in values])


class _Ends(Batch):
    def __init__(self, passes: Passes, rows: PeeledRows) -> None:
        super().__init__(passes, "ends", Steps(1, "0"), eviction="")
        self._rows = rows

    def locate(self, number: str, operands: Sequence[Operand]) -> Tile:
        return self._rows.locate_ends(operands)

    def is_packed(self, dtype: str) -> bool:
        return False

    def accumulate(self, number: int, tile: Tile) -> None:
        if number < self.passes.last:  # peeled rows have no second sums
            state = self.passes.states[number]
            self.passes.update(state, tile, seen="0", suffix=ENDS, vector=1)
            for counter in state.counters:
                self.code.assign(counter + ENDS, f"{tile.mask}.to({state.dtype(counter)})")
