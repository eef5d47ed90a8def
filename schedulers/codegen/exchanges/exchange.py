# ruff: noqa: B027 - a subclass acts only at the moments that it needs
"""What a kernel needs from any way of sharing partial results between blocks."""

from abc import ABC, abstractmethod

from schedulers.codegen.addressing.columns import Columns
from schedulers.codegen.maths.state import StageState
from schedulers.codegen.phases import Phases
from schedulers.codegen.signature import Size


class Exchange(ABC):
    """Every output tile has its own slice of the workspace in every stage, so entrances never collide.

    Partials are merged in a fixed order, so results repeat bit for bit. The kernel calls these methods in the
    order in which they stand.
    """

    waits = 1
    """Times that a block waits for others after each stage. Each wait ends a phase."""
    skips_l2 = False
    """Whether it needs no trip to L2, so that there is no long wait for other loads to hide behind."""
    cooperative = False
    """Whether its launch must have all blocks resident."""
    cluster = 1
    """The blocks that must start together as a cluster."""
    tagged = False
    """See `Program.tagged`."""
    sizes: dict[str, Size]
    workspace_dtype: str
    workspace_elements = 0
    flag_words = 0

    def __init__(self, columns: Columns) -> None:
        self.columns, self.addressing, self.code = columns, columns.addressing, columns.code
        self.geometry, self.problem = columns.geometry, columns.geometry.problem
        self.phases = Phases(self.code, self.waits)

    @abstractmethod
    def spare_flag(self) -> int:
        """Sets a flag aside at which all the grid's blocks can count themselves in, and returns its place."""

    def begin_block(self) -> None:
        """Before the loop of entrances."""

    @abstractmethod
    def publish(self, state: StageState) -> None:
        """Shares the block's partials."""

    def elect(self, state: StageState) -> str | None:
        """Source for whether this block is the one of its team that goes on; None if they all do."""
        return None

    def wait(self, state: StageState) -> None:
        """Until the team's partials can be gathered."""

    @abstractmethod
    def gather(self, state: StageState) -> None:
        """Leaves the final state of the block's results."""

    def end_block(self) -> None:
        """After the loop of entrances, in the last phase."""
