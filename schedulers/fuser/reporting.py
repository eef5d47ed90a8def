"""What the fuser did with each reduction."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import WeakSet

from heuristics import ReductionParams
from schedulers.files import write_atomically
from schedulers.torch_internals import compiling

log = logging.getLogger("schedulers.fuser")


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


@dataclass(eq=False)
class Report:
    """The decisions, in the order of compiling."""

    decisions: list[Decision] = field(default_factory=list)

    def __str__(self) -> str:
        taken = sum(decision.taken for decision in self.decisions)
        return "\n".join([*map(str, self.decisions), f"{taken} taken, {len(self.decisions) - taken} left"])


class Finding(NamedTuple):
    """A decision in one graph, with `params` whichever way that graph runs."""

    decision: Decision
    call: str
    """The same in the forward and the backward graph. Empty if it is not known."""
    region: str = ""
    """From `region_key`, if it was taken."""


_open: list[Report] = []
_records: "WeakSet[Record]" = WeakSet()


def region_key(text: str) -> str:
    """For the text of a region's `Call`."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def note_fall_back(text: str, reason: str, params: ReductionParams | None) -> None:
    """Tells the reports that a region could not run as planned. With no `params`, Inductor runs it."""
    for record in list(_records):
        record.amend(region_key(text), reason, params)


@contextmanager
def report() -> Iterator[Report]:
    """Collects the decisions for all that compiles inside the block. A model compiles when it is called."""
    _open.append(opened := Report())
    try:
        yield opened
    finally:
        _open.remove(opened)


def is_collecting() -> bool:
    return bool(_open)


class Record:
    """The decisions for one of Dynamo's graphs, kept beside Inductor's cache, whose hits skip the pass."""

    def __init__(self, key: str) -> None:
        self.key, self._path = key, compiling.cache_folder() / "schedulers" / f"{key}.json"
        self._reports, self._shown = list(_open), list[Decision]()
        self._findings: dict[str, list[Finding]] = {}
        self._parts: dict[str, list[Sequence[Finding]]] = {}
        _records.add(self)
        with suppress(OSError, ValueError):
            self._findings = {
                way: list(map(_read, each)) for way, each in json.loads(self._path.read_bytes()).items()
            }
            compiling.add_to_cache_artifacts(self._path, self._as_data())
        self._show()

    def add(self, findings: Sequence[Finding], backward: bool) -> None:
        """A graph with branches or loops has several parts each way. Backward may be compiled twice."""
        way = "backward" if backward else "forward"
        if findings not in (parts := self._parts.setdefault(way, [])):
            parts.append(findings)
        self._findings[way] = [finding for part in parts for finding in part]
        with suppress(OSError):  # Inductor could not cache the graph either
            write_atomically(self._path, json.dumps(self._as_data()))
        compiling.add_to_cache_artifacts(self._path, self._as_data())
        self._show()

    def _as_data(self) -> dict[str, Any]:
        return {way: list(map(_written, findings)) for way, findings in self._findings.items()}

    def amend(self, region: str, reason: str, params: ReductionParams | None) -> None:
        """Not on disk, since it holds only for this card and these sizes."""
        for findings in self._findings.values():
            for place, finding in enumerate(findings):
                if finding.region == region:
                    decision = replace(finding.decision, taken=bool(params), reason=reason, params=params)
                    findings[place] = finding._replace(decision=decision)
                    self._show()

    def withdraw(self) -> None:
        """When Dynamo starts a frame over, as it may to make a float constant."""
        self._findings = {}
        self._show()

    def _show(self) -> None:
        decisions = _merged(self._findings.get("forward", []), self._findings.get("backward", []))
        for decision in decisions if log.isEnabledFor(logging.INFO) else ():
            if decision not in self._shown:
                log.info("%s", decision)
        old = set(map(id, self._shown))
        self._reports += [opened for opened in _open if opened not in self._reports]
        for opened in self._reports:
            first = next((n for n, d in enumerate(opened.decisions) if id(d) in old), len(opened.decisions))
            opened.decisions[first:] = [
                *decisions,
                *(d for d in opened.decisions[first:] if id(d) not in old),
            ]
        self._shown = decisions


def _merged(forward: Sequence[Finding], backward: Sequence[Finding]) -> list[Decision]:
    decisions = [finding.decision for finding in forward]
    places = {finding.call: place for place, finding in enumerate(forward) if finding.call}
    for decision, call, _ in backward:
        own = decisions[places[call]] if call in places else None
        if own and own.taken == decision.taken and own.backward_params in (None, decision.params):
            reason = own.reason or decision.reason
            decisions[places[call]] = replace(own, reason=reason, backward_params=decision.params)
        else:
            decisions.append(
                replace(decision, op=f"{decision.op}_backward", params=None, backward_params=decision.params)
            )
    return decisions


def _written(finding: Finding) -> Any:
    params = finding.decision.params
    return [vars(finding.decision) | {"params": params and params.to_dict()}, *finding[1:]]


def _read(data: Any) -> Finding:
    fields, *rest = data
    params = fields["params"] and ReductionParams.from_dict(fields["params"])
    return Finding(
        Decision(
            **fields | {"shape": tuple(fields["shape"]), "fused": tuple(fields["fused"]), "params": params}
        ),
        *rest,
    )
