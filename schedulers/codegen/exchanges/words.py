"""What a mailbox and a cluster have in common: a block's state travels as 8-byte words."""

from abc import abstractmethod

from heuristics.arithmetic import cdiv, ceil_pow2, clamp
from heuristics.model.resources import MOST_SLOTS_IN_FLIGHT, WORD_BYTES
from schedulers.codegen.exchanges.exchange import Exchange
from schedulers.codegen.indexing import Indexing, Size
from schedulers.codegen.state import StageState
from schedulers.codegen.writer import Writer
from schedulers.ir.fusion import Fusion


class WordExchange(Exchange):
    """Packs a state into words, and merges the words of many blocks. A subclass says where words are kept.

    Words are numbered through all stages. A slot is the place of one partial, among those of one word.
    """

    workspace_dtype = "int64"

    def __init__(self, indexing: Indexing, fusion: Fusion) -> None:
        super().__init__(indexing)
        geometry, problem, params = self.geometry, self.problem, indexing.params
        self.merged = geometry.merged_results
        self.lanes = clamp(geometry.threads // self.merged, 1, ceil_pow2(geometry.partials))
        self.together = min(ceil_pow2(cdiv(geometry.partials, self.lanes)), MOST_SLOTS_IN_FLIGHT)
        self.per_word = WORD_BYTES // problem.accumulator_itemsize
        # The number of values in a partial follows from its position, unless rows are peeled.
        self.posts_counts = params.peeled
        uncounted = (sum(node.detail.reducer.uncounted for node in stage) for stage in fusion.stages)
        posted = fusion.accumulators if self.posts_counts else uncounted
        self.words = [cdiv(count, self.per_word) for count in posted]
        self.sizes = {
            "partials": Size(geometry.partials),
            "reduce_size": Size(problem.reduce_size),
            "last_step_size": Size(problem.reduce_size % (indexing.span * params.row_fold)),
            "fold_bits": Size(params.row_fold.bit_length() - 1),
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

    def publish(self, write: Writer, state: StageState) -> None:
        indexing = self.indexing
        lanes = None if indexing.inner else indexing.column_lanes
        if self.grouping:
            lanes = max(self.grouping.members, self.geometry.threads // self.merged)
        if lanes:
            write(
                f"slot = ({self._slot(self.results, self._part)})[:, None]",
                f"wanted = {self.valid}[:, None] & (tl.arange(0, {lanes}) == 0)[None, :]",
            )
            self._post(write, state, "[:, None]")
            return
        # Posting from a whole tile spares the state a trip through shared memory.
        first = indexing.per_position(f"(tl.arange(0, {self.geometry.reduce_tile}) == 0)")
        write(
            "slot = " + indexing.per_result(f"({self._slot('keep', self._part)})"),
            f"wanted = {first} & {indexing.per_result('in_range')}",
        )
        self._post(write, state, indexing.per_result(""))

    def gather(self, write: Writer, state: StageState) -> None:
        self._merge(write, state, self.results, self.valid)

    def _merge(self, write: Writer, state: StageState, keep: str, in_range: str) -> None:
        """Leaves the final state of the results in `keep`."""
        step = self.lanes * self.together
        looped = self.geometry.partials > step
        if looped:
            state.start(write, (self.merged, self.lanes), "_all")
        with write.block(f"for first in loop(0, partials, {step}, num_stages=1)" if looped else None):
            rounds = f"tl.arange(0, {self.together})[:, None, None] * {self.lanes}"
            write(
                f"part = {'first + ' * looped}{rounds} + tl.arange(0, {self.lanes})[None, None, :]",
                "slots = " + self._slot(f"{keep}[None, :, None]", "part"),
                f"awaited = {in_range}[None, :, None] & (part < partials)",
            )
            if self.grouping:
                self.grouping.overlap(write, f"{keep}[None, :, None]")
                write("awaited = awaited & (overlap > 0)")
            self._count(write, state)
            for number, names in self._words(state):
                self._unpack(write, state, names, "_each", self._loaded(number))
            for name, identity in zip(state.names, state.identities, strict=True):
                if identity != "0.0":
                    write(f"{name}_each = tl.where(awaited, {name}_each, {identity})")
            state.reduce(write, "_each", axis=0, into="_next" if looped else "_all")
            if looped:
                state.absorb(write, "_all", "_next")
        state.reduce(write, "_all", axis=1)

    def _implied(self, state: StageState) -> list[str]:
        """The counters that are not posted."""
        return [] if self.posts_counts else state.counters

    def _count(self, write: Writer, state: StageState) -> None:
        height = self.geometry.reduce_tile
        rest = f"last_step_size - {'part // reach' if self.grouping else 'part'} * {height}"
        counted = "counted * overlap" if self.grouping else "counted"
        if self.indexing.folded:
            rows = "(last_step_size + (~part & ((1 << fold_bits) - 1))) >> fold_bits"
            rest = f"({rows}) - (part >> fold_bits) * {height}"
        for counter in self._implied(state):
            write(
                f"counted = full_steps * {height} + tl.minimum(tl.maximum({rest}, 0), {height})",
                f"{counter}_each = tl.where(awaited, {counted}, 0).to({state.dtype(counter)})",
            )

    def _words(self, state: StageState) -> list[tuple[int, list[str]]]:
        """Each word's number, and the parts of the state that it holds."""
        names = [name for name in state.names if name not in self._implied(state)]
        first, count = sum(self.words[: state.index]), self.per_word
        return [(first + n, names[n * count : (n + 1) * count]) for n in range(self.words[state.index])]

    def _post(self, write: Writer, state: StageState, spread: str) -> None:
        for number, names in self._words(state):
            word = (
                f"pack({names[0]}, {names[-1]})"
                if self.per_word == 2
                else f"{state.as_slot(names[0])}.to(tl.uint64, bitcast=True)"
            )
            write(self._stored(number, word + spread))

    def _unpack(self, write: Writer, state: StageState, names: list[str], suffix: str, word: str) -> None:
        if self.per_word == 1:
            write(f"{names[0]}{suffix} = {word}.to(tl.float64, bitcast=True)")
        else:
            write(f"{', '.join(name + suffix for name in names)} = unpack({word}){'[0]' * (len(names) == 1)}")
        for name in names:
            if (source := state.from_slot(name, name + suffix)) != name + suffix:
                write(f"{name}{suffix} = {source}")
