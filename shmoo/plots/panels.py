"""A panel for each environment, family and direction, since their times never mix."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from shmoo.plots import style
from shmoo.results.cards import card_names
from shmoo.results.comparison import ProblemResult
from shmoo.results.recorded import Recorded, recorded, results_of
from shmoo.results.row import Environment
from shmoo.workload import DIRECTIONS


class Panel(NamedTuple):
    axes: Axes
    problems: list[Recorded]
    """Each has a time."""

    @property
    def results(self) -> list[ProblemResult]:
        return results_of(self.problems)


def draw_panels(
    frame: pd.DataFrame,
    title: str,
    draw: Callable[[Panel], Iterable[Artist]],
    height: Callable[[list[Recorded]], float] = lambda _: 3.3,
    legend_columns: int = 6,
) -> Figure:
    """`draw` returns its entries for the legend. `height` is in inches."""
    lines: dict[tuple[Environment, str], dict[str, list[Recorded]]] = {}
    for environment, problems in recorded(frame).items():
        for problem in problems:
            if problem.result:
                line = lines.setdefault((environment, problem.workload.family), {})
                line.setdefault(problem.workload.direction, []).append(problem)
    if not lines:
        return style.notice(title, style.NO_TIMES)
    directions = [d for d in DIRECTIONS if any(d in line for line in lines.values())]
    heights = [max(map(height, line.values())) for line in lines.values()]
    figure = style.new_figure(title, sum(heights) + 0.7)
    grid = figure.add_gridspec(len(lines), len(directions), height_ratios=heights)
    cards = card_names(environment for environment, _ in lines)
    handles: list[Artist] = []
    for position, ((environment, family), line) in enumerate(lines.items()):
        for direction, problems in line.items():
            axes = figure.add_subplot(grid[position, directions.index(direction)])
            words = (style.literal(text, 52) for text in (f"{family}, {direction}", cards[environment]))
            axes.set_title("\n".join(words), fontsize=9.5)
            handles += draw(Panel(axes, problems))
    style.legend(figure, handles, legend_columns)
    return figure
