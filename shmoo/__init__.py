"""Measure: sweeps, the results store and the command line."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shmoo.api import bench, compare, export, load, pack, rerun, save_winners, sweep
    from shmoo.sizes.selection import shapes
    from shmoo.sizes.size import Size

__all__ = ["Size", "bench", "compare", "export", "load", "pack", "rerun", "save_winners", "shapes", "sweep"]


def __getattr__(name: str) -> Any:
    # Every worker imports this package, and needs none of these.
    if name in __all__:
        return getattr(import_module("shmoo.api"), name)
    raise AttributeError(f"module 'shmoo' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
