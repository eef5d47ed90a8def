"""For blocks that wait for each other, whose loop Triton cannot pipeline.

While a block works on one entrance's tiles, it copies the next one's into shared memory.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from heuristics import Operand
from schedulers.codegen.addressing.slots import Slots
from schedulers.codegen.addressing.tiles import Addressing, Tile
from schedulers.codegen.prefetch.prefetch import Prefetch
from schedulers.codegen.signature import Size


class NextTiles(Prefetch):
    reuses_at_once = uses_shared_memory = True

    def __init__(self, addressing: Addressing, steps: int) -> None:
        super().__init__(addressing)
        self.inputs, self._steps = addressing.problem.large_inputs, steps
        self._slots = Slots(addressing, self.inputs, "copies")

    def sizes(self) -> dict[str, Size]:
        return {"copies": Size(self._steps)}  # as a constant it would unroll them, with registers for each

    def begin_block(self) -> None:
        self._slots.start_copies("group")

    def enter(self, loaded: Sequence[Operand]) -> None:
        # The same value, but the compiler no longer keeps each tile's offset from one entrance to the next.
        self.code.let(span=f"(splits + (tile < 0).to(tl.int32)) * {self.geometry.reduce_tile}")

    @contextmanager
    def loading(self) -> Iterator[None]:
        self.code.do("await_copies()")
        yield
        self.code.barrier("these tiles are in registers, and the next can take their place")
        with self.code.when("tile + groups < tiles"):
            self._slots.start_copies("(tile + groups)")

    def read(self, operand: Operand, step: str, tile: Tile) -> str | None:
        return self._slots.read(operand, step, tile) if operand in self.inputs else None
