"""Tiles that a block holds in registers from the first pass to the last."""

from collections.abc import Sequence
from contextlib import nullcontext

from heuristics import Operand
from schedulers.codegen.addressing.tiles import Steps, Tile
from schedulers.codegen.maths.expressions import Typed
from schedulers.codegen.maths.state import StageState
from schedulers.codegen.passes import Passes
from schedulers.codegen.prefetch.prefetch import Prefetch
from schedulers.codegen.residency.batch import LAST_USE, USED_AGAIN, Batch, Fetch
from schedulers.codegen.residency.residence import Residence, Traffic, Turn
from schedulers.ir.value import Value


class InRegisters(Residence):
    def __init__(
        self,
        passes: Passes,
        traffic: Traffic,
        earlier: Sequence[Residence],
        length: int,
        prefetch: Prefetch,
        in_the_way: bool,
        stay_packed: bool,
    ) -> None:
        """`prefetch` brings the `length` tiles. They are `in_the_way` if others have no room beside them.

        With `stay_packed`, not even the assembler may keep a 16-bit tile's fp32 copy for the next pass.
        """
        super().__init__(passes, traffic, earlier)
        self.turn = Turn.IN_THE_WAY if in_the_way else Turn.IN_REGISTERS
        self._prefetch, self._stay_packed = prefetch, stay_packed
        self._batch = batch = _Held(self, Steps(length, f"({self.skipped}{{}})"), prefetch)
        passes.sums.hold(batch.steps)
        self.kept = [value for value in passes.liveness.kept() if not passes.is_fetchable(value)]
        outlasting = passes.fetched(passes.later_roots, self.kept)
        self._fetches = {v: batch.fetch(v, at_once=v in outlasting) for v in passes.all_fetched(self.kept)}
        self._invariant = [f._replace(ahead=length) for f in self._fetches.values() if self._is_invariant(f)]
        self._fetches |= {fetch.value: fetch for fetch in self._invariant}

    def begin_block(self) -> None:
        if self._invariant:
            # A row that is masked in a block's first tile is masked in all its others.
            self.addressing.locate_results("group")
            self._batch.load_first(self._invariant)

    def reduce(self, state: StageState) -> None:
        if not state.index:
            self._load()
        # A phase that is launched by itself works out the kept values anew.
        always = bool(self.kept) and not state.index
        with nullcontext() if always else self.phases.during(state.index):
            self._use(state.index, guard_effects=always)

    def skip_reductions(self) -> None:
        self._load()

    def finish(self) -> None:
        self._use(self.passes.last)

    def _is_invariant(self, fetch: Fetch) -> bool:
        """Such as a layer norm's weight, which is loaded once for all entrances."""
        operand = fetch.operand
        plain = fetch.value.op == "input" and not operand.late and operand not in self._prefetch.inputs
        return plain and self.addressing.grid.reentrant and self.addressing.is_same_in_all_entrances(operand)

    def _load(self) -> None:
        with self._prefetch.loading():
            self._batch.load_first(
                [fetch for fetch in self._fetches.values() if fetch not in self._invariant]
            )

    def _use(self, number: int, guard_effects: bool = False) -> None:
        batch, passes = self._batch, self.passes
        making, known = ((), self.kept) if number else (self.kept, ())
        fetches = [self._fetches[value] for value in passes.fetched(passes.roots[number], known)]
        # A late input is loaded by the pass that needs it. After the first pass, the others are all there.
        arriving = [fetch for fetch in fetches if fetch.operand.late or not number]
        given = {}
        for fetch in fetches:
            is_fresh = fetch in arriving or self.addressing.is_coarse(fetch.operand)
            given[fetch.value] = (
                batch.unpacked(fetch) if is_fresh else self._again(fetch.value, fetch.operand.dtype, number)
            )
        given |= {value: self._again(value, self._kept_type(value), number) for value in known}
        batch.start_tuples(making)
        with self.code.unrolled("u", batch.steps.length):
            batch.load_ahead(arriving)
            tile = batch.work_out(number, given)
            for value in making:
                dtype = self._kept_type(value)
                source = tile.spread(passes.expressions.for_storing(value, dtype))
                self.code.append(
                    batch.tuple_of(value), f"opaque({source}, 0)" if batch.is_packed(dtype) else source
                )
            with self.phases.during(number) if guard_effects else nullcontext():
                batch.consume(number, tile)

    def _again(self, value: Value, dtype: str, number: int) -> Typed:
        """A later pass sees a tile as a new value, or the compiler would keep its fp32 copy alive."""
        source = f"{self._batch.tuple_of(value)}[u]"
        if self._batch.is_packed(dtype):
            source = f"opaque({source}, {f'(tiles < -{number}).to(tl.int32)' if self._stay_packed else 0})"
        return self._batch.widened(source, dtype)

    def _kept_type(self, value: Value) -> str:
        types = self.passes.expressions.types
        return "bool" if types.held(value) == "bool" else types.stored[value]


class _Held(Batch):
    def __init__(self, residence: InRegisters, steps: Steps, prefetch: Prefetch) -> None:
        addressing, self._prefetch = residence.addressing, prefetch
        # Where blocks or entrances follow each other through memory, evicting early costs 2–4%.
        in_turns = not residence.traffic.reads_twice and (addressing.inner or addressing.grid.reentrant)
        super().__init__(residence, "held", steps, "" if in_turns else LAST_USE)

    def fetch(self, value: Value, operand: Operand | None = None, at_once: bool = False) -> Fetch:
        brought = self.expressions.operand(value) in self._prefetch.inputs
        return super().fetch(value, operand, at_once or (brought and self._prefetch.reuses_at_once))

    def read(self, fetch: Fetch, number: str, tile: Tile) -> str:
        return self._prefetch.read(fetch.operand, number, tile) or super().read(fetch, number, tile)

    def write(self, number: int, operand: Operand, source: str, tile: Tile) -> None:
        if not self._prefetch.write(operand, "u", source, tile):
            super().write(number, operand, source, tile)

    def policy(self, fetch: Fetch) -> str:
        # Every block waits for a row's weights, so those ask to stay in the caches. One block's worth takes
        # little room there.
        operand, grid = fetch.operand, self.addressing.grid
        weights = (
            operand.late and self.is_broadcast(operand) and self.addressing.is_same_in_all_entrances(operand)
        )
        return USED_AGAIN if weights and grid.splits == 1 and not grid.reentrant else super().policy(fetch)
