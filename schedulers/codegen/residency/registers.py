"""Tiles that a block holds in registers from the first pass to the last."""

from collections.abc import Sequence
from contextlib import nullcontext

from heuristics import Operand
from heuristics.pick.pipelines import FEW_ROWS
from schedulers.codegen.addressing.tiles import Steps, Tile
from schedulers.codegen.maths.expressions import Typed
from schedulers.codegen.maths.state import StageState
from schedulers.codegen.passes import Passes
from schedulers.codegen.prefetch.prefetch import Prefetch
from schedulers.codegen.residency.batch import LAST_USE, USED_AGAIN, Batch, Fetch
from schedulers.codegen.residency.residence import Residence, Turn
from schedulers.ir.value import Value


class InRegisters(Residence):
    def __init__(
        self,
        passes: Passes,
        earlier: Sequence[Residence],
        length: int,
        prefetch: Prefetch,
        in_the_way: bool,
        stay_packed: bool,
    ) -> None:
        """`prefetch` brings the `length` tiles. They are `in_the_way` if others have no room beside them.

        With `stay_packed`, not even the assembler may keep a 16-bit tile's fp32 copy for the next pass.
        """
        super().__init__(passes, earlier)
        self.turn = Turn.IN_THE_WAY if in_the_way else Turn.IN_REGISTERS
        self._prefetch, self._stay_packed = prefetch, stay_packed
        self._batch = batch = _Held(passes, Steps(length, f"({self.skipped}{{}})"), prefetch)
        passes.sums.hold(batch.steps)
        self.kept = [value for value in passes.liveness.kept() if not passes.is_fetchable(value)]
        # An input that later passes use must be in registers anyway. Others are loaded as there is room.
        values, at_once = passes.all_fetched(self.kept), passes.fetched(passes.later_roots, self.kept)
        if prefetch.reuses_at_once:
            at_once += [value for value in values if passes.expressions.operand(value) in prefetch.inputs]
        self._fetches = {value: batch.fetch(value, at_once=value in at_once) for value in values}
        # Where blocks share a long row, there is room only for what later passes need. Others come from L2.
        staying = at_once if self.kept and self.addressing.grid.splits > 1 else values
        fetches = [self._fetches[value] for value in values if value in staying]
        self._invariant = [fetch._replace(ahead=length) for fetch in fetches if self._is_invariant(fetch)]
        self._fetches |= {fetch.value: fetch for fetch in self._invariant}

    def begin_block(self) -> None:
        if self._invariant:
            # A row that is masked in a block's first tile is masked in all its others.
            self.addressing.locate_results("group")
            self._batch.load_first(self._invariant)

    def reduce(self, state: StageState) -> None:
        if state.index:
            with self.phases.during(state.index):
                self._later_pass(state.index)
            return
        self._load()
        with nullcontext() if self.kept else self.phases.during(0):
            self._first_pass()

    def skip_reductions(self) -> None:
        self._load()

    def finish(self) -> None:
        if self.passes.last:
            self._later_pass(self.passes.last)
        else:
            self._first_pass()

    def _is_invariant(self, fetch: Fetch) -> bool:
        """Such as a layer norm's weight, which is loaded once for all entrances."""
        operand = fetch.operand
        # A weight that only a later pass reads is loaded there, to save registers. But a pipeline would copy
        # it once for each row of a tile, past the L1, and all SMs would queue for the same lines of the L2.
        is_copied = self._prefetch.entrance_stages > 1 and self.addressing.geometry.keep_tile > FEW_ROWS
        is_put_off = operand.late and not (is_copied and self.addressing.inner)
        plain = fetch.value.op == "input" and not is_put_off and operand not in self._prefetch.inputs
        return plain and self.addressing.grid.reentrant and self.addressing.is_same_in_all_entrances(operand)

    def _load(self) -> None:
        fetches = [fetch for fetch in self._fetches.values() if fetch not in self._invariant]
        # Left to itself, the assembler puts a row's weights off, and a block then waits for memory twice.
        weights = [f for f in fetches if self.addressing.inner and self._batch.is_weight(f.operand)]
        with self._prefetch.loading():
            if weights:
                self._batch.load_first(weights)
                self.code.do("order_loads()")
            self._batch.load_first([fetch for fetch in fetches if fetch not in weights])
            self._batch.start_loads(fetches)

    def _first_pass(self) -> None:
        """Only its effects are confined to its phase. A later launch works out the kept values anew."""
        batch, fetches = self._batch, [self._fetches[v] for v in self.passes.fetched(self.passes.roots[0])]
        batch.start_tuples(self.kept)
        with self.code.unrolled("u", batch.steps.length):
            batch.load_ahead(fetches)
            tile = batch.work_out(0, {fetch.value: batch.unpacked(fetch) for fetch in fetches})
            for value in self.kept:
                dtype = self._kept_type(value)
                source = tile.spread(self.passes.expressions.for_storing(value, dtype))
                self.code.append(batch.tuple_of(value), self._opaque(source, dtype, "0"))
            with self.phases.during(0) if self.kept else nullcontext():
                batch.consume(0, tile)

    def _later_pass(self, number: int) -> None:
        """A late input is loaded by the pass that needs it. All else is there already."""
        batch, roots = self._batch, self.passes.roots[number]
        fetches = [self._fetches[value] for value in self.passes.fetched(roots, self.kept)]
        given = {value: self._again(value, self._kept_type(value), number) for value in self.kept}
        for fetch in fetches:
            value, operand, _ = fetch
            as_loaded = operand.late or self.addressing.is_coarse(operand)
            given[value] = batch.unpacked(fetch) if as_loaded else self._again(value, operand.dtype, number)
        with self.code.unrolled("u", batch.steps.length):
            batch.load_ahead([fetch for fetch in fetches if fetch.operand.late])
            batch.consume(number, batch.work_out(number, given))

    def _again(self, value: Value, dtype: str, number: int) -> Typed:
        zero = f"(tiles < -{number}).to(tl.int32)" if self._stay_packed else "0"
        return self._batch.widened(self._opaque(f"{self._batch.tuple_of(value)}[u]", dtype, zero), dtype)

    def _opaque(self, source: str, dtype: str, zero: str) -> str:
        """Each pass sees a 16-bit tile as a new value, or the compiler would keep its fp32 copy alive."""
        return f"opaque({source}, {zero})" if self._batch.is_packed(dtype) else source

    def _kept_type(self, value: Value) -> str:
        types = self.passes.expressions.types
        return "bool" if types.held(value) == "bool" else types.stored[value]


