"""The cost model against the measurements."""

from functools import partial

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from heuristics import Device, predicted_us
from shmoo.plots import style
from shmoo.plots.panels import Panel, draw_panels
from shmoo.results.cards import device_of


def predicted(frame: pd.DataFrame, device: Device | None = None) -> Figure:
    """`device` is by default the built-in one that has the card's name."""
    return draw_panels(frame, "Predicted against measured time", partial(_draw, device), lambda _: 3.8)


def _draw(device: Device | None, panel: Panel) -> list[Artist]:
    axes = panel.axes
    try:
        card = device or device_of(panel.problems[0].environment.card)
    except ValueError as error:
        style.say(axes, str(error))
        return []
    others = [
        (time, predicted_us(problem.workload.problem(), card, params))
        for problem in panel.problems
        for params, time in problem.widest_round.items()
        if params != problem.pick
    ]
    picks = [
        (result.heuristic_us, predicted_us(result.workload.problem(), card, result.pick))
        for result in panel.results
        if result.pick and result.heuristic_us
    ]
    times = [time for point in others + picks for time in point]
    ends = (min(times) / 1.3, max(times) * 1.3)
    handles: list[Artist] = [*axes.plot(ends, ends, color=style.INK, linewidth=0.8, label="exact")]
    if others:
        x, y = zip(*others, strict=True)
        # Thousands of vector dots would swell a report.
        handles += axes.plot(
            x, y, ".", color="#BBBBBB", ms=3, label="other schedules", rasterized=True, zorder=1
        )
    if picks:
        x, y = zip(*picks, strict=True)
        handles += axes.plot(x, y, "o", color=style.BLUE, ms=3.5, label="heuristic's picks")
        ratios = [model / time for time, model in picks]
        text = f"picks: {min(ratios):.2f} to {max(ratios):.2f} × measured"
        axes.text(0.03, 0.97, text, va="top", size=9, transform=axes.transAxes)
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends)
    style.plain_axes(axes, "measured (µs)", style.literal(f"model of {card.name} (µs)", 40))
    style.log_ticks(axes.xaxis)
    style.log_ticks(axes.yaxis)
    return handles[::-1]
