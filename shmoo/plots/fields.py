"""What each field of the params is worth."""

import statistics
from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from heuristics import ReductionParams
from heuristics.params import FIELD_TYPES
from shmoo.plots import style
from shmoo.plots.panels import Panel, draw_panels
from shmoo.results.recorded import Recorded

USUAL_FIELDS = ("flip_grid", "reentrant", "vectorize_factor", "grid_splits")


def field_worth(frame: pd.DataFrame, fields: str | Sequence[str] = USUAL_FIELDS) -> Figure:
    """Change one field of the pick: for each problem, the time of the nearest schedule that was measured."""
    names = checked_fields([fields] if isinstance(fields, str) else fields)
    title = "What a field is worth: the nearest measured schedule that changes it"
    return draw_panels(frame, title, partial(_draw, names), lambda _: 1.4 + 0.55 * len(names))


def checked_fields(names: Sequence[str]) -> Sequence[str]:
    if unknown := [name for name in names if name not in FIELD_TYPES]:
        raise ValueError(f"no field named {unknown[0]!r}: choose from {', '.join(FIELD_TYPES)}")
    return names


def effect(problem: Recorded, field: str, upward: bool) -> float | None:
    """Time over the pick's. The best with each value would mislead: a search tries some values far more."""
    times, pick = problem.widest_round, problem.pick
    if pick is None or pick not in times:
        return None
    start = getattr(pick, field)

    def distance(params: ReductionParams) -> tuple[int, int, float]:
        changed = sum(value != getattr(pick, name) for name, value in vars(params).items())
        return changed, abs(getattr(params, field) - start), times[params]

    moved = [p for p in times if getattr(p, field) != start and (getattr(p, field) > start) == upward]
    return times[min(moved, key=distance)] / times[pick] if moved else None


def _draw(fields: Sequence[str], panel: Panel) -> list[Artist]:
    axes, lines = panel.axes, {}
    for field in fields:
        words = ("on", "off") if FIELD_TYPES[field] is bool else ("higher", "lower")
        for word, upward in zip(words, (True, False), strict=True):
            if ratios := [ratio for p in panel.problems if (ratio := effect(p, field, upward))]:
                lines[f"{field} {word}"] = ratios
    if not lines:
        style.say(axes, "No schedule that changes these fields was timed beside a pick.")
        return []
    handles: list[Artist] = []
    jitter = np.random.default_rng(0)
    for y, ratios in enumerate(lines.values()):
        spread = y + jitter.uniform(-0.25, 0.25, len(ratios))
        handles += axes.plot(ratios, spread, ".", color=style.SKY, ms=5, alpha=0.8, label="a problem")
        handles += axes.plot(statistics.median(ratios), y, "D", color=style.INK, ms=5, label="median")
    axes.axvline(1, color=style.GREY, linewidth=1)
    labels = [f"{name}\nmedian {statistics.median(r):.2f}×, n = {len(r)}" for name, r in lines.items()]
    axes.set_yticks(range(len(lines)), labels)
    axes.set(xscale="log", ylim=(len(lines) - 0.5, -0.5))
    style.plain_axes(axes, "time over the pick's (under 1 is faster)")
    style.log_ticks(axes.xaxis, "×")
    return handles
