"""What a training benchmark found."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from math import isfinite
from statistics import geometric_mean, median
from typing import Any

from shmoo.results.comparison import ratio
from shmoo.training.recipe import Recipe


@dataclass
class Side:
    peak_bytes: int | None
    errors: dict[str, float]
    """Of the first step's outputs, gradients and running statistics: |found - fp32| / |fp32|."""
    losses: list[float]
    rounds_ms: list[float] = field(default_factory=list)
    kernels_ms: dict[str, float] = field(default_factory=dict)

    @property
    def step_ms(self) -> float | None:
        return median(self.rounds_ms) if self.rounds_ms else None

    def loss_gap(self, reference: Sequence[float]) -> float:
        """The farthest that the loss strays from the reference's."""
        gaps = [abs(own - other) for own, other in zip(self.losses, reference, strict=True)]
        return max(gaps) if all(map(isfinite, gaps)) else float("nan")


@dataclass
class ModelResult:
    recipe: Recipe
    failure: str | None = None
    card: str | None = None
    decisions: list[dict[str, Any]] = field(default_factory=list)
    reference_losses: list[float] = field(default_factory=list)
    stock: Side | None = None
    fused: Side | None = None

    @property
    def speedup(self) -> float | None:
        return ratio(self.stock.step_ms, self.fused.step_ms) if self.stock and self.fused else None

    @property
    def memory_ratio(self) -> float | None:
        return ratio(self.fused.peak_bytes, self.stock.peak_bytes) if self.stock and self.fused else None

    def to_dict(self) -> dict[str, Any]:
        record: dict[str, Any] = asdict(self.recipe)
        record |= {"speedup": self.speedup, "memory_ratio": self.memory_ratio}
        record |= {name: value for name, value in asdict(self).items() if name != "recipe"}
        for name, side in (("stock", self.stock), ("fused", self.fused)):
            if side:
                record[name] |= {"step_ms": side.step_ms, "loss_gap": side.loss_gap(self.reference_losses)}
        return record


def geomean_speedup(results: Sequence[ModelResult]) -> float | None:
    """Over the models that were timed."""
    speedups = [result.speedup for result in results if result.speedup]
    return geometric_mean(speedups) if speedups else None
