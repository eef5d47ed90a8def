"""A pick with the reason for each choice, in words."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from heuristics.device import GB, Device
from heuristics.display import html_table
from heuristics.model.cost import prediction
from heuristics.model.geometry import Geometry
from heuristics.params import ReductionParams
from heuristics.pick.scheduling import decide
from heuristics.problem import Problem

_EXCHANGES = {
    "none": "one launch, with no exchange between blocks",
    "last_arriver": "one launch, in which the last block to arrive combines the partial results",
    "barrier": "one cooperative launch, with a grid barrier after each reduction",
    "mailbox": "one cooperative launch, in which blocks poll for tagged partial results",
    "cluster": "one launch, in which the blocks of a cluster read each other's partial results",
    "launches": "a launch for each pass",
}


@dataclass(frozen=True)
class Explanation:
    """Print it, or read `reasons`, which has an entry for each field of `params`."""

    problem: Problem
    device: Device
    params: ReductionParams
    reasons: Mapping[str, str]
    regime: str = ""
    """The kind of problem, which decides the strategy."""
    regime_reason: str = ""

    def __str__(self) -> str:
        choices = [(f"{name} = {getattr(self.params, name)}", why) for name, why in self.reasons.items()]
        width = max(len(choice) for choice, _ in choices)
        lines = (f"  {choice:<{width}}  {why}" for choice, why in choices)
        return "\n".join([self._lead(), self._title(), *lines, *self._consequences()]).lstrip()

    def _repr_html_(self) -> str:
        rows = ((name, getattr(self.params, name), why) for name, why in self.reasons.items())
        return html_table(self._title(), ("Field", "Value", "Why"), rows, self._consequences(), self._lead())

    def _lead(self) -> str:
        return f'The regime is "{self.regime}": {self.regime_reason}.' if self.regime else ""

    def _title(self) -> str:
        return f"{self.problem} on {self.device.name}"

    def _consequences(self) -> list[str]:
        geometry = Geometry(self.problem, self.params)
        predicted = prediction(geometry, self.device)
        parts = ", ".join(f"{name} {us:.1f}" for name, us in predicted.parts.items() if round(us, 1))
        adds_up = geometry.partial_sums and not self.params.finishes_sums
        exchange = "cluster" if self.params.clustered else geometry.exchange
        lines = [
            f"Grid {geometry.grid[0]} × {geometry.grid[1]} of {geometry.threads} threads; tiles of "
            f"{geometry.keep_tile} kept × {geometry.reduce_tile} reduced.",
            f"{'The reduction' if adds_up else 'It'} takes {_EXCHANGES[exchange]}.",
        ]
        if adds_up:
            lines.append("One more, small launch then adds up the blocks' partial second sums.")
        lines.append(f"A model predicts {predicted.us:.1f} us, bound by {next(iter(predicted.parts))}.")
        lines.append(f"Its parts, which overlap: {parts}.")
        if self.device.bandwidth_is_assumed:
            assumed = self.device.dram_bandwidth // GB
            lines.append(f"The device gives no dram_bandwidth, so {assumed} GB/s was assumed.")
        return lines


def explain(problem: Problem, device: Device, **pins: Any) -> Explanation:
    """What `schedule` picks with these pins, and why."""
    regime, params, reasons = decide(problem, device, pins)
    return Explanation(problem, device, params, reasons, regime.name, regime.why)
