"""The report's plots, as images that live inside the page."""

import base64
import io
import warnings
from typing import NamedTuple

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from shmoo import plots

_CAPTIONS = {
    plots.bandwidth: "Everyone is credited with the same bytes: each full-size tensor, moved once.",
    plots.regret_map: "A cell that several problems share shows the worst.",
    plots.regret_distribution: "The sooner the curve reaches the top, the less there is to gain from tuning.",
    plots.shmoo: "The problem with the most regret. The schedules of one cell differ in other fields.",
    plots.winners: "A split reduction is shared by several blocks.",
    plots.field_worth: "Other fields change too where no nearer schedule was measured.",
    plots.predicted: "The vertical axis is a model's estimate, and no measurement.",
}
# These set schedules against each other, which a benchmark of picks alone cannot.
_OF_A_SEARCH = (plots.regret_map, plots.regret_distribution, plots.shmoo, plots.winners, plots.field_worth)


class Picture(NamedTuple):
    title: str
    address: str
    caption: str


def family_pictures(frame: pd.DataFrame, contested: bool) -> list[Picture]:
    shown = (plot for plot in _CAPTIONS if contested or plot not in _OF_A_SEARCH)
    return [picture(plot(frame), _CAPTIONS[plot]) for plot in shown]


def picture(figure: Figure, caption: str) -> Picture:
    image = io.BytesIO()
    # The browser sets the text, so a label may be in a script that matplotlib's font lacks.
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(image, format="svg", dpi=150)
    address = f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
    return Picture(figure.get_suptitle(), address, caption)
