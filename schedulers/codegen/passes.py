"""One pass over a block's data: the streamed tiles, those in shared memory, and those in registers."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from heuristics import Operand
from heuristics.model.resources import LATE_TILES, fits_widened, loads_ahead, tile_room, tiles_in_flight
from schedulers.codegen.copies import Copies
from schedulers.codegen.expressions import Expressions
from schedulers.codegen.staging import Staging
from schedulers.codegen.state import StageState
from schedulers.codegen.summed import SumsAlong
from schedulers.ir.types import widened
from schedulers.ir.value import Value

LAST_USE = ', eviction_policy="evict_first"'
USED_AGAIN = ', eviction_policy="evict_last"'
HALVES = ("float16", "bfloat16")


class Tiles(NamedTuple):
    """Some of a block's tiles. Each input's are a tuple in the source, which lives in registers."""

    kind: str
    length: int
    step: str  # with {} for the tile's number among these
    end: str
    policy: str = LAST_USE
    slot: str = ""  # as `step`, for the place of its full-size inputs, if they are in shared memory


# The two ends of peeled rows, as one small tile.
ENDS = Tiles("ends", 1, "0", "end", policy="")


class Fetch(NamedTuple):
    """A value that is loaded ahead of its use."""

    value: Value
    operand: Operand
    ahead: int
    """The tiles that are loaded before the first is used. The rest follow as registers come free."""


class Passes:
    """Pass n feeds `states[n]`, and the last one feeds the second sums. Each writes its own outputs."""

    def __init__(self, expressions: Expressions, sums: SumsAlong | None) -> None:
        self.expressions, self.sums, self.states = expressions, sums, expressions.states
        self.indexing, self.write, self.live = expressions.indexing, expressions.write, expressions.liveness
        self.params, self.problem = params, problem = self.indexing.params, self.indexing.problem
        self.roots = [*self.live.roots[:-1], [*self.live.stored[-1].values(), *(sums.terms if sums else ())]]
        later = [root for roots in self.roots[1:] for root in roots]
        first = {expressions.operand(value) for value in self._fetched(self.roots[0])}
        copied = [o for o in problem.large_inputs if o in first or loads_ahead(params)]
        self._copies = Copies(self.indexing, self.write, copied)
        self.staging = Staging(self.indexing, self.write) if params.staged else None
        all_on_chip = params.shared_tiles and not self.indexing.geometry.streamed_steps
        self._streams = not (params.persistent or all_on_chip)
        # Where blocks or entrances follow each other through memory, evicting early costs 2–4%.
        in_turns = not self._streams and (self.indexing.inner or params.reentrant)
        # Shared tiles come first, so that those which must be read again are the newest in L2.
        skipped = "shared + " * bool(params.shared_tiles)
        step = "({})" if params.persistent else f"({skipped}streamed + {{}})"
        policy, slot = "" if in_turns else LAST_USE, "{}" if loads_ahead(params) else ""
        self._held = Tiles("held", params.held_tiles, step, "end", policy, slot)
        self._forwards = Tiles("tiles", params.unroll_factor, f"({skipped}step + {{}})", "streamed_end", "")
        self._backwards = self._forwards._replace(step=f"({skipped}top - step - {{}})", policy=LAST_USE)
        # The first pass streams the shared tiles too, and leaves each in its slot.
        self._filling = self._forwards._replace(step="(step + {})") if params.shared_tiles else None
        # The assembler keeps a held tile's fp32 copy from one pass to the next, unless a polling loop lies
        # between them. Preventing that costs an instruction, so it is done only where the copy would not fit.
        never_polls = self.indexing.geometry.exchange == "none" or params.clustered
        self._stay_packed = never_polls and not fits_widened(problem, params)

        # What later passes start from, beside inputs: in held tiles, and in streamed ones.
        self.kept = [v for v in self.live.kept() if params.held_tiles and not self._is_fetchable(v)]
        self._read_back = {v: expressions.operands[name] for v, name in self.live.read_back().items()}
        self._read_again = self._fetched(later, self._read_back)
        outlasting = self._fetched(later, self.kept)
        self._held_fetches = {
            value: self._fetch(value, self._held, outlasts=value in outlasting)
            for value in (*self._fetched(self.roots[0]), *outlasting)
        }
        copied_anew = self.staging.inputs if self.staging else copied if loads_ahead(params) else []
        # Such as a layer norm's weight, which is the same in every entrance.
        self._invariant = [
            fetch._replace(ahead=params.held_tiles)
            for value, fetch in self._held_fetches.items()
            if params.reentrant and params.held_tiles and value.op == "input" and not fetch.operand.late
            if self.indexing.is_same_in_all_entrances(fetch.operand)
            if fetch.operand not in copied_anew
        ]
        self._held_fetches |= {fetch.value: fetch for fetch in self._invariant}

    @property
    def has_invariants(self) -> bool:
        return bool(self._invariant)

    @property
    def places(self) -> list[Value]:
        """The indices of gathers that are loaded ahead, which must be known before any pass."""
        return [value.args[0] for value in self._held_fetches if value.op == "load"]

    def load_invariant(self) -> None:
        self._load_first(self._held, self._invariant)

    def load_ends(self) -> None:
        """First of all, and once for every pass: a wait for them would hold up the whole block."""
        values = self._fetched(root for roots in self.roots for root in roots) if self.params.peeled else []
        with self.write.own_names("_ends"):
            self._load_first(ENDS, [self._fetch(value, ENDS) for value in values])

    def prepare_copies(self) -> None:
        if self.params.shared_tiles or loads_ahead(self.params) or self.staging:
            self.write("declare_shared_memory(tiles < 0)")
        if self.staging:
            self.staging.begin_block()
        if loads_ahead(self.params):
            self._copies.start("group")

    def open_slots(self) -> None:
        if self.params.shared_tiles and self.params.reentrant:
            self.write("tl.debug_barrier()  # the last entrance has read its tiles")
        if self.params.shared_tiles and self.indexing.geometry.exchange != "none":
            with self.write.block("if FIRST > 0"):  # only in the interpreter, where the first pass has ended
                self._copies.start("tile")
                self.write("await_copies()")

    def load_held(self) -> None:
        if loads_ahead(self.params):
            self.write("await_copies()")
        self._load_first(self._held, [f for f in self._held_fetches.values() if f not in self._invariant])
        if loads_ahead(self.params):
            self.write(
                "tl.debug_barrier()  # these tiles are in registers, and the next can take their place"
            )
            with self.write.block("if tile + groups < tiles"):
                self._copies.start("(tile + groups)")

    def prefetch(self) -> None:
        """Asks L2 for the rows of a later entrance, with one address for each lane, spread along its row."""
        indexing, params = self.indexing, self.params
        operands = [f.operand for f in self._held_fetches.values() if f.operand in self.problem.full_size]
        with self.write.own_names("_later"):
            self.write(
                f"entered = tile + {params.num_stages - 1} * groups", *indexing.result_lines("entered")
            )
            self.write(f"position = tl.minimum(lane * {params.held_tiles}, end - 1)[None, :]")
            self.write(
                "mask = (position >= 0) & in_range[:, None] & (entered < tiles)",
                *indexing.offset_lines(operands),
            )
            self.write(*(f"prefetch({self._address(o)}, mask)" for o in operands if not o.table))

    def stream_into(self, state: StageState) -> None:
        height, width = self.indexing.shape
        state.start(self.write, (height, width // self._vector(state)), "_lanes")
        if self.params.peeled:
            state.start(self.write, self.indexing.ends_shape, "_ends")
        if self._filling and not state.index:
            values = self._fetched(self.roots[0])
            self._loop(self._filling, 0, values, "shared + streamed", self.params.num_stages)
            return
        self._await_read_back(state.index)
        self._use_shared(state.index)
        self._stream(self._forwards, state.index)

    def _use_shared(self, number: int) -> None:
        if not self.params.shared_tiles:
            return
        self.write("tl.debug_barrier()  # another thread may have filled the slots that this one reads")
        values = self._fetched(self.roots[number])
        # Shared memory answers at once. Only other inputs need several loads in flight.
        length = 1
        if any(self.expressions.operand(value) not in self._copies.operands for value in values):
            length = self.params.unroll_factor if number == len(self.states) else LATE_TILES
        slot = "step" if length == 1 else "tl.minimum(step + {}, shared - 1)"
        tiles = Tiles("shared", length, "(step + {})", "shared_end", slot=slot)
        self._loop(tiles, number, values, "shared", stages=1)

    def use_held(self, number: int, guard: str | None = None) -> None:
        """Only what is under `guard` has any effect. The rest works out the values that are kept."""
        kept = self.kept if number else []
        fetches = [self._held_fetches[value] for value in self._fetched(self.roots[number], kept)]
        self._use(self._held, number, fetches, guard)

    def merge_lanes(self, state: StageState) -> None:
        self._use_ends(state.index)
        for counter in state.counters:
            self.write(*self.indexing.count_lines(), f"{counter}_lanes = taken.to({state.dtype(counter)})")
        if not self.indexing.inner and (lanes := self.indexing.column_lanes):
            state.reduce_rows(self.write, "_lanes", lanes)
        else:
            state.reduce(self.write, "_lanes", self.indexing.reduce_axis)
        if self.params.peeled:
            state.reduce(self.write, "_ends", 1, into="_ends")
            state.absorb(self.write, "", "_ends")

    def epilogue(self) -> None:
        """The streamed part goes backwards, and as early as it can, while its tail is still in L2."""
        number, unroll = len(self.states), self.params.unroll_factor
        held_first = self._must_free_registers()
        if held_first:
            self.use_held(number)
        self._await_read_back(number)
        if self._streams:
            self.write(f"top = (streamed + {unroll - 1}) // {unroll} * {unroll} - 1")
        self._stream(self._backwards, number)
        if not held_first:
            self.use_held(number)
        self._use_shared(number)
        self._use_ends(number)

    def _must_free_registers(self) -> bool:
        """Whether a batch of streamed tiles has no room beside the held ones."""
        if self._streams and self.indexing.geometry.has_many_columns:
            return True
        return self.params.held_tiles + self.params.unroll_factor > tile_room(self.problem, self.params)

    def _vector(self, state: StageState) -> int:
        """The elements that share one lane of the running state."""
        return self.params.vectorize_factor if self.indexing.inner and state.gains_by_vector else 1

    def _await_read_back(self, number: int) -> None:
        if number and self._read_back and self._streams:
            self.write("tl.debug_barrier()  # another thread may have written what this one reads back")

    def _is_fetchable(self, value: Value) -> bool:
        """Whether its address is known with no other load and no reduction."""
        operand = self.expressions.operand(value)
        if operand is None or operand.virtual or value.stage:
            return False
        return not self.live.waits_for_a_load(value)

    def _fetched(self, roots: Iterable[Value], known: Collection[Value] = ()) -> list[Value]:
        return [v for v in self.live.needed(roots, known) if v not in known and self._is_fetchable(v)]

    def _fetch(self, value: Value, tiles: Tiles, outlasts: bool = False) -> Fetch:
        operand = self.expressions.operand(value) or self._read_back[value]
        at_once = outlasts or (tiles.slot and operand in self._copies.operands)
        ahead = tiles.length if at_once else tiles_in_flight(self.problem, self.params, tiles.length)
        return Fetch(value, operand, min(tiles.length, LATE_TILES) if operand.late else ahead)

    def _stream(self, tiles: Tiles, number: int) -> None:
        roots = self.roots[number]
        if self._streams:
            back = self._read_back if number else {}
            values = [*(v for v in self.live.needed(roots, back) if v in back), *self._fetched(roots, back)]
            self._loop(tiles, number, values, "streamed", self.params.num_stages)

    def _loop(self, tiles: Tiles, number: int, values: list[Value], steps: str, stages: int) -> None:
        fetches = [self._fetch(value, tiles) for value in values]
        with self.write.block(f"for step in loop(0, {steps}, {tiles.length}, num_stages={stages})"):
            self._load_first(tiles, fetches)
            self._use(tiles, number, fetches)

    def _use_ends(self, number: int) -> None:
        if self.params.peeled:
            with self.write.own_names("_ends"):
                self._use(ENDS, number, [self._fetch(v, ENDS) for v in self._fetched(self.roots[number])])

    def _use(self, tiles: Tiles, number: int, fetches: list[Fetch], guard: str | None = None) -> None:
        if not tiles.length:
            return
        expressions, held = self.expressions, tiles is self._held
        # Later passes see a held input as a new value, or the compiler would keep its fp32 copy alive.
        reuse = number if held else 0
        given = {
            f.value: self._unpacked(
                self._tuple(f.value, tiles), tiles, f.operand, 0 if f.operand.late else reuse
            )
            for f in fetches
        }
        keeping = self.kept if held and not number else []
        for value in self.kept if reuse else ():
            given[value] = self._widened(f"{self._tuple(value, tiles)}[u]", self._kept_type(value), reuse)
        self.write(*(f"{self._tuple(value, tiles)} = ()" for value in keeping))
        stored = [expressions.operands[name] for name in self.live.stored[number]]
        inline = (
            expressions.operand(v) for v in self.live.needed(self.roots[number], given) if v not in given
        )
        with self.write.block(f"for u in tl.static_range({tiles.length})"):
            self._load_ahead(tiles, [f for f in fetches if f.operand.late or not reuse])
            for fetch in fetches if tiles is self._filling else ():
                self._copies.keep(fetch.operand, f"{self._tuple(fetch.value, tiles)}[u]", "(step + u)")
            self._locate(tiles, "u", [*stored, *filter(None, inline)])
            expressions.write_tiled(self.roots[number], given)
            for value in keeping:
                name, dtype = self._tuple(value, tiles), self._kept_type(value)
                source = self.indexing.spread(expressions.for_storing(value, dtype, in_tile=True))
                packed = dtype in HALVES and self.params.vectorize_factor > 1
                self.write(f"{name} = {name} + ({f'opaque({source}, 0)' if packed else source},)")
            with self.write.block(guard):
                self._store(number)
                if number < len(self.states):
                    self._update(self.states[number], tiles)
                elif self.sums:
                    self.sums.add(tiles.step.format("u"), held)

    def _kept_type(self, value: Value) -> str:
        types = self.expressions.types
        return "bool" if types.held(value) == "bool" else types.stored[value]

    def _tuple(self, value: Value, tiles: Tiles) -> str:
        name = value.detail if value.op == "input" else f"_{self.expressions.name(value)}"
        return f"{name}_{tiles.kind}"

    def _unpacked(self, name: str, tiles: Tiles, operand: Operand, reuse: int) -> tuple[str, str]:
        if self.indexing.is_coarse(operand) and not self.indexing.inner:
            return f"tl.broadcast_to({name}[u][:, None], {self.indexing.shape})", operand.dtype
        if self.indexing.is_coarse(operand):
            return f"repeat({name}[u], {self.params.vectorize_factor})", operand.dtype
        if tiles is ENDS:
            return f"{name}[u]", operand.dtype
        return self._widened(f"{name}[u]", operand.dtype, reuse)

    def _widened(self, tile: str, dtype: str, reuse: int) -> tuple[str, str]:
        if dtype not in HALVES or self.params.vectorize_factor == 1:
            return tile, dtype
        if reuse:
            tile = f"opaque({tile}, {f'(tiles < -{reuse}).to(tl.int32)' if self._stay_packed else 0})"
        return (f"widen({tile})", "float32") if dtype == "bfloat16" else (tile, dtype)

    def _store(self, number: int) -> None:
        expressions = self.expressions
        # An output must not push out of L2 what is about to be read again.
        policy = LAST_USE if 0 < number == len(self.states) and self._streams else ""
        for name, value in self.live.stored[number].items():
            operand = expressions.operands[name]
            source = expressions.for_storing(value, operand.dtype, in_tile=True)
            if value not in expressions.tiled:
                each = expressions.in_tile(value, widened(operand.dtype))
                source = expressions.narrowed(value, f"tl.where(mask, {each}, {each})", operand.dtype)
            if self.staging and operand in self.staging.outputs:
                self.staging.keep(operand, "u", source)
            else:
                self.write(f"tl.store({self._address(operand)}, {source}, mask{policy})")

    def _update(self, state: StageState, tiles: Tiles) -> None:
        # Steps are taken in order and only the last can be masked, so the step is the count so far.
        suffix, vector = ("_ends", 1) if tiles is ENDS else ("_lanes", self._vector(state))
        for node in state.reductions:
            arguments = [self.expressions.in_tile(node.args[0], self.expressions.types.arguments[node][0])]
            arguments += [self.expressions.in_tile(node.args[-1])] if node.detail.reducer.index else []
            state.update(self.write, node, arguments, tiles.step.format("u"), suffix, vector)
        if tiles is ENDS:
            self.write(*(f"{counter}_ends = mask.to({state.dtype(counter)})" for counter in state.counters))

    def _load_first(self, tiles: Tiles, fetches: list[Fetch]) -> None:
        for count in sorted({fetch.ahead for fetch in fetches if fetch.ahead}, reverse=True):
            batch = [fetch for fetch in fetches if fetch.ahead == count]
            self.write(*(f"{self._tuple(fetch.value, tiles)} = ()" for fetch in batch))
            with self.write.block(f"for u in tl.static_range({count})"):
                self._load(tiles, "u", batch)

    def _load_ahead(self, tiles: Tiles, fetches: list[Fetch]) -> None:
        """The compiler moves no load above a store. So loads run ahead, into finished tiles' registers."""
        for count in sorted({fetch.ahead for fetch in fetches if fetch.ahead < tiles.length}):
            batch = [fetch for fetch in fetches if fetch.ahead == count]
            # In the last pass a finished tile frees all its registers, so loads can gain on it.
            freed = sum(self.problem.kept_itemsizes) if all(f.operand.late for f in batch) else 0
            pace = 2 if sum(fetch.operand.itemsize for fetch in batch) <= freed else 1
            numbers = f"tl.static_range({count} + {pace} * u, {count + pace} + {pace} * u)"
            with self.write.block(f"for n in {numbers}"), self.write.block(f"if n < {tiles.length}"):
                self._load(tiles, "n", batch)

    def _load(self, tiles: Tiles, number: str, fetches: list[Fetch]) -> None:
        for coarse in (False, True):
            batch = [fetch for fetch in fetches if self.indexing.is_coarse(fetch.operand) == coarse]
            places = [fetch.value.args[0] for fetch in batch if fetch.operand.table]
            virtual = filter(None, map(self.expressions.operand, self.live.needed(places)))
            if batch:
                self._locate(tiles, number, [*(fetch.operand for fetch in batch), *virtual], coarse)
            self.expressions.write_tiled(places, {})
            for value, operand, _ in batch:
                if operand.table:
                    load = self.expressions.gathered(value)
                elif self.staging and operand in self.staging.inputs:
                    load = self.staging.read(operand, number)
                elif tiles.slot and operand in self._copies.operands:
                    load = self._copies.read(operand, tiles.slot.format(number), self._address(operand))
                else:
                    address, policy = self._address(operand, coarse), self._policy(tiles, value, operand)
                    load = f"tl.load({address}, mask{'_coarse' * coarse}{policy})"
                self.write(f"{self._tuple(value, tiles)} = {self._tuple(value, tiles)} + ({load},)")

    def _policy(self, tiles: Tiles, value: Value, operand: Operand) -> str:
        if operand not in self.problem.full_size or self.indexing.is_coarse(operand):
            # A broadcast input is read again by other tiles. Every block waits for a row's weights, so
            # those ask to stay in the caches. One block's worth takes little room there.
            one_block = tiles is self._held and self.params.grid_splits == 1
            weights = operand.late and self.indexing.is_same_in_all_entrances(operand)
            return USED_AGAIN if one_block and weights and not self.params.reentrant else ""
        only_now = (
            (tiles is self._forwards or tiles is self._filling)
            and self._read_back
            and value not in self._read_again
        )
        return LAST_USE if only_now and value not in self._read_back else tiles.policy

    def _locate(self, tiles: Tiles, number: str, operands: list[Operand], coarse: bool = False) -> None:
        if tiles is ENDS:
            self.write(*self.indexing.ends_lines(operands))
        else:
            self.write(*self.indexing.mask_lines(tiles.step.format(number), tiles.end, coarse))
            self.write(*self.indexing.offset_lines(operands, coarse))

    def _address(self, operand: Operand, coarse: bool = False) -> str:
        offset = self.indexing.offset_name(operand) + "_coarse" * coarse
        return f"{operand.name}_ptr + {self.indexing.spread(offset, coarse)}"