class _Held(Batch):
    def __init__(self, passes: Passes, steps: Steps, prefetch: Prefetch) -> None:
        addressing, self._prefetch = passes.addressing, prefetch
        # Where blocks or entrances follow each other through memory, evicting early costs 2–4%.
        in_turns = not passes.traffic.reads_twice and (addressing.inner or addressing.grid.reentrant)
        super().__init__(passes, "held", steps, "" if in_turns else LAST_USE)

    def read(self, fetch: Fetch, number: str, tile: Tile) -> str:
        return self._prefetch.read(fetch.operand, number, tile) or super().read(fetch, number, tile)

    def write(self, number: int, operand: Operand, source: str, tile: Tile) -> None:
        if not self._prefetch.write(operand, "u", source, tile):
            super().write(number, operand, source, tile)

    def policy(self, fetch: Fetch) -> str:
        # Every block waits for a row's weights, so those ask to stay in the caches. One block's worth takes
        # little room there.
        return USED_AGAIN if self.is_weight(fetch.operand) else super().policy(fetch)

    def is_weight(self, operand: Operand) -> bool:
        """Whether every block loads all of it once, for a later pass."""
        grid, shared = self.addressing.grid, self.addressing.is_same_in_all_entrances(operand)
        is_once = grid.splits == 1 and not grid.reentrant
        return operand.late and self.is_broadcast(operand) and shared and is_once
