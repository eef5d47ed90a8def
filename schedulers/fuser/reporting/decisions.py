"""What the backend did with each reduction, and what else it changed."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from heuristics import ReductionParams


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

    def __str__(self) -> str:
        what = f"{' + '.join((self.op, *self.fused))} {'×'.join(map(str, self.shape))}"
        layer = f"layer {self.layer}" if self.layer.isdigit() else self.layer  # "taken 0" reads as a count
        lines = [f"{'taken' if self.taken else 'left '} {layer}: {what}"]
        details = {"": self.reason, "forward: ": self.params, "backward: ": self.backward_params}
        return "\n      ".join(lines + [f"{title}{detail}" for title, detail in details.items() if detail])


@dataclass(frozen=True)
class Change:
    """What one stage did to the ops of one layer, in one graph."""

    stage: str
    layer: str
    count: int = 1
    """The places that it changed."""


@dataclass(eq=False)
class Report:
    """In the order of compiling."""

    decisions: list[Decision] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)

    def __str__(self) -> str:
        taken, counts = sum(decision.taken for decision in self.decisions), Counter[str]()
        for change in self.changes:
            counts[change.stage] += change.count
        stages = [f"stage {name}: {n} {'place' if n == 1 else 'places'}" for name, n in counts.items()]
        summary = f"{taken} taken, {len(self.decisions) - taken} left"
        return "\n".join([*map(str, self.decisions), *stages, summary])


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
