"""What a mailbox and a cluster have in common: a block's state travels as 8-byte words."""

from abc import abstractmethod

from heuristics.arithmetic import cdiv, ceil_pow2, clamp
from heuristics.model.resources import MOST_SLOTS_IN_FLIGHT, WORD_BYTES
from schedulers.codegen.addressing.columns import Columns
from schedulers.codegen.exchanges.exchange import Exchange
from schedulers.codegen.maths.state import StageState
from schedulers.codegen.signature import Size
from schedulers.ir.fusion import Fusion


class WordExchange(Exchange):
    """Packs a state into words, and merges the words of many blocks. A subclass says where words are kept.

    Words are numbered through all stages. A slot is the place of one partial, among those of one word.
    """

    workspace_dtype = "int64"

    def __init__(self, columns: Columns, fusion: Fusion) -> None:
        super().__init__(columns)
        geometry, problem = self.geometry, self.problem
        self.merged = geometry.merged_results
        self.lanes = clamp(geometry.threads // self.merged, 1, ceil_pow2(geometry.partials))
        self.together = min(ceil_pow2(cdiv(geometry.partials, self.lanes)), MOST_SLOTS_IN_FLIGHT)
        self.per_word = WORD_BYTES // problem.accumulator_itemsize
        uncounted = (sum(node.detail.reducer.uncounted for node in stage) for stage in fusion.stages)
        posted = uncounted if self.addressing.counts_are_even else fusion.accumulators
        self.words = [cdiv(count, self.per_word) for count in posted]
        self.sizes = {
            "partials": Size(geometry.partials),
            "reduce_size": Size(problem.reduce_size),
            "last_step_size": Size(problem.reduce_size % (self.addressing.grid.span * columns.fold)),
            "fold_bits": Size(columns.fold.bit_length() - 1),
        }

    @abstractmethod
    def _slot(self, result: str, part: str) -> str:
        """Source for the slot of a result's partial number `part`."""

    @abstractmethod
    def _stored(self, number: int, word: str) -> str:
        """Source that stores a word in `slot`, where it is `wanted`."""

    @abstractmethod
    def _loaded(self, number: int) -> str:
        """Source for the words in `slots`, where they are `awaited`."""

    def publish(self, state: StageState) -> None:
        addressing, columns, code = self.addressing, self.columns, self.code
        slot = f"({self._slot(columns.results, columns.part)})"
        if lanes := columns.partial_lanes:
            code.let(slot=f"{slot}[:, None]")
            code.let(wanted=f"{columns.valid}[:, None] & (tl.arange(0, {lanes}) == 0)[None, :]")
            self._post(state, "[:, None]")
            return
        # Posting from a whole tile spares the state a trip through shared memory.
        first = addressing.per_position(f"(tl.arange(0, {self.geometry.reduce_tile}) == 0)")
        code.let(slot=addressing.per_result(slot))
        code.let(wanted=f"{first} & {addressing.per_result(columns.valid)}")
        self._post(state, addressing.per_result(""))

    def gather(self, state: StageState) -> None:
        self._merge(state, self.columns.results, self.columns.valid)

    def _merge(self, state: StageState, results: str, valid: str) -> None:
        """Leaves the final state of `results`."""
        step = self.lanes * self.together
        if self.geometry.partials > step:
            state.start((self.merged, self.lanes), "_all")
            with self.code.loop("first", 0, "partials", step):
                self._collect(state, results, valid, "first + ", "_next")
                state.absorb("_all", "_next")
        else:
            self._collect(state, results, valid, "", "_all")
        state.reduce("_all", axis=1)

    def _collect(self, state: StageState, results: str, valid: str, start: str, into: str) -> None:
        """Each lane merges `together` partials of each result."""
        code, results = self.code, f"{results}[None, :, None]"
        rounds = f"tl.arange(0, {self.together})[:, None, None] * {self.lanes}"
        code.let(part=f"{start}{rounds} + tl.arange(0, {self.lanes})[None, None, :]")
        code.let(slots=self._slot(results, "part"))
        code.let(awaited=f"{valid}[None, :, None] & (part < partials)")
        if exists := self.columns.exists(results):
            code.let(awaited=f"awaited & {exists}")
        height, rest = self.geometry.reduce_tile, self.columns.rows_in_last_step()
        for counter in self._implied(state):
            code.let(counted=f"full_steps * {height} + tl.minimum(tl.maximum({rest}, 0), {height})")
            count = f"tl.where(awaited, {self.columns.elements('counted')}, 0)"
            code.assign(f"{counter}_each", f"{count}.to({state.dtype(counter)})")
        for number, names in self._words(state):
            self._unpack(state, names, "_each", self._loaded(number))
        for name, identity in state.identities.items():
            if identity != "0.0":
                code.assign(f"{name}_each", f"tl.where(awaited, {name}_each, {identity})")
        state.reduce("_each", axis=0, into=into)

    def _implied(self, state: StageState) -> list[str]:
        """The counters that are not posted, since a partial's number tells how many values it has."""
        return state.counters if self.addressing.counts_are_even else []

    def _words(self, state: StageState) -> list[tuple[int, list[str]]]:
        """Each word's number, and the parts of the state that it holds."""
        names = [name for name in state.names if name not in self._implied(state)]
        first, count = sum(self.words[: state.index]), self.per_word
        return [(first + n, names[n * count : (n + 1) * count]) for n in range(self.words[state.index])]

    def _post(self, state: StageState, spread: str) -> None:
        for number, names in self._words(state):
            whole = f"{state.as_slot(names[0])}.to(tl.uint64, bitcast=True)"
            word = f"pack({names[0]}, {names[-1]})" if self.per_word == 2 else whole
            self.code.do(self._stored(number, word + spread))

    def _unpack(self, state: StageState, names: list[str], suffix: str, word: str) -> None:
        if self.per_word == 1:
            self.code.assign(names[0] + suffix, f"{word}.to(tl.float64, bitcast=True)")
        elif len(names) == 1:
            self.code.assign(names[0] + suffix, f"unpack({word})[0]")
        else:
            self.code.assign([name + suffix for name in names], f"unpack({word})")
        for name in names:
            if (source := state.from_slot(name, name + suffix)) != name + suffix:
                self.code.assign(name + suffix, source)
