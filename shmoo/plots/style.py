"""What all plots share: colours, text, axes and the figure. Nothing here touches matplotlib's globals."""

import io
import math
import textwrap
from collections.abc import Iterable
from typing import Any

from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import ListedColormap, to_rgb
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, MaxNLocator, NullLocator

from heuristics.display import printable

# Okabe and Ito's palette, which colour-blind readers can tell apart. Shapes or letters back it up.
BLUE, SKY, GREEN, YELLOW = "#0072B2", "#56B4E9", "#009E73", "#F0E442"
ORANGE, RED, PURPLE = "#E69F00", "#D55E00", "#CC79A7"
INK, GREY, PALE = "#222222", "#8A8A8A", "#E6E6E6"
# Lightness alone carries the value: darker is slower.
SLOWNESS = ListedColormap(colormaps["YlGnBu"]([n / 300 for n in range(256)]))

WIDTH = 10.0  # inches
SMALL = 8.5  # points
NO_TIMES = "Nothing here was timed on a GPU."


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        # Jupyter shows a figure by itself only once pyplot is in use, and pyplot never frees one.
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def new_figure(title: str, height: float) -> Figure:
    figure = _Figure(figsize=(WIDTH, height), layout=ConstrainedLayoutEngine(h_pad=0.07, w_pad=0.08))
    figure.suptitle(title, fontsize=12, fontweight="bold")
    return figure


def notice(title: str, reason: str) -> Figure:
    """In place of a plot that has nothing to show."""
    figure = new_figure(title, 1.1)
    figure.text(0.5, 0.35, literal(reason, 110), ha="center", va="center", color=INK)
    return figure


def say(axes: Axes, reason: str) -> None:
    """In place of a panel that has nothing to show."""
    axes.set_axis_off()
    axes.text(0.5, 0.5, literal(reason, 45), ha="center", va="center", color=INK, transform=axes.transAxes)


def literal(text: str, width: int, lines: int = 3) -> str:
    """Wrapped, and shown as it is: matplotlib would take what lies between two `$` for maths."""
    wrapped = textwrap.wrap(printable(text), width)
    return ("\n".join(wrapped[:lines]) + "…" * (len(wrapped) > lines)).replace("$", r"\$")


def ink_on(colour: Any) -> str:
    red, green, blue = to_rgb(colour)
    return INK if 0.3 * red + 0.59 * green + 0.11 * blue > 0.52 else "white"


def plain_axes(axes: Axes, xlabel: str, ylabel: str = "") -> None:
    axes.set(xlabel=xlabel, ylabel=ylabel, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color=PALE, linewidth=0.6)
    axes.tick_params(labelsize=SMALL)


def log_ticks(axis: Axis, suffix: str = "") -> None:
    """Plain numbers, at a sensible distance whatever the range. Call it once the data is drawn."""
    low, high = sorted(axis.get_view_interval())
    decades = math.log10(high / low)
    if decades < 0.7:
        ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low, high)
        axis.set_major_locator(FixedLocator([tick for tick in ticks if tick > 0]))
    else:
        steps = (1, 2, 3, 5, 7) if decades < 1.3 else (1, 2, 5) if decades < 2.5 else (1,)
        axis.set_major_locator(LogLocator(subs=steps))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}{suffix}"))


def legend(figure: Figure, handles: Iterable[Artist], columns: int = 6) -> None:
    """One for the whole figure, with each label once."""
    if distinct := {handle.get_label(): handle for handle in handles}:
        entries = list(distinct.values())
        figure.legend(handles=entries, loc="outside lower center", ncols=columns, frameon=False, fontsize=9)


def microseconds(time: float) -> str:
    return f"{time:,.{2 if time < 10 else 1 if time < 100 else 0}f}"
