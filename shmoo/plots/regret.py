"""Where the heuristic loses to the best schedule, and how often."""

import statistics

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from shmoo.plots import style
from shmoo.plots.cells import LEAST_RANGE, by_extents, colour_scale, extent_grid, extent_height
from shmoo.plots.panels import Panel, draw_panels
from shmoo.results.recorded import Recorded


def regret_map(frame: pd.DataFrame) -> Figure:
    """Regret over rows × channels. A cell that several problems share shows the worst."""
    return draw_panels(frame, "Regret: the heuristic's time over the best schedule's", _map, extent_height)


def regret_distribution(frame: pd.DataFrame) -> Figure:
    """The share of problems on which regret is at most a given value."""
    return draw_panels(frame, "How near the heuristic comes to the best schedule", _distribution)


def _regrets(problems: list[Recorded]) -> list[float]:
    return [p.result.regret for p in problems if p.result and p.result.regret]


def _map(panel: Panel) -> list[Artist]:
    cells = by_extents(panel.problems)
    grid = extent_grid(panel.axes, cells)
    scale = colour_scale(panel.axes, 1, max([LEAST_RANGE, *_regrets(panel.problems)]), "regret")
    handles: list[Artist] = []
    for cell, problems in cells.items():
        if any(problem.pick in problem.failures for problem in problems if problem.pick):
            grid.fill(cell, [(style.RED, "×")])
            handles.append(Patch(color=style.RED, label="× the pick failed"))
        elif worst := max(_regrets(problems), default=None):
            grid.fill(cell, [(scale.to_rgba(np.array(worst)), f"{worst:.2f}")])
        else:
            grid.fill(cell, [(style.PALE, "–")])
            handles.append(Patch(color=style.PALE, label="– the pick was not timed against another schedule"))
    return handles


def _distribution(panel: Panel) -> list[Artist]:
    axes, regrets = panel.axes, _regrets(panel.problems)
    if not regrets:
        style.say(axes, "No pick was timed against another schedule.")
        return []
    axes.ecdf(regrets, color=style.BLUE, linewidth=2)
    axes.plot(max(regrets), 1, "o", color=style.BLUE, markersize=4)
    style.plain_axes(axes, "regret (heuristic's time / best time)", "problems at or below it")
    span = max(LEAST_RANGE, *regrets) - 1
    axes.set(xlim=(1 - 0.02 * span, 1 + 1.04 * span), ylim=(0, 1.04))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figures = (
        f"problems: {len(regrets)} of {len(panel.problems)}",
        f"geometric mean: {statistics.geometric_mean(regrets):.3f}",
        f"95th percentile: {np.quantile(regrets, 0.95):.3f}",
        f"worst: {max(regrets):.3f}",
    )
    text = axes.text(0.97, 0.05, "\n".join(figures), ha="right", size=9, transform=axes.transAxes)
    text.set(linespacing=1.5, bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.85})
    return []
