"""What the zoo found."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from shmoo.backend_bench.results import Result, geomean, typical
from shmoo.backend_bench.sides import outside_products
from shmoo.backend_bench.zoo import accuracy
from shmoo.backend_bench.zoo.drawing import Draw

OK, FAILED, INACCURATE, BOTH_FAIL, STOCK_FAILS, NOT_SLICED = STATUSES = (
    *("ok", "failed", "inaccurate"),
    *("stock cannot run it either", "only stock fails", "not sliced"),
)
# How the backend's reason opens when it met an error, and did not choose to leave a region.
ERROR_REASON = "it cannot be scheduled"
# A predicted time counts as good within this share of the measured one.
NEAR_PREDICTION = 0.25
RATIOS = ("speedup", "outside_speedup", "memory_ratio", "compile_ratio", "error_ratio")


@dataclass
class Side:
    """What one compiler made of a slice on a GPU."""

    compile_seconds: float | None = None
    peak_bytes: int | None = None
    rounds_us: list[float] = field(default_factory=list)
    kernels_us: dict[str, float] = field(default_factory=dict)
    errors: accuracy.Errors = field(default_factory=dict)

    @property
    def time_us(self) -> float | None:
        return typical(self.rounds_us)

    @property
    def outside_us(self) -> float | None:
        """The time in kernels other than matrix products, convolutions and attention."""
        return outside_products(self.kernels_us) if self.kernels_us else None


@dataclass
class Fitted:
    """One plan, compiled for a card that is not there."""

    name: str
    shape: list[int]
    fits: bool
    refusals: list[str]
    kernels: list[dict[str, int]]
    """The `registers`, `spill_bytes` and `shared_bytes` of each."""
    subject: dict[str, Any] | None = None
    """Its fusion and layouts, which `shmoo sweep --plans` reads."""

    def __str__(self) -> str:
        return f"{self.name} {'×'.join(map(str, self.shape))}"

    def most(self, resource: str) -> int:
        return max((kernel[resource] for kernel in self.kernels), default=0)


@dataclass
class Timed:
    """One plan, run by itself on a GPU."""

    name: str
    shape: list[int]
    predicted_us: float
    measured_us: float

    @property
    def miss(self) -> float:
        """How far the prediction is from the measurement, as a share of that."""
        return abs(self.predicted_us / self.measured_us - 1)

    @property
    def factor(self) -> float:
        """The longer of the two over the shorter."""
        return max(self.predicted_us, self.measured_us) / min(self.predicted_us, self.measured_us)


@dataclass
class SliceResult(Result):
    """Its `failure` is ours, or says why there is no slice."""

    DERIVED, DERIVED_OF_SIDE = ("name", *RATIOS), ("time_us", "outside_us")

    draw: Draw
    status: str = OK
    stock_failure: str | None = None
    model: str | None = None
    blocks: dict[str, str] = field(default_factory=dict)
    """The class of each, by its path."""
    sizes: list[list[int]] = field(default_factory=list)
    """The batch, and a language model's length. With dynamic shapes there is a second size."""
    weights: int = 0
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    plans: list[Fitted] = field(default_factory=list)
    timed: list[Timed] = field(default_factory=list)
    stock: Side = field(default_factory=Side)
    fused: Side = field(default_factory=Side)

    @property
    def name(self) -> str:
        return self.draw.name

    @property
    def is_our_fault(self) -> bool:
        return self.status in (FAILED, INACCURATE)

    @property
    def left_for_errors(self) -> list[dict[str, Any]]:
        return [decision for decision in self.decisions if decision["reason"].startswith(ERROR_REASON)]

    @property
    def speedup(self) -> float | None:
        return self.stock_over_fused("time_us")

    @property
    def outside_speedup(self) -> float | None:
        return self.stock_over_fused("outside_us")

    @property
    def worst(self) -> accuracy.Worst | None:
        return accuracy.worst(self.fused.errors, self.stock.errors)

    @property
    def error_ratio(self) -> float | None:
        return self.worst and self.worst.ratio

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"worst": self.worst and self.worst._asdict()}

    @staticmethod
    def from_dict(record: Any) -> "SliceResult":
        """Raises a ValueError for anything that `to_dict` did not give."""
        try:
            parts = {
                "draw": Draw(**record["draw"]),
                "plans": [Fitted(**plan) for plan in record["plans"]],
                "timed": [Timed(**plan) for plan in record["timed"]],
                **{side: _made_of(Side, record[side]) for side in ("stock", "fused")},
            }
            result: SliceResult = _made_of(SliceResult, record | parts)
            if result.status not in STATUSES:
                raise ValueError(f"there is no status {result.status!r}")
            summary([result])
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"it is no slice's result: {error!r}") from None
        return result


def _made_of(kind: Any, record: Any) -> Any:
    return kind(**{part.name: record[part.name] for part in fields(kind)})


def summary(results: Sequence[SliceResult]) -> dict[str, Any]:
    plans = [plan for result in results for plan in result.plans]
    timed = [plan for result in results for plan in result.timed]
    decisions = [decision for result in results for decision in result.decisions]
    return {
        "statuses": dict(Counter(result.status for result in results)),
        "reductions": len(decisions),
        "taken": sum(decision["taken"] for decision in decisions),
        "left_for_errors": sum(len(result.left_for_errors) for result in results),
        "plans": len(plans),
        "fall_backs": sum(bool(plan.refusals) for plan in plans),
        "spilling": sum(plan.most("spill_bytes") > 0 for plan in plans),
        "most_shared_bytes": max((plan.most("shared_bytes") for plan in plans), default=0),
        "timed_plans": len(timed),
        "well_predicted": sum(plan.miss <= NEAR_PREDICTION for plan in timed),
        "worst_prediction": max((plan.factor for plan in timed), default=None),
        **{f"geomean_{name}": geomean(getattr(result, name) for result in results) for name in RATIOS[:-1]},
    }
