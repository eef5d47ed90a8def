"""An exchange inside a cluster: a few blocks that start together, and can read each other's shared memory."""

from heuristics.model.resources import WORD_BYTES, copied_bytes
from schedulers.codegen.addressing.columns import Columns
from schedulers.codegen.exchanges.words import WordExchange
from schedulers.codegen.maths.state import StageState
from schedulers.ir.fusion import Fusion


class Cluster(WordExchange):
    """A block leaves its words in its own shared memory. After the cluster's barrier, the others read them.

    They lie below any tiles there, as [entrance's parity, word, result]. A block may leave its next
    entrance's words while a slower one still reads the last, but the barrier lets it get no further ahead.
    A cluster's blocks always start together, so it needs no cooperative launch.
    """

    skips_l2 = True

    def __init__(self, columns: Columns, fusion: Fusion) -> None:
        super().__init__(columns, fusion)
        self.cluster = self.addressing.grid.splits

    def spare_flag(self) -> int:
        self.flag_words = 1
        return 0

    def begin_block(self) -> None:
        self.code.do("declare_shared_memory(tiles < 0)")

    def wait(self, state: StageState) -> None:
        self.code.do("release_words()")
        self.code.do("await_cluster()")

    def end_block(self) -> None:
        self.code.do("await_cluster()", "a block's shared memory must outlast the others' reads")

    def _slot(self, result: str, part: str) -> str:
        return f"{result} % {self.merged}"

    def _stored(self, number: int, word: str) -> str:
        return f"leave_word({self._depth(number, 'slot')}, {word}, wanted, tile)"

    def _loaded(self, number: int) -> str:
        return f"fetch_word({self._depth(number, 'slots')}, part, awaited, tile)"

    def _depth(self, number: int, slot: str) -> str:
        parity = f"tile // groups % 2 * {sum(self.words)} + " * self.addressing.grid.reentrant
        place = f"({parity}{number}) * {self.merged} + {slot}"
        return f"{copied_bytes(self.geometry)} - {WORD_BYTES} * ({place})"
