"""Kinds of reduction, each as Triton source for a tuple of running state."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

# Assignments, each as its targets and its source. A target that is no part of the state is a temporary.
Template = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Reducer:
    """In a template, `{name}` is a part or a temporary. `{name_a}` and `{name_b}` are two to be merged."""

    name: str
    state: tuple[str, ...]
    identity: tuple[float, ...]
    update: Template
    """Takes `{value}` into a lane where `{mask}` is set. The lane has taken `{seen}` values before."""
    merge: Template
    counter: str | None = None
    """The part that counts values. The schedule knows each lane's count, so `update` need not keep it."""
    index: str | None = None
    """The part that holds an element's number. It is an integer, which `update` gets as `{number}`."""
    on_integers: Literal["as floats", "as they are", "as int64"] = "as floats"
    """How it takes integers and bools."""
    by_vector: Template = ()
    """As `update`, for a lane that takes `{vector}` neighbouring values at once."""
    rescales: bool = False
    """Whether each update corrects the sums so far, which `by_vector` does only once for all its values."""
    instructions: int = 2
    inputs: int = 1
    """The values that it takes of each element. `update` has them as `{value0}` and so on."""
    layout: Any = None
    """For a reducer that a rewrite has made to measure, what each part of the state means."""

    @property
    def uncounted(self) -> int:
        """Parts of the state beside the counter."""
        return len(self.state) - (self.counter is not None)


# A vector is masked as a whole, so it is enough to keep the old state where it is not `live`.
LIVE = ("live", "largest(vectors({mask}.to(tl.int32), {vector}), 2) != 0")
AS_VECTORS = (LIVE, ("terms", "vectors(tl.broadcast({value}, {mask})[0], {vector})"))

SUM = Reducer(
    name="sum",
    state=("total",),
    identity=(0.0,),
    update=(("total", "tl.where({mask}, {total} + {value}, {total})"),),
    merge=(("total", "{total_a} + {total_b}"),),
    on_integers="as int64",
    by_vector=(*AS_VECTORS, ("total", "tl.where({live}, {total} + tl.sum({terms}, 2), {total})")),
)

PRODUCT = Reducer(
    name="product",
    state=("product",),
    identity=(1.0,),
    update=(("product", "tl.where({mask}, {product} * {value}, {product})"),),
    merge=(("product", "{product_a} * {product_b}"),),
    on_integers="as int64",
)

# Deviations are taken from the running mean, so neither a large mean nor an outlier cancels.
WELFORD = Reducer(
    name="welford",
    state=("count", "mean", "squares"),
    identity=(0.0, 0.0, 0.0),
    counter="count",
    instructions=4,
    update=(
        ("share", "reciprocal({seen} + 1, {acc})"),
        ("delta", "{value} - {mean}"),
        ("mean", "tl.where({mask}, {mean} + {delta} * {share}, {mean})"),
        ("squares", "tl.where({mask}, {squares} + {delta} * (1.0 - {share}) * {delta}, {squares})"),
    ),
    merge=(
        ("count", "{count_a} + {count_b}"),
        # An exact 1 beside an empty side keeps the mean of constant data exact.
        ("share", "tl.where({count_a} == 0.0, 1.0, ratio({count_b}, {count}))"),
        ("delta", "{mean_b} - {mean_a}"),
        ("mean", "{mean_a} + {delta} * {share}"),
        ("squares", "{squares_a} + {squares_b} + {delta} * ({count_a} * {share}) * {delta}"),
    ),
)

# An infinity makes the running mean above NaN. This one stays infinite, as a sum would, at a cost of two
# instructions. It stands in for a mean that was written as a sum.
WELFORD_WITH_INFINITIES = replace(
    WELFORD,
    name="welford_with_infinities",
    instructions=6,
    update=(
        *WELFORD.update[:2],
        ("moved", 'tl.where(tl.abs({delta}) < float("inf"), {mean} + {delta} * {share}, {mean} + {value})'),
        ("mean", "tl.where({mask}, {moved}, {mean})"),
        *WELFORD.update[3:],
    ),
    merge=(
        *WELFORD.merge[:3],
        (
            "mean",
            'tl.where(tl.abs({delta}) < float("inf"), {mean_a} + {delta} * {share}, {mean_a} + {mean_b})',
        ),
        *WELFORD.merge[4:],
    ),
)
VARIANCES = (WELFORD, WELFORD_WITH_INFINITIES)

MAX = Reducer(
    name="max",
    state=("peak",),
    identity=(-math.inf,),
    update=(("peak", "tl.where({mask}, maximum({peak}, {value}), {peak})"),),
    merge=(("peak", "maximum({peak_a}, {peak_b})"),),
    on_integers="as they are",
    by_vector=(
        *AS_VECTORS,
        ("peak", "tl.where({live}, maximum({peak}, largest({terms}, 2)), {peak})"),
    ),
)

ARGMAX = Reducer(
    name="argmax",
    state=("best", "first"),
    identity=(-math.inf, math.inf),
    index="first",
    on_integers="as they are",
    instructions=6,
    update=(
        ("wins", "{mask} & precedes({value}, {number}, {best}, {first})"),
        ("best, first", "tl.where({wins}, {value}, {best}), tl.where({wins}, {number}, {first})"),
    ),
    merge=(
        ("wins", "precedes({best_b}, {first_b}, {best_a}, {first_a})"),
        ("best, first", "tl.where({wins}, {best_b}, {best_a}), tl.where({wins}, {first_b}, {first_a})"),
    ),
)

# The sum of exp(value - peak). Only the smaller side is rescaled, which takes one exponential, and equal
# infinities are no distance apart, so a part that is all -inf leaves no NaN.
EXPONENTIALS = Reducer(
    name="exponentials",
    state=("peak", "total"),
    identity=(-math.inf, 0.0),
    update=(
        ("gap", "tl.where({value} == {peak}, 0.0, {value} - {peak})"),
        ("scale", "decay({gap})"),
        (
            "total",
            "tl.where({mask}, tl.where({gap} > 0.0, {total} * {scale} + 1.0, {total} + {scale}), {total})",
        ),
        ("peak", "tl.where({mask}, maximum({peak}, {value}), {peak})"),
    ),
    merge=(
        ("gap", "tl.where({peak_b} == {peak_a}, 0.0, {peak_b} - {peak_a})"),
        ("scale", "decay({gap})"),
        ("total", "tl.where({gap} > 0.0, {total_a} * {scale} + {total_b}, {total_a} + {total_b} * {scale})"),
        ("peak", "maximum({peak_a}, {peak_b})"),
    ),
    # One rescaling serves a whole vector, which halves the instructions of a long row.
    by_vector=(
        *AS_VECTORS,
        ("highest", "maximum({peak}, largest({terms}, 2))"),
        ("base", 'tl.where(tl.abs({highest}) == float("inf"), 0.0, {highest})'),
        (
            "more",
            "{total} * quick_exp({peak} - {base}) + tl.sum(quick_exp({terms} - {base}[:, :, None]), 2)",
        ),
        ("total, peak", "tl.where({live}, {more}, {total}), tl.where({live}, {highest}, {peak})"),
    ),
    rescales=True,
    instructions=7,
)

REDUCERS = {reducer.name: reducer for reducer in (SUM, PRODUCT, WELFORD, MAX, ARGMAX, EXPONENTIALS)}
