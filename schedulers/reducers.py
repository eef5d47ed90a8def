"""Kinds of reduction, each as Triton source for a tuple of running state."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reducer:
    """In the templates, `{name}` is a part of the state, and `{name_a}`, `{name_b}` two to be merged."""

    state: tuple[str, ...]
    identity: tuple[float, ...]
    update: tuple[str, ...]
    """Takes `{value}` into a lane where `mask` is set. The lane has taken `{seen}` values before."""
    merge: tuple[str, ...]
    counter: str | None = None
    """The part that counts values. The schedule knows each lane's count, so `update` need not keep it."""

    @property
    def uncounted(self) -> int:
        """Parts of the state beside the counter."""
        return len(self.state) - (self.counter is not None)


SUM = Reducer(
    state=("total",),
    identity=(0.0,),
    update=("{total} = tl.where(mask, {total} + {value}, {total})",),
    merge=("{total} = {total_a} + {total_b}",),
)

# Deviations are taken from the running mean, so neither a large mean nor an outlier cancels.
WELFORD = Reducer(
    state=("count", "mean", "squares"),
    identity=(0.0, 0.0, 0.0),
    counter="count",
    update=(
        "share = reciprocal({seen} + 1, {acc})",
        "delta = {value} - {mean}",
        "{mean} = tl.where(mask, {mean} + delta * share, {mean})",
        "{squares} = tl.where(mask, {squares} + delta * (1.0 - share) * delta, {squares})",
    ),
    merge=(
        "{count} = {count_a} + {count_b}",
        # An exact 1 beside an empty side keeps the mean of constant data exact.
        "share = tl.where({count_a} == 0.0, 1.0, ratio({count_b}, {count}))",
        "delta = {mean_b} - {mean_a}",
        "{mean} = {mean_a} + delta * share",
        "{squares} = {squares_a} + {squares_b} + delta * ({count_a} * share) * delta",
    ),
)
