"""What `verify` returns."""

import glob
import json
from collections.abc import Sequence
from dataclasses import dataclass

from heuristics.display import counted
from schedulers.fuser import pipeline
from schedulers.fuser.reporting.pages import Page, Row, Table, common_name, grouped, shape_text

_IN_PARTS = [
    "Graph breaks cut the model into parts. What torch.compile left uncompiled, as it may",
    "checkpointed layers, runs none of our kernels and was not checked.",
]


@dataclass(frozen=True)
class RegionCheck:
    layer: str
    op: str
    shape: tuple[int, ...]
    """Of its largest input."""
    source: str
    """The file and the line of the call."""
    error: float
    """Against float64, as a share of the result's root mean square."""
    eager_error: float
    ok: bool


@dataclass(frozen=True, repr=False)
class Verification:
    regions: Sequence[RegionCheck]
    excluded: Sequence[str] = ()
    """What the options already left out."""
    in_parts: bool = False
    """Whether graph breaks cut the model up, so that some of it may have run uncompiled."""

    @property
    def ok(self) -> bool:
        return all(region.ok for region in self.regions)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def exclude(self) -> list[str]:
        """The value for the option `exclude` that also leaves out each layer that is wrong."""
        wrong = (region.layer for region in self.regions if not region.ok)
        return list(dict.fromkeys([*self.excluded, *map(_as_entry, wrong)]))

    def __repr__(self) -> str:
        return repr(self._page())

    def _repr_html_(self) -> str:
        return self._page()._repr_html_()

    def _page(self) -> Page:
        caveat = _IN_PARTS if self.in_parts else []
        if not self.regions:
            return Page([["No region was taken, so none of our kernels ran.", *caveat]])
        total, wrong = counted(len(self.regions), "region"), sum(not region.ok for region in self.regions)
        verdict = [f"OK: checked {total}, and found none worse than it should be."]
        if wrong:
            entries = json.dumps(self.exclude, ensure_ascii=False)
            verdict = [
                f"WRONG: checked {total}, and found {wrong} worse than rounding explains.",
                f'To leave that out, give torch.compile options={{"schedulers.exclude": {entries}}},',
                f"or call schedulers.enable(exclude={entries}).",
            ]
        groups = grouped(
            self.regions, lambda r: r.layer, lambda r: (r.op, r.shape, r.source, r.ok or r.layer)
        )
        headers = ("layer", "times", "op", "source", "our error", "eager's", "")
        rows = [_row(group) for group in sorted(groups, key=lambda group: group[0].ok)]
        return Page(
            [
                verdict + caveat,
                Table("Relative errors against float64, the largest of each row", headers, rows),
            ]
        )


def _row(group: Sequence[RegionCheck]) -> Row:
    worst = max(group, key=lambda region: region.error)
    names = [common_name(region.layer for region in group), str(len(group)), worst.op, worst.source]
    cells = [*names, f"{worst.error:.1e}", f"{worst.eager_error:.1e}", "ok" if worst.ok else "WRONG"]
    return Row(cells, [] if worst.ok else [f"on an input of {shape_text(worst.shape)}"])


def _as_entry(layer: str) -> str:
    """A stage's name would mean the stage, so such a layer is given as a glob."""
    return f"[{layer[0]}]{glob.escape(layer[1:])}" if layer in pipeline.NAMES else layer
