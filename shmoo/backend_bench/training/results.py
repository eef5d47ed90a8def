"""What a training benchmark found."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isfinite
from typing import Any

from shmoo.backend_bench.results import Result, geomean, typical
from shmoo.backend_bench.sides import shares
from shmoo.backend_bench.training.recipe import Recipe


@dataclass
class Side:
    losses: list[float]
    compile_seconds: float
    peak_bytes: int | None = None
    errors: dict[str, float] = field(default_factory=dict)
    """Of the first step's outputs, gradients and running statistics: |found - fp32| / |fp32|."""
    rounds_ms: list[float] = field(default_factory=list)
    rounds_without_graphs_ms: list[float] = field(default_factory=list)
    kernels_ms: dict[str, float] = field(default_factory=dict)

    @property
    def step_ms(self) -> float | None:
        return typical(self.rounds_ms)

    @property
    def step_without_graphs_ms(self) -> float | None:
        return typical(self.rounds_without_graphs_ms)

    @property
    def shares(self) -> dict[str, float]:
        return shares(self.kernels_ms)

    def loss_gap(self, reference: Sequence[float]) -> float | None:
        """The farthest that the loss strays from the reference's."""
        if not reference:
            return None
        gaps = [abs(own - other) for own, other in zip(self.losses, reference, strict=True)]
        return max(gaps) if all(map(isfinite, gaps)) else float("nan")


@dataclass
class ModelResult(Result):
    DERIVED = ("speedup", "speedup_without_graphs", "memory_ratio", "compile_ratio", "gap_to_stock")
    DERIVED_OF_SIDE = ("step_ms", "step_without_graphs_ms", "shares")

    recipe: Recipe
    reference_losses: list[float] = field(default_factory=list)
    stock: Side | None = None
    fused: Side | None = None

    @property
    def speedup(self) -> float | None:
        return self.stock_over_fused("step_ms")

    @property
    def speedup_without_graphs(self) -> float | None:
        return self.stock_over_fused("step_without_graphs_ms")

    @property
    def gap_to_stock(self) -> float | None:
        """The farthest that our loss strays from stock's."""
        return self.fused.loss_gap(self.stock.losses) if self.stock and self.fused else None

    def to_dict(self) -> dict[str, Any]:
        record = super().to_dict()
        for name, side in (("stock", self.stock), ("fused", self.fused)):
            if side:
                record[name]["loss_gap"] = side.loss_gap(self.reference_losses)
        return {**record.pop("recipe"), **record}


def summary(results: Sequence[ModelResult]) -> dict[str, float | None]:
    return {
        "geomean_speedup": geomean(result.speedup for result in results),
        "geomean_speedup_without_graphs": geomean(result.speedup_without_graphs for result in results),
    }
