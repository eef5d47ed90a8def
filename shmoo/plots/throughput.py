"""Bandwidth against size, beside the peers and the limit."""

from math import prod
from typing import Any

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from heuristics import Problem
from shmoo.plots import style
from shmoo.plots.panels import Panel, draw_panels
from shmoo.results.comparison import MB, ProblemResult
from shmoo.results.row import LIMIT

# Later ones are drawn on top.
_SERIES: dict[str, dict[str, Any]] = {
    LIMIT: {"label": "limit: one elementwise kernel", "marker": "_", "color": style.INK, "markersize": 6},
    "aten": {"label": "ATen", "marker": "+", "color": style.GREY, "markersize": 4.5},
    "cudnn": {"label": "cuDNN", "marker": "x", "color": style.PURPLE, "markersize": 4},
    "liger": {"label": "Liger", "marker": "s", "color": style.GREEN, "markersize": 3.5},
    "torch.compile": {"label": "torch.compile", "marker": "^", "color": style.ORANGE, "markersize": 3.5},
    "best": {"label": "best schedule", "marker": "o", "color": style.SKY, "markersize": 5.5, "mfc": "none"},
    "heuristic": {"label": "heuristic", "marker": "o", "color": style.BLUE, "markersize": 3.5},
}


def bandwidth(frame: pd.DataFrame) -> Figure:
    """Everyone is credited with the same bytes: each full-size tensor, moved once."""
    return draw_panels(frame, "Bandwidth against size (higher is better)", _draw, legend_columns=7)


def _least_bytes(problem: Problem) -> int:
    return prod(problem.extents) * sum((o.is_read + o.output) * o.itemsize for o in problem.full_size)


def _times(result: ProblemResult) -> dict[str, float | None]:
    return {
        "heuristic": result.heuristic_us,
        "best": result.best_us,
        LIMIT: result.limit_us,
        **result.peers_us,
    }


def _draw(panel: Panel) -> list[Artist]:
    axes = panel.axes
    handles: list[Artist] = []
    for name, looks in _SERIES.items():
        points = [
            (result.workload.tensor_bytes / MB, _least_bytes(result.workload.problem()) / time / 1e3)
            for result in panel.results
            if (time := _times(result).get(name))
        ]
        if points:
            handles += axes.plot(*zip(*points, strict=True), linestyle="", **looks)
    axes.set(xscale="log", ylim=(0, None))
    style.plain_axes(axes, "input (MB)", "effective bandwidth (GB/s)")
    style.log_ticks(axes.xaxis)
    axes.locator_params(axis="y", nbins=6)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    return handles[::-1]
