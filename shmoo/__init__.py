"""Measure: sweeps, the results store, analysis and the command line."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shmoo import plots
    from shmoo.api import (
        bench,
        calibrate,
        compare,
        export,
        load,
        pack,
        rerun,
        save_report,
        save_winners,
        sweep,
    )
    from shmoo.results.locating import RECORDING
    from shmoo.results.replay import replay
    from shmoo.sizes.selection import shapes
    from shmoo.sizes.size import Size

__all__ = [
    "RECORDING",
    "Size",
    "bench",
    "calibrate",
    "compare",
    "export",
    "load",
    "pack",
    "plots",
    "replay",
    "rerun",
    "save_report",
    "save_winners",
    "shapes",
    "sweep",
]

_HOMES = {"RECORDING": "shmoo.results.locating", "replay": "shmoo.results.replay"}


def __getattr__(name: str) -> Any:
    # Every worker imports this package, and needs none of these.
    if name == "plots":
        return import_module("shmoo.plots")
    if name in __all__:
        return getattr(import_module(_HOMES.get(name, "shmoo.api")), name)
    raise AttributeError(f"module 'shmoo' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
