"""What the fuser did with each normalization."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from heuristics import ReductionParams
from schedulers.torch_internals import current_attempt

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
_attempt: tuple[object, int] = (None, 0)
_of_attempt: list[Decision] = []


@contextmanager
def report() -> Iterator[Report]:
    """Collects the decisions for all that compiles inside the block. A model compiles when it is called."""
    _open.append(opened := Report())
    try:
        yield opened
    finally:
        _open.remove(opened)


def record(decision: Decision) -> None:
    """When Dynamo starts a frame over, as it may to make a float constant, new decisions replace the old."""
    global _attempt
    if (attempt := current_attempt()) != _attempt or attempt[0] is None:
        if attempt[0] is not None and attempt[0] is _attempt[0]:
            for opened in _open:
                opened.decisions[:] = [
                    d for d in opened.decisions if not any(d is old for old in _of_attempt)
                ]
        _attempt = attempt
        _of_attempt.clear()
    _of_attempt.append(decision)
    log.info("%s", decision)
    for opened in _open:
        opened.decisions.append(decision)
