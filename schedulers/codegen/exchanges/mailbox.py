"""Exchanges with no barrier: blocks post tagged partials, and poll for the ones that they need.

A barrier takes a fence, an atomic, a poll and a read, each a trip to L2. This takes a store and a poll.
"""

from schedulers.codegen.addressing.columns import Columns
from schedulers.codegen.exchanges.words import WordExchange
from schedulers.codegen.maths.state import StageState
from schedulers.codegen.signature import Size
from schedulers.ir.fusion import Fusion

SLOT_WORDS = 2  # a word of state and its tag


class Mailbox(WordExchange):
    """The workspace is [word of state, result, partial] slots, with room to relay each result.

    The tag is a random salt from the launch, plus the block's count of launches, which tells one replay of
    a CUDA graph from the next. So the workspace needs no clearing.
    """

    cooperative = tagged = True

    def __init__(self, columns: Columns, fusion: Fusion) -> None:
        super().__init__(columns, fusion)
        geometry = self.geometry
        plane = SLOT_WORDS * geometry.results * (geometry.partials + 1)
        self.sizes["plane"] = Size(plane)
        self.workspace_elements, self.flag_words = plane * sum(self.words), geometry.blocks + 1

    def spare_flag(self) -> int:
        # Every mailbox has it, since launches with as many flags share them.
        return self.geometry.blocks

    def begin_block(self) -> None:
        self.code.let(launch_count="flags + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)")
        self.code.let(launches="tl.load(launch_count)")
        self.code.let(tag="salt + launches")

    def end_block(self) -> None:
        self.code.barrier("every thread has read the count")
        self.code.do("tl.store(launch_count, launches + 1)")

    def _slot(self, result: str, part: str) -> str:
        return f"{result} * partials + {part}"

    def _stored(self, number: int, word: str) -> str:
        return f"post({_address(number, 'slot')}, {word}, wanted, tag)"

    def _loaded(self, number: int) -> str:
        return f"collect({_address(number, 'slots')}, awaited, tag, {self.together})"


class RelayedMailbox(Mailbox):
    """Each result is merged by one block, which posts it for the others.

    That is one more trip, but far fewer reads where there are many partials.
    """

    waits = 2

    def wait(self, state: StageState) -> None:
        first, end = self.columns.share_of_team(self.merged)
        with self.phases.during(state.index, waits=1):
            self.code.let(own=f"{first} + tl.arange(0, {self.merged})")
            self.code.let(owned=f"own < {end}")
            self._merge(state, "own", "owned")
            self._locate_relayed("own", "owned", self.lanes, 1)
            self._post(state, "[:, None]")

    def gather(self, state: StageState) -> None:
        width = self.geometry.keep_tile
        # The sum over idle lanes keeps Triton from polling again in every thread that uses the result.
        # It runs across the tile's reduced axis: along it, the polling would take on the tile's layout.
        axis = 1 - self.addressing.reduce_axis
        self._locate_relayed("keep", "in_range", max(2, self.geometry.threads // width), axis)
        for number, names in self._words(state):
            word = f"collect({_address(number, 'slot')}, wanted, tag, 1)"
            self._unpack(state, names, "", f"tl.sum({word}, {axis})")
        for counter in self._implied(state):
            self.code.assign(counter, f"tl.full(({width},), reduce_size, {state.dtype(counter)})")

    def _locate_relayed(self, results: str, valid: str, lanes: int, axis: int) -> None:
        each, idle = ("[:, None]", "[None, :]")[:: 1 if axis else -1]
        self.code.let(slot=f"(keep_size * partials + {results}){each}")
        self.code.let(wanted=f"{valid}{each} & (tl.arange(0, {lanes}) == 0){idle}")


def _address(number: int, slot: str) -> str:
    return f"workspace + {number} * plane + {SLOT_WORDS} * {slot}"
