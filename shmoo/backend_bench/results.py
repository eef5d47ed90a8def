"""What every benchmark finds for an entry."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from statistics import geometric_mean, median
from typing import Any, ClassVar

from shmoo.backend_bench.sides import FUSED, SIDES, STOCK
from shmoo.results.comparison import ratio


@dataclass(kw_only=True)
class Result:
    """A subclass adds the fields `stock` and `fused`, with each side's figures."""

    DERIVED: ClassVar[tuple[str, ...]]
    """The properties that its JSON has beside the fields."""
    DERIVED_OF_SIDE: ClassVar[tuple[str, ...]]

    failure: str | None = None
    """The first line is the cause."""
    card: str | None = None
    decisions: list[dict[str, Any]] = field(default_factory=list)

    @property
    def is_our_fault(self) -> bool:
        return self.failure is not None

    @property
    def taken(self) -> str:
        return f"{sum(decision['taken'] for decision in self.decisions)} of {len(self.decisions)}"

    @property
    def memory_ratio(self) -> float | None:
        return self.fused_over_stock("peak_bytes")

    @property
    def compile_ratio(self) -> float | None:
        return self.fused_over_stock("compile_seconds")

    def fused_over_stock(self, figure: str) -> float | None:
        return ratio(self._of(FUSED, figure), self._of(STOCK, figure))

    def stock_over_fused(self, figure: str) -> float | None:
        return ratio(self._of(STOCK, figure), self._of(FUSED, figure))

    def _of(self, side: str, figure: str) -> Any:
        return (figures := getattr(self, side)) and getattr(figures, figure)

    def store(self, figure: str, by_side: Mapping[str, Any]) -> None:
        for side in SIDES:
            setattr(getattr(self, side), figure, by_side[side])

    def to_dict(self) -> dict[str, Any]:
        record: dict[str, Any] = {name: getattr(self, name) for name in self.DERIVED} | asdict(self)
        for side in filter(record.get, SIDES):
            record[side] |= {name: self._of(side, name) for name in self.DERIVED_OF_SIDE}
        return record


def typical(rounds: list[float]) -> float | None:
    return median(rounds) if rounds else None


def geomean(speedups: Iterable[float | None]) -> float | None:
    """Over the entries that were timed."""
    timed = [speedup for speedup in speedups if speedup]
    return geometric_mean(timed) if timed else None
