"""What a training benchmark found."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from math import isfinite
from statistics import median
from typing import Any

from shmoo.backend_bench.printing import geomean
from shmoo.backend_bench.sides import shares
from shmoo.backend_bench.training.recipe import Recipe
from shmoo.results.comparison import ratio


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
        return median(self.rounds_ms) if self.rounds_ms else None

    @property
    def step_without_graphs_ms(self) -> float | None:
        return median(self.rounds_without_graphs_ms) if self.rounds_without_graphs_ms else None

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
class ModelResult:
    recipe: Recipe
    failure: str | None = None
    card: str | None = None
    decisions: list[dict[str, Any]] = field(default_factory=list)
    reference_losses: list[float] = field(default_factory=list)
    stock: Side | None = None
    fused: Side | None = None

    def _stock_over_fused(self, figure: str) -> float | None:
        return ratio(getattr(self.stock, figure, None), getattr(self.fused, figure, None))

    @property
    def speedup(self) -> float | None:
        return self._stock_over_fused("step_ms")

    @property
    def speedup_without_graphs(self) -> float | None:
        return self._stock_over_fused("step_without_graphs_ms")

    @property
    def memory_ratio(self) -> float | None:
        return ratio(self.fused.peak_bytes, self.stock.peak_bytes) if self.stock and self.fused else None

    @property
    def compile_ratio(self) -> float | None:
        return ratio(1, self._stock_over_fused("compile_seconds"))

    def to_dict(self) -> dict[str, Any]:
        record: dict[str, Any] = asdict(self.recipe)
        ratios = ("speedup", "speedup_without_graphs", "memory_ratio", "compile_ratio")
        record |= {name: getattr(self, name) for name in ratios}
        record |= {name: value for name, value in asdict(self).items() if name != "recipe"}
        for name, side in (("stock", self.stock), ("fused", self.fused)):
            if side:
                record[name] |= {f: getattr(side, f) for f in ("step_ms", "step_without_graphs_ms", "shares")}
                record[name]["loss_gap"] = side.loss_gap(self.reference_losses)
        return record


def summary(results: Sequence[ModelResult]) -> dict[str, float | None]:
    return {
        "geomean_speedup": geomean(result.speedup for result in results),
        "geomean_speedup_without_graphs": geomean(result.speedup_without_graphs for result in results),
    }
