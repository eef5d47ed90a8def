"""What the suite of regions found, as figures and as text."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from math import isnan
from statistics import median
from typing import Any

from shmoo.backend_bench.printing import figure, geomean, kernel_lines
from shmoo.results.comparison import ratio

# A tensor's error is pointed out from this multiple of stock's, unless it is no more than fp32's rounding.
NOTED_ERROR_RATIO, FP32_ERROR = 2.0, 1e-6
HEADING = (
    f"{'':40}{'time, µs':>18}{'':9}{'outputs, error':>18}{'gradients, error':>18}{'peak, MiB':>14}\n"
    f"{'':40}{'stock':>9}{'fused':>9}{'speed-up':>9}{'    stock    fused' * 2}{'stock':>7}{'fused':>7}  taken"
)


@dataclass
class Side:
    errors: dict[str, float]
    """Of each output and gradient: |found - float64| / |float64|."""
    rounds_us: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    kernels_us: dict[str, float] = field(default_factory=dict)

    @property
    def time_us(self) -> float | None:
        return median(self.rounds_us) if self.rounds_us else None

    def worst_error(self, kind: str) -> float | None:
        errors = [error for name, error in self.errors.items() if name.startswith(kind)]
        return max(errors, key=lambda error: (isnan(error), error), default=None)


@dataclass
class CaseResult:
    name: str
    failure: str | None = None
    card: str | None = None
    same_mask: bool | None = None
    """Whether dropout drops the same elements on both sides, from the same seed."""
    decisions: list[dict[str, Any]] = field(default_factory=list)
    stock: Side | None = None
    fused: Side | None = None

    @property
    def speedup(self) -> float | None:
        return ratio(self.stock.time_us, self.fused.time_us) if self.stock and self.fused else None

    @property
    def memory_ratio(self) -> float | None:
        return ratio(self.fused.peak_bytes, self.stock.peak_bytes) if self.stock and self.fused else None

    @property
    def warnings(self) -> list[str]:
        if self.stock is None or self.fused is None:
            return []
        return ["dropout's mask is not stock's"] * (self.same_mask is False) + [
            f"the error of the {name} is {error:.1e}, and stock's is {self.stock.errors[name]:.1e}"
            for name, error in self.fused.errors.items()
            if not error <= max(NOTED_ERROR_RATIO * self.stock.errors[name], FP32_ERROR)
        ]

    def to_dict(self) -> dict[str, Any]:
        record = {"name": self.name, "speedup": self.speedup, "memory_ratio": self.memory_ratio}
        whole: dict[str, Any] = record | {"warnings": self.warnings} | asdict(self)
        for name, side in (("stock", self.stock), ("fused", self.fused)):
            if side:
                whole[name]["time_us"] = side.time_us
        return whole


def case_text(result: CaseResult, profile: bool) -> str:
    stock, fused = result.stock, result.fused
    if stock is None or fused is None:
        return f"{result.name} failed in {result.failure}"
    sides = (stock, fused)
    cells = [figure(side.time_us, ".1f") for side in sides] + [figure(result.speedup, ".3f")]
    cells += [figure(side.worst_error(kind), ".1e") for kind in ("output", "gradient") for side in sides]
    peaks = "".join(f"{figure(ratio(side.peak_bytes, 2**20), '.0f'):>7}" for side in sides)
    taken = f"{sum(decision['taken'] for decision in result.decisions)} of {len(result.decisions)}"
    lines = [f"{result.name:40}{''.join(f'{cell:>9}' for cell in cells)}{peaks}  {taken}"]
    lines += [f"  Warning: {warning}" for warning in result.warnings]
    lines += ["  Both sides drop the same elements."] * bool(result.same_mask)
    if profile:
        lines += kernel_lines("stock", stock.kernels_us, "µs") + kernel_lines("fused", fused.kernels_us, "µs")
        lines += [f"  {decision['text']}" for decision in result.decisions]
    return "\n".join(lines)


def summary(results: Sequence[CaseResult]) -> dict[str, Any]:
    speedups = [result.speedup for result in results if result.speedup]
    return {"geomean_speedup": geomean(speedups), "worst_speedup": min(speedups, default=None)}


def summary_text(results: Sequence[CaseResult]) -> str:
    lines = [f"{result.name}: failed" for result in results if result.failure]
    lines += [f"{result.name}: {warning}" for result in results for warning in result.warnings]
    if timed := [result for result in results if result.speedup]:
        slowest = min(timed, key=lambda result: result.speedup or 0)
        largest = max(timed, key=lambda result: result.memory_ratio or 0)
        lines += [
            f"Geometric mean of {len(timed)} of {len(results)} cases: "
            f"{summary(results)['geomean_speedup']:.3f}× stock torch.compile, on {slowest.card}",
            f"Worst time: {slowest.speedup:.3f}× in {slowest.name}",
            f"Worst memory: {figure(largest.memory_ratio, '.3f')} of stock's in {largest.name}",
        ]
    return "\n".join(["", *lines])
