"""A whole kernel: the passes of a fusion in order, with an exchange after each reduction."""

from heuristics.model.resources import loads_ahead, prefetches, triton_pipelines
from schedulers.codegen.exchanges.counted import CountedExchange
from schedulers.codegen.exchanges.exchange import Exchange
from schedulers.codegen.expressions import Expressions
from schedulers.codegen.indexing import Indexing
from schedulers.codegen.passes import Passes
from schedulers.codegen.results import Results
from schedulers.codegen.state import StageState
from schedulers.codegen.summed import SumsAcross, SumsAlong, store_factored
from schedulers.codegen.writer import Writer
from schedulers.ir.factoring import factored_form
from schedulers.ir.fusion import Fusion, summand
from schedulers.ir.types import Types


class KernelWriter:
    """A kernel that waits for other blocks is written as phases, of which a launch runs FIRST to LAST.

    So one source serves a cooperative launch, and a launch for each phase.
    """

    def __init__(
        self, fusion: Fusion, dtypes: dict[str, str], indexing: Indexing, exchange: Exchange
    ) -> None:
        """`fusion` is the main part of a `Split`, and `dtypes` has the type of each tensor and buffer."""
        problem, types, free = indexing.problem, Types(fusion, dtypes), list[str]()
        if fusion.summed and not problem.sums_across:
            fusion, free = factored_form(fusion, types, {operand.name for operand in problem.tiled})
            types = Types(fusion, dtypes)
        self.fusion, self.indexing, self.exchange = fusion, indexing, exchange
        self.geometry, self.params, self.wide = indexing.geometry, indexing.params, indexing.wide
        self.write = Writer()
        self.expressions = Expressions(fusion, types, indexing, self.write)
        self.factored = {name: fusion.outputs[name] for name in free}
        summed = {name: fusion.outputs[name] for name in fusion.summed if name not in free}
        kind = SumsAcross if problem.sums_across else SumsAlong
        self.sums = kind(self.expressions, summed) if summed else None
        self.results = Results(fusion, dtypes, self.expressions, exchange.grouping)
        self.passes = Passes(self.expressions, self.sums)
        # What each phase computes: its pass, and at last the outputs that have one value for each result.
        self.roots = [list(roots) for roots in self.passes.roots]
        self.roots[-1] += self.results.in_columns.values()
        self.roots[0] += [summand(total).args[1] for total in self.factored.values()]
        self.roots[0] += [factor for stage in fusion.stages[:1] for node in stage for factor in node.args[1:]]
        self.phased = self.geometry.exchange not in ("none", "last_arriver")
        self.phases = len(fusion.stages) * exchange.phases_per_stage + 1 if self.phased else 1

    def kernel(self, argument_groups: list[list[str]], overlapped: bool, finishing: list[str]) -> str:
        """The last block to end runs the lines in `finishing`."""
        write = self.write
        self._begin("@triton.jit", [*argument_groups, ["FIRST: tl.constexpr", "LAST: tl.constexpr"]])
        with write.block(")"):
            write(*["await_predecessor()"] * overlapped)
            self._locate_block()
            self._block()
            with write.block(self._in_phase(len(self.fusion.stages)) if finishing else None):
                if finishing:
                    write.section("The last block to end adds up the partial sums.")
                    leader = "(tl.program_id(0) == 0) & (tl.program_id(1) == 0)"
                    with write.block(f"if arrives_last(flags + last_flag, groups * splits, {leader})"):
                        write(*finishing)
        return write.text()

    def function(self, argument_groups: list[list[str]]) -> str:
        """For one block that does all the work, inside another kernel."""
        self._begin("@device_function", argument_groups)
        with self.write.block(")"):
            self.write(f"group, groups = {self._one_split()}")
            self._locate_lanes()
            self._block()
        return self.write.text()

    def _begin(self, decorator: str, argument_groups: list[list[str]]) -> None:
        for state in self.expressions.states:
            state.define_merge(self.write)
        self.write("", "", decorator, f"def {self.fusion.name}_kernel(")
        self.write(*(f"    {', '.join(group)}," for group in argument_groups if group))

    def _block(self) -> None:
        write = self.write
        write(*self.exchange.opening())
        if self.sums:
            self.sums.begin_block()
        if self.passes.has_invariants:
            # A row that is masked in a block's first tile is masked in all its others.
            write(*self.indexing.result_lines("group"))
            self.passes.load_invariant()
        self.passes.prepare_copies()
        prefetching = self.params.num_stages > 1 and prefetches(self.geometry.problem, self.params)
        by_triton = self.params.persistent and triton_pipelines(self.geometry.problem, self.params)
        stages = self.params.num_stages if by_triton else 1
        looped = f"for tile in loop(group, tiles, groups, num_stages={stages})"
        with write.block(looped if self.params.reentrant else None):
            if prefetching:
                self.passes.prefetch()
            if loads_ahead(self.params):
                # The same value, but the compiler no longer keeps each tile's offset from wave to wave.
                write(f"span = (splits + (tile < 0).to(tl.int32)) * {self.geometry.reduce_tile}")
            self._tile()
        with write.block(self._in_phase(len(self.fusion.stages))):
            if self.sums:
                self.sums.end_block()
            write(*self.exchange.closing())

    def _place(self, axis: int) -> str:
        cast = ".to(tl.int64)" if self.wide else ""
        return f"tl.program_id({axis}){cast}, tl.num_programs({axis}){cast}"

    def _locate_block(self) -> None:
        group = "group" if self.params.reentrant else "tile"
        self.write(f"{group}, groups = {self._place(1 if self.params.flip_grid else 0)}")
        self._locate_lanes()

    def _locate_lanes(self) -> None:
        length, place = self.geometry.reduce_tile, self._place(0 if self.params.flip_grid else 1)
        self.write(
            f"split, splits = {place if self.params.grid_splits > 1 else self._one_split()}",
            f"lane, span = split * {length} + tl.arange(0, {length}), splits * {length}",
        )

    def _one_split(self) -> str:
        dtype = "tl.int64" if self.wide else "tl.int32"
        return f"tl.full((), 0, {dtype}), tl.full((), 1, {dtype})"

    def _tile(self) -> None:
        self.write(*self.indexing.result_lines("tile.to(tl.int64)" if self.wide else "tile"))
        self.passes.open_slots()
        if self.passes.staging:
            self.passes.staging.begin_tile()
        if self.exchange.grouping and self.fusion.stages:
            self.exchange.grouping.locate(self.write, "first_column")
        self.expressions.write_per_result(self.passes.places, 0)
        self.passes.load_ends()
        if self.geometry.exchange == "last_arriver":
            self._reduce(self.expressions.states[0])
            self._finish_in_last_block(self.expressions.states[0])
            return
        for state in self.expressions.states:
            self._reduce(state)
            if self.phased:
                self._wait_and_gather(state)
        self.write.section("Outputs.")
        if not self.fusion.stages:
            self.passes.load_held()
        with self.write.block(self._in_phase(len(self.fusion.stages))):
            self.expressions.write_per_result(self.roots[-1], len(self.fusion.stages))
            if self.sums:
                self.sums.begin_tile()
            if self.passes.roots[-1]:
                self.passes.epilogue()
            if self.sums:
                self.sums.end_tile()
            if self.passes.staging:
                self.passes.staging.end_tile()
            self.results.work_out_groups(len(self.fusion.stages))
            # Last, and in few blocks: each of these stores takes a trip through shared memory.
            owns = "(split == 0) & (first_column < keep_size)"
            shared = self.phased or self.params.grid_splits * self.params.row_fold > 1
            with self.write.block(f"if {owns}" if shared else None):
                # A thread has only seven predicate registers. If `in_range` stayed alive for several rows,
                # it would take them all, and the assembler would issue the loads one by one.
                many_masks = self.params.rows_per_thread > 1 and not self.geometry.problem.slab
                self.results.store("column < keep_size" if self.indexing.folded or many_masks else "in_range")

    def _in_phase(self, stage: int) -> str | None:
        phase = stage * self.exchange.phases_per_stage
        return f"if FIRST <= {phase} and {phase} <= LAST" if self.phased else None

    def _from_phase(self, stage: int) -> str | None:
        return f"if {stage * self.exchange.phases_per_stage} <= LAST" if self.phased else None

    def _reduce(self, state: StageState) -> None:
        write, stage = self.write, state.index
        write.section(f"Reduction {stage + 1}: each lane by itself, then the lanes of the block.")
        if stage:
            with write.block(self._from_phase(stage)):
                self.expressions.write_per_result(self.roots[stage], stage)
        else:
            # With no long wait ahead, small loads hide behind the first tiles.
            self.expressions.write_per_result(self.roots[0], 0)
            if self.geometry.exchange == "none" or self.params.clustered:
                self.expressions.write_per_result(self.roots[-1], 0)
                self.results.work_out_groups(0)
        with write.block(self._in_phase(stage)):
            self.passes.stream_into(state)
        if stage == 0:
            self.passes.load_held()
        # A phase that is launched by itself works out the kept values anew.
        always = stage == 0 and self.passes.kept
        with write.block(None if always else self._in_phase(stage)):
            self.passes.use_held(stage, guard=self._in_phase(stage) if always else None)
        with write.block(self._in_phase(stage)):
            self.passes.merge_lanes(state)
            if self.factored and stage == 0:
                store_factored(self.expressions, self.factored, state)
            if grouping := self.exchange.grouping:
                grouping.merge(write, state)
            if self.geometry.exchange != "none":
                self.exchange.publish(write, state)
            elif grouping:
                grouping.spread(write, state)

    def _wait_and_gather(self, state: StageState) -> None:
        write, stage = self.write, state.index
        write.section("Exchange: wait for the other blocks, and merge everyone's partial results.")
        # Small loads for the next phase hide behind the wait.
        self.expressions.write_per_result(self.roots[stage + 1], 0)
        self.results.work_out_groups(0)
        self.exchange.wait(write, state)
        with write.block(self._from_phase(stage + 1)):
            self.exchange.gather(write, state)
            if self.exchange.grouping:
                self.exchange.grouping.spread(write, state)

    def _finish_in_last_block(self, state: StageState) -> None:
        write = self.write
        assert isinstance(self.exchange, CountedExchange)
        write.section("Exchange: the last block to arrive merges everyone's partial results.")
        with write.block(f"if arrives_last({self.exchange.arrival(state)})"):
            looped = f"for start in loop(0, keep_size, {self.geometry.keep_tile}, num_stages=1)"
            with write.block(looped if self.indexing.folded else None):
                if self.indexing.folded:
                    write(*self.indexing.column_lines("start.to(tile.dtype)", "keep_size"))
                    self.expressions.forget()
                self.exchange.gather(write, state)
                self.expressions.write_per_result(self.roots[-1], 1)
                self.results.store("in_range")
