"""What the suite of regions found."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isnan
from typing import Any

from shmoo.backend_bench.results import Result, geomean, typical

# A tensor's error is pointed out from this multiple of stock's, unless it is no more than fp32's rounding.
NOTED_ERROR_RATIO, FP32_ERROR = 2.0, 1e-6


@dataclass
class Side:
    errors: dict[str, float]
    """Of each output and gradient: |found - float64| / |float64|."""
    rounds_us: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    kernels_us: dict[str, float] = field(default_factory=dict)

    @property
    def time_us(self) -> float | None:
        return typical(self.rounds_us)

    def worst_error(self, kind: str) -> float | None:
        errors = [error for name, error in self.errors.items() if name.startswith(kind)]
        return max(errors, key=lambda error: (isnan(error), error), default=None)


@dataclass
class CaseResult(Result):
    DERIVED, DERIVED_OF_SIDE = ("speedup", "memory_ratio", "warnings"), ("time_us",)

    name: str
    same_mask: bool | None = None
    """Whether dropout drops the same elements on both sides, from the same seed."""
    stock: Side | None = None
    fused: Side | None = None

    @property
    def speedup(self) -> float | None:
        return self.stock_over_fused("time_us")

    @property
    def warnings(self) -> list[str]:
        if self.stock is None or self.fused is None:
            return []
        return ["dropout's mask is not stock's"] * (self.same_mask is False) + [
            f"the error of the {name} is {error:.1e}, and stock's is {self.stock.errors[name]:.1e}"
            for name, error in self.fused.errors.items()
            if not error <= max(NOTED_ERROR_RATIO * self.stock.errors[name], FP32_ERROR)
        ]


def summary(results: Sequence[CaseResult]) -> dict[str, Any]:
    speedups = [result.speedup for result in results if result.speedup]
    return {"geomean_speedup": geomean(speedups), "worst_speedup": min(speedups, default=None)}
