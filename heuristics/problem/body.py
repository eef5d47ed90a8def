"""What a fusion does with each element, as far as that bears on its schedule."""

from dataclasses import dataclass

# A plain normalization takes up to this many instructions an element, and memory hides them all.
LIGHT_INSTRUCTIONS = 24


@dataclass(frozen=True, kw_only=True)
class Body:
    """`schedulers.plan` reads these facts off a fusion. The defaults describe a plain normalization."""

    instructions: int = 0
    """For one element, in all passes together."""
    kept_itemsizes: tuple[int, ...] | None = None
    """The bytes of each value that later passes need of an element, such as the sum of two inputs.
    None if they need the inputs themselves."""
    row_values: int = 0
    """The most values that a pass keeps for each result: running state, a mean, a gain."""
    variance: bool = False
    """Whether a reduction is a running variance, whose states are slow to merge."""
    state_itemsize: int = 4
    """The bytes of the widest running state. A sum of integers has 8."""
    regathered_bytes: int = 0
    """What an element loads from tables that it has loaded from already, as of a row's other half."""

    @property
    def extra_instructions(self) -> int:
        return max(0, self.instructions - LIGHT_INSTRUCTIONS)
