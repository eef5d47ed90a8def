"""Tiles that stay in global memory, so that each pass reads them again."""

from collections.abc import Collection, Sequence

from schedulers.codegen.addressing.tiles import Steps
from schedulers.codegen.maths.state import StageState
from schedulers.codegen.passes import Passes
from schedulers.codegen.residency.batch import LAST_USE, Batch, Fetch
from schedulers.codegen.residency.residence import Residence, Turn
from schedulers.ir.value import Value


class Streamed(Residence):
    """The first pass also streams the steps of the earlier residences, and offers them each tile to keep.

    Those come first, so that the tiles which must be read again are the newest in L2. Later passes may read
    back an output of the first, in place of the inputs that it was made of.
    """

    turn, part = Turn.IN_L2, "streamed"

    def __init__(self, passes: Passes, earlier: Sequence[Residence], length: int, stages: int) -> None:
        """A batch has `length` tiles, and Triton keeps the loads of `stages` batches in flight."""
        super().__init__(passes, earlier)
        self._length, self._stages = length, stages
        operands = passes.expressions.operands
        self._read_back = {value: operands[name] for value, name in passes.liveness.read_back().items()}
        read_again = {*self._read_back, *passes.fetched(passes.later_roots, self._read_back)}
        self._replaced = set(passes.all_fetched()) - read_again if self._read_back else set()

    def begin_reduction(self, state: StageState) -> None:
        self._await_read_back(state.index)

    def reduce(self, state: StageState) -> None:
        with self.phases.during(state.index):
            if not state.index:
                first = _Forwards(self.passes, self._steps("(step + {})"), self._replaced, self.earlier)
                self._loop(first, 0, f"{self.skipped}streamed")
            elif self.passes.traffic.reads_twice:
                later = _Forwards(self.passes, self._steps(f"({self.skipped}step + {{}})"), self._replaced)
                self._loop(later, state.index)

    def finish(self) -> None:
        """Backwards, since the latest tiles are likeliest to be still in L2."""
        if self.passes.traffic.reads_twice:
            self._await_read_back(self.passes.last)
            self.code.let(last_step=f"(streamed + {self._length - 1}) // {self._length} * {self._length} - 1")
            steps = self._steps(f"({self.skipped}last_step - step - {{}})")
            self._loop(Batch(self.passes, "tiles", steps), self.passes.last)

    def _steps(self, step: str) -> Steps:
        return Steps(self._length, step, self.part)

    def _loop(self, batch: Batch, number: int, count: str = "streamed") -> None:
        roots, back = self.passes.roots[number], self._read_back if number else {}
        fetches = [batch.fetch(v, back[v]) for v in self.passes.liveness.needed(roots, back) if v in back]
        fetches += map(batch.fetch, self.passes.fetched(roots, back))
        batch.loop(number, fetches, count, self._stages)

    def _await_read_back(self, number: int) -> None:
        if number and self._read_back and self.passes.traffic.reads_twice:
            self.code.barrier("another thread may have written what this one reads back")


class _Forwards(Batch):
    """For a pass that is not the last. Only the inputs that an output has `replaced` can leave the L2."""

    def __init__(
        self,
        passes: Passes,
        steps: Steps,
        replaced: Collection[Value],
        keepers: Sequence[Residence] = (),
    ) -> None:
        super().__init__(passes, "tiles", steps)
        self._replaced, self._keepers = replaced, keepers

    def policy(self, fetch: Fetch) -> str:
        return LAST_USE if fetch.value in self._replaced and not self.is_broadcast(fetch.operand) else ""

    def load_ahead(self, fetches: Sequence[Fetch]) -> None:
        """Tile `u` has arrived by then, so this is also where it is offered."""
        super().load_ahead(fetches)
        for keeper in self._keepers:
            for fetch in fetches:
                keeper.keep(fetch.operand, f"{self.tuple_of(fetch.value)}[u]", self.steps.at("u"))
