"""What the fuser did with each normalization."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from heuristics import ReductionParams

log = logging.getLogger("schedulers.fuser")


@dataclass(frozen=True)
class Decision:
    """One normalization. With dynamic shapes, `shape` and the params are those of the call that compiled."""

    layer: str
    op: str
    shape: tuple[int, ...]
    taken: bool
    fused: tuple[str, ...] = ()
    """What went with it: "add", an activation, or both."""
    reason: str = ""
    """Why it was left, or why something that follows it was."""
    params: ReductionParams | None = None
    backward_params: ReductionParams | None = None

    def __str__(self) -> str:
        what = f"{' + '.join((self.op, *self.fused))} {'×'.join(map(str, self.shape))}"
        lines = [f"{'taken' if self.taken else 'left '} {self.layer}: {what}"]
        details = {"": self.reason, "forward: ": self.params, "backward: ": self.backward_params}
        return "\n      ".join(lines + [f"{title}{detail}" for title, detail in details.items() if detail])


@dataclass(eq=False)
class Report:
    """The decisions, in the order of compiling."""

    decisions: list[Decision] = field(default_factory=list)

    def __str__(self) -> str:
        taken = sum(decision.taken for decision in self.decisions)
        return "\n".join([*map(str, self.decisions), f"{taken} taken, {len(self.decisions) - taken} left"])


_open: list[Report] = []


@contextmanager
def report() -> Iterator[Report]:
    """Collects the decisions for all that compiles inside the block. A model compiles when it is called."""
    _open.append(opened := Report())
    try:
        yield opened
    finally:
        _open.remove(opened)


def record(decision: Decision) -> None:
    log.info("%s", decision)
    for opened in _open:
        opened.decisions.append(decision)
