"""What the backend did with each reduction, and what else it changed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from heuristics import ReductionParams
from heuristics.display import printable
from schedulers.fuser.reporting.pages import Page, shape_text
from schedulers.fuser.reporting.summary import summary


@dataclass(frozen=True)
class Decision:
    """One call that reduces, such as a layer norm. With dynamic shapes, the figures are the first call's."""

    layer: str
    op: str
    """It ends in "_backward" for a gradient's reductions, unless they went the way of the forward's."""
    shape: tuple[int, ...]
    taken: bool
    fused: tuple[str, ...] = ()
    """The other ops in its kernel, such as "add" and "relu"."""
    reason: str = ""
    """Why it was left, or why something that follows it was."""
    params: ReductionParams | None = None
    backward_params: ReductionParams | None = None
    predicted_us: float = 0
    """For our kernels, forward and backward, by a cost model. Calls that share a kernel count it once."""
    predicted_inductor_us: float = 0
    """For Inductor's kernels in their place."""

    def __str__(self) -> str:
        what = f"{' + '.join((self.op, *self.fused))} {shape_text(self.shape)}"
        layer = f"layer {self.layer}" if self.layer.isdigit() else self.layer  # "taken 0" reads as a count
        lines = [f"{'taken' if self.taken else 'left '} {layer}: {what}"]
        details = {"": self.reason, "forward: ": self.params, "backward: ": self.backward_params}
        lines += [f"{title}{detail}" for title, detail in details.items() if detail]
        return "\n      ".join(map(printable, lines))


@dataclass(frozen=True)
class Change:
    """What one stage did to the ops of one layer, in one graph."""

    stage: str
    layer: str
    count: int = 1
    """The places that it changed."""


@dataclass(eq=False, repr=False)
class Report:
    """In the order of compiling."""

    decisions: list[Decision] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)

    def table(self, schedules: bool = False, rows: int | None = 10) -> Page:
        """To print, or to show in Jupyter. Equal layers share a row, and each table has at most `rows`."""
        if rows is not None and rows < 1:
            raise ValueError(f"rows must be at least 1, or None for all, not {rows}")
        return summary(self, schedules, rows)

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


class Finding(NamedTuple):
    """A decision in one graph, with `params` whichever way that graph runs."""

    decision: Decision
    call: str
    """The same in the forward and the backward graph. Empty if it is not known."""
    region: str = ""
    """The `key` of its region's `Call`, if it was taken."""


class Outcome(NamedTuple):
    """Of some stages on one graph."""

    findings: list[Finding]
    changes: list[Change]


open_reports: list[Report] = []


@contextmanager
def report() -> Iterator[Report]:
    """Collects the decisions for all that compiles inside the block. A model compiles when it is called."""
    open_reports.append(opened := Report())
    try:
        yield opened
    finally:
        open_reports.remove(opened)
