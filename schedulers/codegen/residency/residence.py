# ruff: noqa: B027 - a subclass acts only at the moments that it needs
"""What a kernel needs from any place where tiles stay between passes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import IntEnum, auto

from heuristics import Operand
from schedulers.codegen.maths.state import StageState
from schedulers.codegen.passes import Passes
from schedulers.ir.value import Value


class Turn(IntEnum):
    """The order in which the last pass takes the tiles."""

    IN_THE_WAY = auto()  # the others need their registers
    IN_L2 = auto()  # as early as they can, while they are still there
    IN_REGISTERS = auto()
    ON_CHIP = auto()
    LOOSE = auto()


class Residence(ABC):
    """Has some of a block's steps: those after the steps of the `earlier` residences.

    The kernel calls these methods in the order in which they stand, for each residence in turn.
    """

    turn: Turn
    part: str | None = None
    """The size that counts its steps, which later residences skip. See `Addressing.add_part`."""
    uses_shared_memory = False
    kept: Sequence[Value] = ()
    """Values that later passes get from the first, in place of the inputs that they are made of."""

    def __init__(self, passes: Passes, earlier: Sequence["Residence"]) -> None:
        self.passes, self.earlier = passes, earlier
        self.code, self.addressing, self.phases = passes.code, passes.addressing, passes.phases
        self.skipped = "".join(f"{residence.part} + " for residence in earlier)
        """Source that goes before the number of a step among its own, and makes that the block's."""

    def begin_block(self) -> None:
        """Before the loop of entrances."""

    def begin_tile(self) -> None:
        """In each entrance, once its results are located."""

    def load_early(self) -> None:
        """Before any pass, once the indices of gathers are known."""

    def begin_reduction(self, state: StageState) -> None:
        """Before the pass that feeds `state`, and in its phase."""

    @abstractmethod
    def reduce(self, state: StageState) -> None:
        """Takes its tiles through that pass. What has any effect must be in `phases.during(state.index)`."""

    def end_reduction(self, state: StageState) -> None:
        """After the lanes of `state` have been merged."""

    def skip_reductions(self) -> None:
        """In place of the three above, where the fusion has none."""

    @abstractmethod
    def finish(self) -> None:
        """Takes its tiles through the last pass, in its `turn` and in that pass's phase."""

    def keep(self, operand: Operand, source: str, step: str) -> None:
        """Offers a tile that the first pass of a later residence has loaded. See `Streamed`."""
