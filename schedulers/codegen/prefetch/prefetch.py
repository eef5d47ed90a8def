"""What a kernel needs from any way to fetch tiles ahead. The plain way leaves it to Triton."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from heuristics import Operand
from schedulers.codegen.addressing.tiles import Addressing, Tile
from schedulers.codegen.signature import Size


class Prefetch:
    """Triton pipelines a loop, and keeps the loads of some iterations in flight. One stage is no pipeline.

    A subclass fetches by itself, for a block that holds all its tiles in registers. The kernel calls these
    methods in the order in which they stand.
    """

    inputs: Sequence[Operand] = ()
    """Those that it brings on chip in each entrance."""
    in_runs: Sequence[Operand] = ()
    """Those that it moves in the widest accesses, whatever the tile's vectors are."""
    reuses_at_once = False
    """Whether all tiles of `inputs` must be read within `loading`, after which others take their place."""
    uses_shared_memory = False

    def __init__(self, addressing: Addressing, step_stages: int = 1, entrance_stages: int = 1) -> None:
        """The stages are those of the loop over streamed steps, and of the loop of entrances."""
        self.addressing, self.code, self.geometry = addressing, addressing.code, addressing.geometry
        self.step_stages, self.entrance_stages = step_stages, entrance_stages

    def sizes(self) -> dict[str, Size]:
        return {}

    def begin_block(self) -> None:
        """Before the loop of entrances."""

    def enter(self, loaded: Sequence[Operand]) -> None:
        """First in each entrance, which will read the operands that are `loaded`."""

    def begin_tile(self) -> None:
        """Once the entrance's results are located."""

    def loading(self) -> AbstractContextManager[None]:
        """Around the first loads of the held tiles."""
        return nullcontext()

    def read(self, operand: Operand, step: str, tile: Tile) -> str | None:
        """Source for a held tile, if it is one of `inputs`."""
        return None

    def write(self, operand: Operand, step: str, source: str, tile: Tile) -> bool:
        """Takes a tile of an output, and says so, if that leaves the way that the inputs came."""
        return False

    def end_tile(self) -> None:
        """After the last pass."""
