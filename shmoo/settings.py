"""How a sweep searches and times."""

import math
from dataclasses import dataclass
from pathlib import Path

from shmoo.sizes.size import DTYPES
from shmoo.workload import DIRECTIONS

CHOICES = {
    "search": ("walk", "exhaustive"),
    "timer": ("spaced", "graph", "events", "profiler"),
    "l2": ("rotate", "warm", "cold"),
    "direction": ("both", *DIRECTIONS),
    "dtype": DTYPES,
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    budget: float | None = None
    """Seconds for the whole sweep, start-up included."""
    search: str = "walk"
    timer: str = "spaced"
    l2: str = "rotate"
    timing_ms: float = 3.0
    """For the warm-up and the repeats of one measurement."""
    timeout: float = 60.0
    """Seconds after which a candidate counts as hung."""
    direction: str = "both"
    dtype: str | None = None
    """By default a size's own; else fp16 for batch norm, and bf16 for the other ops."""
    peers: bool = True
    fresh: bool = False
    dump: Path | None = None
    ray: str | None = None

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in (*choices, getattr(Settings, name)):
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        for name in ("timing_ms", "timeout", *(() if self.budget is None else ("budget",))):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive number, not {value!r}")
        if self.dump is not None:
            object.__setattr__(self, "dump", Path(self.dump))

    @property
    def directions(self) -> tuple[str, ...]:
        return DIRECTIONS if self.direction == "both" else (self.direction,)
