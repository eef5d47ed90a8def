"""What the suite of regions found."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isnan
from typing import Any

from shmoo.backend_bench.results import Result, geomean, typical
from shmoo.results.comparison import ratio

# A tensor's error is pointed out from this multiple of stock's, unless it is no more than fp32's rounding.
NOTED_ERROR_RATIO, FP32_ERROR = 2.0, 1e-6
# Rounding to bf16, even in a sum of many terms, stays under this.
OTHER_MATHS = 0.1


@dataclass
class Side:
    errors: dict[str, float]
    """Of each output and gradient: |found - float64| / |float64|."""
    rounds_us: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    extra_bytes: int | None = None
    """The peak without the inputs and their tangents."""
    kernels_us: dict[str, float] = field(default_factory=dict)

    @property
    def time_us(self) -> float | None:
        return typical(self.rounds_us)

    def worst_error(self, kind: str) -> float | None:
        errors = [error for name, error in self.errors.items() if name.startswith(kind)]
        return max(errors, key=lambda error: (isnan(error), error), default=None)


@dataclass
class Liger:
    rounds_us: list[float]
    fused_rounds_us: list[float]
    """Ours, timed in the same way: without CUDA graphs."""
    extra_bytes: int
    distances: dict[str, float]
    """Of each output and gradient from stock's."""


@dataclass
class CaseResult(Result):
    DERIVED = ("speedup", "limit_us", "over_limit", "speedup_over_liger", "memory_ratio", "warnings")
    DERIVED_OF_SIDE = ("time_us",)

    name: str
    same_mask: bool | None = None
    """Whether dropout drops the same elements on both sides, from the same seed."""
    stock: Side | None = None
    fused: Side | None = None
    limit_rounds_us: list[float] = field(default_factory=list)
    liger: Liger | None = None

    @property
    def limit_us(self) -> float | None:
        return typical(self.limit_rounds_us)

    @property
    def over_limit(self) -> float | None:
        return ratio(self.fused.time_us if self.fused else None, self.limit_us)

    @property
    def speedup_over_liger(self) -> float | None:
        liger = self.liger
        return ratio(typical(liger.rounds_us), typical(liger.fused_rounds_us)) if liger else None

    @property
    def speedup(self) -> float | None:
        return self.stock_over_fused("time_us")

    @property
    def warnings(self) -> list[str]:
        if self.stock is None or self.fused is None:
            return []
        return (
            ["dropout's mask is not stock's"] * (self.same_mask is False)
            + [
                f"the error of the {name} is {error:.1e}, and stock's is {self.stock.errors[name]:.1e}"
                for name, error in self.fused.errors.items()
                if not error <= max(NOTED_ERROR_RATIO * self.stock.errors[name], FP32_ERROR)
            ]
            + [
                f"Liger's {name} is {distance:.1e} from stock's, so it may work out something else"
                for name, distance in (self.liger.distances if self.liger else {}).items()
                if not distance <= OTHER_MATHS
            ]
        )


def summary(results: Sequence[CaseResult]) -> dict[str, Any]:
    speedups = [result.speedup for result in results if result.speedup]
    return {"geomean_speedup": geomean(speedups), "worst_speedup": min(speedups, default=None)}
