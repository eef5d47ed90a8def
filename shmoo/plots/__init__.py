"""Plots of the frame from `shmoo.load`, or of any selection of its rows. Each returns a matplotlib figure."""

from shmoo.plots.between import changes
from shmoo.plots.fields import field_worth
from shmoo.plots.landscape import shmoo
from shmoo.plots.model import predicted
from shmoo.plots.regret import regret_distribution, regret_map
from shmoo.plots.schedules import winners
from shmoo.plots.throughput import bandwidth

__all__ = [
    "bandwidth",
    "changes",
    "field_worth",
    "predicted",
    "regret_distribution",
    "regret_map",
    "shmoo",
    "winners",
]
