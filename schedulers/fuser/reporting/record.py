"""Keeps the outcomes for one of Dynamo's graphs beside Inductor's cache, and shows them in open reports."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from typing import Any, Literal
from weakref import WeakSet

from heuristics import ReductionParams
from schedulers.files import write_atomically
from schedulers.fuser.reporting.decisions import Change, Decision, Finding, Outcome, open_reports
from schedulers.fuser.reporting.origins import Place
from schedulers.torch_internals import compiling

log = logging.getLogger("schedulers.fuser")

Phase = Literal["before", "joint", "forward", "backward"]

_records: "WeakSet[Record]" = WeakSet()


def note_fall_back(region: str, reason: str, params: ReductionParams | None) -> None:
    """Tells the reports that a region could not run as planned. With no `params`, Inductor runs it."""
    for record in list(_records):
        record.amend(region, reason, params)


class Record:
    """A hit in Inductor's cache skips our stages, so what they found last time is read from a file."""

    def __init__(self, key: str, place: Place) -> None:
        """`place` is not saved, since equal blocks share a key."""
        self.key, self._place, self._name = key, place, f"schedulers/{key}.json"
        self._path = compiling.cache_folder() / self._name
        self._reports = list(open_reports)
        self._shown: tuple[list[Decision], list[Change]] = [], []
        self._parts: dict[str, list[Outcome]] = {}
        self._fresh: set[str] = set()
        _records.add(self)
        with suppress(OSError, ValueError):
            saved = json.loads(self._path.read_bytes())
            self._parts = {phase: list(map(_read, parts)) for phase, parts in saved.items()}
            compiling.add_to_cache_artifacts(self._name, saved)
        self._show()

    def add(self, phase: Phase, outcome: Outcome) -> None:
        """A graph with branches or loops has several parts in each phase. Backward may be compiled twice."""
        if phase not in self._fresh:
            self._fresh.add(phase)
            self._parts[phase] = []
        if outcome not in self._parts[phase]:
            self._parts[phase].append(outcome)
        saved = {phase: list(map(_written, parts)) for phase, parts in self._parts.items()}
        with suppress(OSError):  # Inductor could not cache the graph either
            write_atomically(self._path, json.dumps(saved))
        compiling.add_to_cache_artifacts(self._name, saved)
        self._show()

    def amend(self, region: str, reason: str, params: ReductionParams | None) -> None:
        """Not in the file, since it holds only for this card and these sizes."""
        for findings, _ in (part for parts in self._parts.values() for part in parts):
            for place, finding in enumerate(findings):
                if finding.region == region:
                    decision = replace(finding.decision, taken=bool(params), reason=reason, params=params)
                    findings[place] = finding._replace(decision=decision)
                    self._show()

    def withdraw(self) -> None:
        """When Dynamo starts a frame over, as it may to make a float constant."""
        self._parts = {}
        self._show()

    def _findings(self, phase: Phase) -> list[Finding]:
        return [finding for part in self._parts.get(phase, ()) for finding in part.findings]

    def _show(self) -> None:
        decisions = _merged(self._findings("joint") + self._findings("forward"), self._findings("backward"))
        changes = [change for parts in self._parts.values() for part in parts for change in part.changes]
        decisions = [replace(each, layer=self._place.name_of(each.layer)) for each in decisions]
        changes = [replace(each, layer=self._place.name_of(each.layer)) for each in changes]
        for decision in decisions if log.isEnabledFor(logging.INFO) else ():
            if decision not in self._shown[0]:
                log.info("%s", decision)
        self._reports += [opened for opened in open_reports if opened not in self._reports]
        for opened in self._reports:
            _put_in_place(opened.decisions, self._shown[0], decisions)
            _put_in_place(opened.changes, self._shown[1], changes)
        self._shown = decisions, changes


def _put_in_place(entries: list[Any], old: Sequence[Any], new: Sequence[Any]) -> None:
    """Other graphs' entries stay where they are, even if they are equal to ours."""
    own = set(map(id, old))
    first = next((place for place, entry in enumerate(entries) if id(entry) in own), len(entries))
    entries[first:] = [*new, *(entry for entry in entries[first:] if id(entry) not in own)]


def _merged(forward: Sequence[Finding], backward: Sequence[Finding]) -> list[Decision]:
    decisions = [finding.decision for finding in forward]
    places = {finding.call: place for place, finding in enumerate(forward) if finding.call}
    for decision, call, _ in backward:
        own = decisions[places[call]] if call in places else None
        if own and own.taken == decision.taken and own.backward_params in (None, decision.params):
            decisions[places[call]] = replace(
                own,
                reason=own.reason or decision.reason,
                backward_params=decision.params,
                predicted_us=own.predicted_us + decision.predicted_us,
                predicted_inductor_us=own.predicted_inductor_us + decision.predicted_inductor_us,
            )
        else:
            decisions.append(
                replace(decision, op=f"{decision.op}_backward", params=None, backward_params=decision.params)
            )
    return decisions


def _written(outcome: Outcome) -> Any:
    findings = [
        [vars(decision) | {"params": decision.params and decision.params.to_dict()}, *rest]
        for decision, *rest in outcome.findings
    ]
    return [findings, list(map(astuple, outcome.changes))]


def _read(data: Any) -> Outcome:
    findings, changes = data
    return Outcome([Finding(_decision(d), *rest) for d, *rest in findings], [Change(*c) for c in changes])


def _decision(fields: Any) -> Decision:
    params = fields["params"] and ReductionParams.from_dict(fields["params"])
    return Decision(
        **fields | {"shape": tuple(fields["shape"]), "fused": tuple(fields["fused"]), "params": params}
    )
