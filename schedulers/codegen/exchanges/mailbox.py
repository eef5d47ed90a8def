"""An exchange with no barrier: blocks post tagged partials, and poll for the ones that they need.

A barrier takes a fence, an atomic, a poll and a read, each a trip to L2. This takes a store and a poll.
"""

from schedulers.codegen.exchanges.words import WordExchange
from schedulers.codegen.indexing import Indexing, Size
from schedulers.codegen.state import StageState
from schedulers.codegen.writer import Writer
from schedulers.ir.fusion import Fusion

SLOT_WORDS = 2  # a word of state and its tag


class Mailbox(WordExchange):
    """The workspace is [word of state, result, partial] slots; a relayed result is one more partial.

    The tag is a random salt from the launch, plus the block's count of launches, which tells one replay of
    a CUDA graph from the next. So the workspace needs no clearing.

    With one hop, a block merges all the partials of its tile. With two, each result is merged by one block,
    which posts it for the others: one more trip, but far fewer reads where there are many partials.
    """

    def __init__(self, indexing: Indexing, fusion: Fusion) -> None:
        super().__init__(indexing, fusion)
        geometry = self.geometry
        self.phases_per_stage = indexing.params.exchange_hops
        self.relayed = indexing.params.exchange_hops == 2
        plane = SLOT_WORDS * geometry.results * (geometry.partials + 1)
        self.sizes["plane"] = Size(plane)
        self.workspace_elements, self.flag_words = plane * sum(self.words), geometry.blocks + 1

    def spare_flag(self) -> int:
        # Every mailbox has it, since launches with as many flags share them.
        return self.geometry.blocks

    def opening(self) -> list[str]:
        return [
            "launch_count = flags + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)",
            "launches = tl.load(launch_count)",
            "tag = salt + launches",
        ]

    def closing(self) -> list[str]:
        return ["tl.debug_barrier()", "tl.store(launch_count, launches + 1)"]

    def wait(self, write: Writer, state: StageState) -> None:
        if not self.relayed:
            return
        phase, tile = 2 * state.index + 1, self.geometry.keep_tile
        if self.indexing.folded:
            first, end = f"(split * tiles + tile) * {self.merged}", "keep_size"
        else:
            first = f"first_column + split * {self.merged}"
            end = f"tl.minimum(column_end, first_column + {tile})"
        with write.block(f"if FIRST <= {phase} and {phase} <= LAST"):
            write(f"own = {first} + tl.arange(0, {self.merged})", f"owned = own < {end}")
            self._merge(write, state, "own", "owned")
            self._locate_relayed(write, "own", "owned", self.lanes, 1)
            self._post(write, state, "[:, None]")

    def gather(self, write: Writer, state: StageState) -> None:
        if not self.relayed:
            super().gather(write, state)
            return
        tile = self.geometry.keep_tile
        # The sum over idle lanes keeps Triton from polling again in every thread that uses the result.
        # It runs across the tile's reduced axis: along it, the polling would take on the tile's layout.
        axis = 1 - self.indexing.reduce_axis
        self._locate_relayed(write, "keep", "in_range", max(2, self.geometry.threads // tile), axis)
        for number, names in self._words(state):
            word = f"collect({_address(number, 'slot')}, wanted, tag, 1)"
            self._unpack(write, state, names, "", f"tl.sum({word}, {axis})")
        write(
            *(
                f"{counter} = tl.full(({tile},), reduce_size, {state.dtype(counter)})"
                for counter in self._implied(state)
            )
        )

    def _locate_relayed(self, write: Writer, keep: str, in_range: str, lanes: int, axis: int) -> None:
        results, idle = ("[:, None]", "[None, :]")[:: 1 if axis else -1]
        write(
            f"slot = (keep_size * partials + {keep}){results}",
            f"wanted = {in_range}{results} & (tl.arange(0, {lanes}) == 0){idle}",
        )

    def _slot(self, result: str, part: str) -> str:
        return f"{result} * partials + {part}"

    def _stored(self, number: int, word: str) -> str:
        return f"post({_address(number, 'slot')}, {word}, wanted, tag)"

    def _loaded(self, number: int) -> str:
        return f"collect({_address(number, 'slots')}, awaited, tag, {self.together})"


def _address(number: int, slot: str) -> str:
    return f"workspace + {number} * plane + {SLOT_WORDS} * {slot}"
