"""Grids of coloured cells, with a column or a line for each value that occurs."""

from collections.abc import Iterable, Sequence
from math import ceil
from typing import Any

from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.patches import Rectangle

from shmoo.plots import style
from shmoo.results.recorded import Recorded

# Beyond these, text no longer fits in a cell, and only some ticks get a label.
MOST_COLUMNS, MOST_LINES = 30, 32  # in a figure's whole width
# Scales of time reach at least this far, so that noise does not look like loss.
LEAST_RANGE = 1.2

Cell = tuple[int, int]


class Grid:
    def __init__(self, axes: Axes, cells: Iterable[Cell], xlabel: str, ylabel: str) -> None:
        self.axes = axes
        self.xs, self.ys = (sorted(set(values)) for values in zip(*cells, strict=True))
        share = axes.get_position().width  # of the figure
        columns = MOST_COLUMNS if share > 0.5 else MOST_COLUMNS // 2
        self.roomy = len(self.xs) <= columns and len(self.ys) <= MOST_LINES
        self._font = max(6, min(10, 4.5 * columns / len(self.xs), 120 / len(self.ys)))
        for axis, values, most in ((axes.xaxis, self.xs, columns), (axes.yaxis, self.ys, MOST_LINES)):
            shown = range(0, len(values), ceil(len(values) / most))
            axis.set_ticks(shown, [_tick(values[n]) for n in shown])
        axes.set(xlim=(-0.5, len(self.xs) - 0.5), ylim=(-0.5, len(self.ys) - 0.5))
        axes.set(xlabel=xlabel, ylabel=ylabel)
        axes.spines[:].set_color(style.PALE)
        axes.tick_params(length=0, labelsize=style.SMALL)
        lengths = [len(label.get_text()) + 1 for label in axes.get_xticklabels()]
        if max(lengths) * len(lengths) > 3 * columns:
            for label in axes.get_xticklabels():
                label.set(rotation=45, ha="right", rotation_mode="anchor")

    def centre(self, cell: Cell) -> tuple[int, int]:
        return self.xs.index(cell[0]), self.ys.index(cell[1])

    def fill(self, cell: Cell, parts: Sequence[tuple[Any, str]]) -> None:
        """Each part is a colour and a text. Several share the cell, side by side."""
        (x, y), width = self.centre(cell), 1 / len(parts)
        for n, (colour, text) in enumerate(parts):
            left = x - 0.5 + n * width
            self.axes.add_artist(Rectangle((left, y - 0.5), width, 1, facecolor=colour, edgecolor="white"))
            if self.roomy:
                ink = style.ink_on(colour)
                self.axes.text(
                    left + width / 2,
                    y,
                    text,
                    ha="center",
                    va="center",
                    color=ink,
                    size=self._font,
                    in_layout=False,
                )


def colour_scale(axes: Axes, low: float, high: float, label: str, clipped: bool = False) -> ScalarMappable:
    scale = ScalarMappable(Normalize(low, high), style.SLOWNESS)
    bar = axes.figure.colorbar(
        scale, ax=axes, label=label, aspect=30, pad=0.02, extend="max" if clipped else "neither"
    )
    bar.ax.locator_params(nbins=5)
    bar.ax.tick_params(labelsize=style.SMALL)
    return scale


def by_extents(problems: Iterable[Recorded]) -> dict[Cell, list[Recorded]]:
    """By kept and reduced extent: for a batch norm, its channels and its rows."""
    cells: dict[Cell, list[Recorded]] = {}
    for problem in problems:
        shape = problem.workload.problem()
        cells.setdefault((shape.keep_size, shape.reduce_size), []).append(problem)
    return cells


def extent_grid(axes: Axes, cells: dict[Cell, list[Recorded]]) -> Grid:
    sizes = (problem.workload.size for problems in cells.values() for problem in problems)
    if all(size and size.op == "batch_norm" for size in sizes):
        return Grid(axes, cells, "channels", "rows (N × H × W)")
    return Grid(axes, cells, "kept extent (results)", "reduced extent")


def extent_height(problems: list[Recorded]) -> float:
    lines = len({reduced for _, reduced in by_extents(problems)})
    return max(3.3, 1.3 + 0.19 * min(lines, MOST_LINES))


def _tick(value: int) -> str:
    return ("off", "on")[value] if isinstance(value, bool) else f"{value:,}"
