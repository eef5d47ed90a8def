"""Two sweeps against each other."""

import math
import statistics
from typing import Literal, NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from shmoo.plots import style
from shmoo.results.cards import card_names
from shmoo.results.recorded import Recorded, recorded

MOST_REGRESSIONS, MOST_GAINS = 10, 5


class Change(NamedTuple):
    name: str
    before_us: float
    after_us: float
    """Infinite if it now fails."""

    @property
    def ratio(self) -> float:
        return self.after_us / self.before_us


def changes(
    before: pd.DataFrame, after: pd.DataFrame, of: Literal["heuristic", "best"] = "heuristic"
) -> Figure:
    """The problems that both have, regressions first. Each frame counts with its latest environment."""
    if of not in ("heuristic", "best"):
        raise ValueError(f"of must be 'heuristic' or 'best', not {of!r}")
    title = (
        f"How the {'heuristic' if of == 'heuristic' else 'best schedule'}'s time changed, regressions first"
    )
    old, new = (next(iter(recorded(frame).values()), []) for frame in (before, after))
    earlier = {problem.workload.key: _time(problem, of) for problem in old}
    found = [
        Change(problem.name, was, now)
        for problem in new
        if (was := earlier.get(problem.workload.key)) and was < math.inf and (now := _time(problem, of))
    ]
    if not found:
        return style.notice(title, "No problem was timed in both sweeps.")
    found.sort(key=lambda change: -change.ratio)
    slower, faster = [c for c in found if c.ratio > 1], [c for c in found if c.ratio < 1]
    named = slower[:MOST_REGRESSIONS] + faster[-MOST_GAINS:] or found[:MOST_GAINS]

    heights = (2.0, 0.8 + 0.3 * len(named))
    figure = style.new_figure(title, sum(heights) + 0.8)
    # Subfigures, so that the long names below do not narrow the overview.
    parts = figure.add_gridspec(2, height_ratios=heights)
    top, bottom = (figure.add_subfigure(parts[n]).subplots() for n in (0, 1))
    cards = card_names([old[0].environment, new[0].environment])
    lines = (
        f"before: {cards[old[0].environment]}; after: {cards[new[0].environment]}",
        _verdict(found, unmatched=len(earlier.keys() | {p.workload.key for p in new}) - len(found)),
    )
    top.set_title("\n".join(style.literal(line, 120, lines=2) for line in lines), fontsize=9.5)
    _overview(top, [change.ratio for change in found if change.ratio < math.inf])
    _extremes(bottom, named)
    return figure


def _time(problem: Recorded, of: str) -> float | None:
    result = problem.result
    if of == "best":
        return result.best_us if result else math.inf if problem.failures else None
    if problem.pick and problem.pick in problem.failures:
        return math.inf
    return result.heuristic_us if result else None


def _verdict(found: list[Change], unmatched: int) -> str:
    ratios = [change.ratio for change in found if change.ratio < math.inf]
    mean = f"geometric mean {statistics.geometric_mean(ratios) - 1:+.1%}" if ratios else "no times"
    failing = len(found) - len(ratios)
    notes = [f"{failing} failing now"] * bool(failing) + [f"{unmatched} not in both"] * bool(unmatched)
    return ", ".join([f"{len(ratios)} timed in both", mean, *notes])


def _colours(percents: list[float]) -> list[str]:
    return [style.RED if percent > 0 else style.BLUE for percent in percents]


def _overview(axes: Axes, ratios: list[float]) -> None:
    percents = [100 * (ratio - 1) for ratio in ratios]
    axes.vlines(range(1, len(ratios) + 1), 0, percents, _colours(percents), linewidth=2.5)
    axes.axhline(0, color=style.INK, linewidth=0.8)
    axes.locator_params(axis="x", integer=True)
    style.plain_axes(axes, "all problems, by change", "change in time (%)")


def _extremes(axes: Axes, named: list[Change]) -> None:
    percents = [100 * (change.ratio - 1) for change in named]
    longest = max([1, *(abs(percent) for percent in percents if percent < math.inf)])
    bars = axes.barh(range(len(named)), [min(p, longest) for p in percents], 0.7, color=_colours(percents))
    for y, (bar, change) in enumerate(zip(bars, named, strict=True)):
        after = style.microseconds(change.after_us)
        if change.ratio == math.inf:
            after = "fails"
            bar.set(hatch="//", facecolor="white", edgecolor=style.RED)
        text = f"{style.microseconds(change.before_us)} → {after}" + " µs" * (change.ratio < math.inf)
        axes.text(1.01, y, text, va="center", size=style.SMALL, transform=axes.get_yaxis_transform())
    axes.axvline(0, color=style.INK, linewidth=0.8)
    axes.set_yticks(range(len(named)), [style.literal(change.name, 50, lines=2) for change in named])
    axes.set_ylim(len(named) - 0.5, -0.5)
    style.plain_axes(axes, "the largest changes in time (%; over 0 is slower)")
