"""The order of a kernel's parts: the passes of a fusion, with an exchange after each reduction."""

from collections.abc import Sequence

from schedulers.codegen.choices import Choices
from schedulers.codegen.kernel_ir import Function, Statement
from schedulers.codegen.maths.expressions import Expressions
from schedulers.codegen.maths.state import StageState
from schedulers.codegen.outputs.results import Results
from schedulers.codegen.outputs.second_sums import SumsAcross, SumsAlong, store_factored
from schedulers.codegen.passes import Passes
from schedulers.codegen.residency.residence import Residence
from schedulers.codegen.signature import Size
from schedulers.ir.factoring import factored_form
from schedulers.ir.fusion import Fusion, summand
from schedulers.ir.types import Types


class Kernel:
    """Calls each of the choices at its moment. It knows them only by what they have in common."""

    def __init__(self, fusion: Fusion, dtypes: dict[str, str], choices: Choices) -> None:
        """`fusion` is the main part of a `Split`, and `dtypes` has the type of each tensor and buffer."""
        self._addressing, self._columns = choices.addressing, choices.columns
        self._prefetch, self._exchange = choices.prefetch, choices.exchange
        self._code, self._grid = self._addressing.code, self._addressing.grid
        self._phases, self._last_flag = self._exchange.phases, choices.last_flag
        geometry = self._addressing.geometry
        problem, free = geometry.problem, list[str]()
        if fusion.summed and not problem.sums_across:
            fusion, free = factored_form(fusion, Types(fusion, dtypes), {o.name for o in problem.tiled})
        self.fusion = fusion
        self._expressions = Expressions(fusion, Types(fusion, dtypes), self._addressing, geometry.keep_tile)
        self._factored = {name: fusion.outputs[name] for name in free}
        summed = {name: fusion.outputs[name] for name in fusion.summed if name not in free}
        self._sums = (SumsAcross if summed and problem.sums_across else SumsAlong)(self._expressions, summed)
        self._results = Results(self._expressions, self._columns, dtypes)
        self._passes = Passes(self._expressions, self._sums, self._phases, choices.traffic)
        self._residences: list[Residence] = []
        for make in choices.residences:
            self._residences.append(make(self._passes, tuple(self._residences)))
        self._loads = self._passes.all_fetched([value for each in self._residences for value in each.kept])
        # What each phase computes: its pass, and at last the outputs that have one value for each result.
        self._roots = [list(roots) for roots in self._passes.roots]
        self._roots[-1] += self._results.in_columns.values()
        self._roots[0] += [summand(total).args[1] for total in self._factored.values()]
        self._roots[0] += [
            factor for stage in fusion.stages[:1] for node in stage for factor in node.args[1:]
        ]

    def sizes(self) -> dict[str, Size]:
        sizes = {} if self._last_flag is None else {"last_flag": Size(self._last_flag)}
        sizes |= self._addressing.extents() | self._prefetch.sizes() | self._addressing.layout_sizes()
        return sizes | self._exchange.sizes | self._columns.sizes()

    def merge_functions(self) -> list[Function]:
        return [state.merge_function() for state in self._passes.states]

    def body(self, overlapped: bool, finishing: Sequence[str]) -> list[Statement]:
        """The last block to end makes the calls in `finishing`."""
        code = self._code
        if overlapped:
            code.do("await_predecessor()")
        self._block(alone=False)
        if finishing:
            with self._phases.during(self._passes.last):
                code.heading("The last block to end adds up the partial sums.")
                leader = "(tl.program_id(0) == 0) & (tl.program_id(1) == 0)"
                with code.when(f"arrives_last(flags + last_flag, groups * splits, {leader})"):
                    for call in finishing:
                        code.do(call)
        return code.body

    def body_for_one_block(self) -> list[Statement]:
        """For a block that does all the work, inside another kernel."""
        self._block(alone=True)
        return self._code.body

    def _block(self, alone: bool) -> None:
        # With no reduction, it applies what an earlier kernel found, whose last tiles are still in L2.
        self._grid.locate_block(alone, backwards=not (self._passes.states or self.fusion.summed))
        self._exchange.begin_block()
        self._sums.begin_block()
        for residence in self._residences:
            residence.begin_block()
        if self._prefetch.uses_shared_memory or any(each.uses_shared_memory for each in self._residences):
            self._code.do("declare_shared_memory(tiles < 0)")
        self._prefetch.begin_block()
        with self._grid.entrances(self._prefetch.entrance_stages):
            self._entrance()
        with self._phases.during(self._passes.last):
            self._sums.end_block()
            self._exchange.end_block()

    def _entrance(self) -> None:
        self._begin_tile()
        for state in self._passes.states:
            self._reduce(state)
            if elected := self._exchange.elect(state):
                self._finish_for_team(state, elected)
                return
            self._wait_and_gather(state)
        self._code.heading("Outputs.")
        for residence in () if self._passes.states else self._residences:
            residence.skip_reductions()
        with self._phases.during(self._passes.last):
            self._last_pass()

    def _begin_tile(self) -> None:
        self._prefetch.enter(self._passes.operands(self._loads))
        self._addressing.locate_results(self._grid.index("tile"))
        for residence in self._residences:
            residence.begin_tile()
        self._prefetch.begin_tile()
        if self._passes.states:
            self._columns.locate()
        # A gather that is loaded ahead needs its index before any pass.
        self._expressions.work_out_per_result((index for v in self._loads for index in v.args), 0)
        for residence in self._residences:
            residence.load_early()

    def _reduce(self, state: StageState) -> None:
        stage = state.index
        self._code.heading(f"Reduction {stage + 1}: each lane by itself, then the lanes of the block.")
        if stage:
            with self._phases.since(stage):
                self._expressions.work_out_per_result(self._roots[stage], stage)
        else:
            self._expressions.work_out_per_result(self._roots[0], 0)
            if self._exchange.skips_l2:  # with no long wait ahead, small loads hide behind the first tiles
                self._load_for(self._passes.last)
        with self._phases.during(stage):
            self._passes.start_lanes(state)
            # Backwards, so that a barrier for the streamed tiles comes right before the first reads.
            for residence in reversed(self._residences):
                residence.begin_reduction(state)
        for residence in self._residences:
            residence.reduce(state)
        with self._phases.during(stage):
            self._passes.merge_lanes(state)
            for residence in self._residences:
                residence.end_reduction(state)
            if self._factored and not stage:
                store_factored(self._expressions, self._factored, state)
            self._columns.to_partials(state)
            self._exchange.publish(state)

    def _load_for(self, number: int) -> None:
        """The values for each result that pass `number` needs, as far as they follow from no reduction."""
        self._expressions.work_out_per_result(self._roots[number], 0)
        self._results.work_out_groups(0)

    def _wait_and_gather(self, state: StageState) -> None:
        if self._exchange.waits:
            self._code.heading("Exchange: wait for the other blocks, and merge everyone's partial results.")
            self._load_for(state.index + 1)  # these small loads hide behind the wait
            self._exchange.wait(state)
        with self._phases.since(state.index + 1):
            self._exchange.gather(state)
            self._columns.to_columns(state)

    def _finish_for_team(self, state: StageState, elected: str) -> None:
        self._code.heading("Exchange: the last block to arrive merges everyone's partial results.")
        with self._code.when(elected), self._columns.each_tile_of_team(self._expressions.forget):
            self._exchange.gather(state)
            self._expressions.work_out_per_result(self._roots[-1], 1)
            self._results.store("in_range")

    def _last_pass(self) -> None:
        last = self._passes.last
        self._expressions.work_out_per_result(self._roots[last], last)
        self._sums.begin_tile()
        if self._passes.roots[last]:
            for residence in sorted(self._residences, key=lambda residence: residence.turn):
                residence.finish()
        self._sums.end_tile()
        self._prefetch.end_tile()
        self._results.work_out_groups(last)
        # Last, and in few blocks: each of these stores may take a trip through shared memory.
        shared = self._exchange.waits or self._grid.splits * self._columns.fold > 1
        with self._code.when("(split == 0) & (first_column < keep_size)" if shared else None):
            self._results.store(self._columns.stored)
