"""What the workers do first, with or without a GPU."""

import gc
import warnings
from functools import cache
from importlib import import_module
from typing import Any

from shmoo.backend_bench.zoo import libraries
from shmoo.backend_bench.zoo.cutting import Cut, cut
from shmoo.backend_bench.zoo.drawing import Draw

# Tracing makes millions of small objects. With Python's usual 700, collecting takes a fifth of the time.
OBJECTS_BETWEEN_COLLECTIONS = 100_000


@cache
def _load(library: str) -> None:
    warnings.simplefilter("ignore")
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    import_module(library)
    gc.collect()
    gc.freeze()


def families(library: str) -> list[str]:
    _load(library)
    return libraries.families(library)


def cut_of(draw: dict[str, Any]) -> Cut:
    """Every task names its slice, since its process may be new."""
    _load(Draw(**draw).library)
    return cut(Draw(**draw))


def describe(draw: dict[str, Any]) -> dict[str, Any]:
    return cut_of(draw).described()
