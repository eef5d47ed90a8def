"""The classic shmoo plot: two params against time, for one problem."""

from collections import defaultdict
from itertools import combinations

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.patheffects import withStroke

from heuristics import ReductionParams
from shmoo.plots import style
from shmoo.plots.cells import LEAST_RANGE, Cell, Grid, colour_scale
from shmoo.plots.fields import checked_fields
from shmoo.results.cards import card_names
from shmoo.results.recorded import Recorded, recorded, results_of

TITLE = "Shmoo plot"
# The fields that a search moves. The others mostly follow from these.
SEARCHED = ("tile_width", "grid_splits", "vectorize_factor", "num_warps")
# Hopeless schedules would otherwise leave one colour for all the good ones.
MOST_RANGE = 2.0


def shmoo(
    frame: pd.DataFrame, problem: str | None = None, x: str | None = None, y: str | None = None
) -> Figure:
    """`problem` is a value of the frame's column of that name; by default the one with the most regret.

    `x` and `y` are fields of the params; by default two that set the pick apart from the best.
    """
    checked_fields([field for field in (x, y) if field is not None])
    if x is not None and x == y:
        raise ValueError(f"x and y must be different fields, and both are {x!r}")
    tried = [p for group in recorded(frame).values() for p in group if any(row.params for row in p.rows)]
    if problem is None:
        if not tried:
            return style.notice(TITLE, "No schedule was measured.")
        problem = max(tried, key=lambda p: ((p.result and p.result.regret) or 0, len(p.rows))).workload.key
    chosen = [p for p in tried if p.workload.key == problem]
    if not chosen:
        example = f", such as {tried[0].workload.key!r}" if tried else ""
        raise ValueError(
            f"the frame has no schedules for {problem!r}: give a value of frame.problem{example}"
        )
    title = f"{TITLE}: the fastest schedule with each pair of values" if results_of(chosen) else TITLE
    figure = style.new_figure(title, 0.6 + 3.8 * len(chosen))
    cards = card_names(p.environment for p in chosen)
    handles: list[Artist] = []
    for axes, one in zip(figure.subplots(len(chosen), squeeze=False).flat, chosen, strict=True):
        lines = (f"{one.name}, on {cards[one.environment]}", _verdict(one))
        axes.set_title("\n".join(style.literal(line, 105, lines=2) for line in lines), fontsize=9.5)
        handles += _draw(axes, one, *_fields(one, x, y))
    style.legend(figure, handles)
    return figure


def _verdict(problem: Recorded) -> str:
    if (result := problem.result) is None:
        return style.NO_TIMES
    stage, best = "final" if result.interleaved else "search", style.microseconds(result.best_us)
    pick = f"takes {style.microseconds(result.heuristic_us)} µs" if result.heuristic_us else "has no time"
    return f"In the {stage}, the pick {pick} and the best takes {best} µs"


def _fields(problem: Recorded, x: str | None, y: str | None) -> tuple[str, str]:
    if x and y:
        return x, y
    tried = {row.params for row in problem.rows if row.params}
    differing = problem.result.differences if problem.result else {}

    def merit(pair: tuple[str, ...]) -> tuple[int, int]:
        cells = {tuple(getattr(params, field) for field in pair) for params in tried}
        return any(field in differing for field in pair), len(cells)

    if given := x or y:
        other = max(((given, field) for field in SEARCHED if field != given), key=merit)[1]
        return x or other, y or other
    return max(combinations(dict.fromkeys([*SEARCHED, *differing]), 2), key=merit)


def _draw(axes: Axes, problem: Recorded, x: str, y: str) -> list[Artist]:
    def cell(params: ReductionParams) -> Cell:
        return getattr(params, x), getattr(params, y)

    times, failures = defaultdict(list), defaultdict(set)
    for params, time in problem.widest_round.items():
        times[cell(params)].append(time)
    for row in problem.failures.values():
        if row.params:
            failures[cell(row.params)].add(row.status)
    tried = {row.params for row in problem.rows if row.params}
    passed = {cell(params) for params in tried if params not in problem.failures}
    grid = Grid(axes, map(cell, tried), x, y)
    handles: list[Artist] = []

    if fastest := {where: min(found) for where, found in times.items()}:
        least, most = min(fastest.values()), max(fastest.values())
        label = f"time in the {'search' if None in problem.rounds else 'final'} (µs)"
        top = min(max(most, LEAST_RANGE * least), MOST_RANGE * least)
        scale = colour_scale(axes, least, top, label, clipped=most > top)
        for where, time in fastest.items():
            grid.fill(where, [(scale.to_rgba(np.array(time)), style.microseconds(time))])
    for where in passed - fastest.keys():
        grid.fill(where, [(style.PALE, "ok")])
        handles.append(Patch(color=style.PALE, label="correct, with no time to show"))
    for where, statuses in failures.items():
        if where in passed:
            handles += _mark(grid, where, 0.38, "X", style.RED, "a schedule here failed")
        else:
            grid.fill(where, [(style.RED, style.literal(", ".join(sorted(statuses)), 16))])
            handles.append(Patch(color=style.RED, label="all schedules here failed"))
    if len(passed | failures.keys()) < len(grid.xs) * len(grid.ys):
        handles.append(Patch(facecolor="white", edgecolor=style.GREY, linewidth=0.5, label="not tried"))
    if pick := problem.pick:
        left, bottom = (position - 0.48 for position in grid.centre(cell(pick)))
        outline = Rectangle((left, bottom), 0.96, 0.96, fill=False, linewidth=2, color=style.INK, zorder=3)
        outline.set(label="the pick's cell", path_effects=[withStroke(linewidth=3.5, foreground="white")])
        handles.insert(0, axes.add_artist(outline))
    if problem.result:
        handles[1:1] = _mark(grid, cell(problem.result.best), -0.36, "*", style.INK, "the best")
    return handles


def _mark(grid: Grid, cell: Cell, offset: float, marker: str, colour: str, label: str) -> list[Artist]:
    x, y = grid.centre(cell)
    size = 15 if marker == "*" else 10
    return [*grid.axes.plot(x + offset, y, marker, color=colour, mec="white", ms=size, label=label, zorder=4)]
