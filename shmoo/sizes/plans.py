"""Plans to measure: a fuser's own, from its Python file, or those that the zoo traced."""

import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from schedulers import Plan
from shmoo.sizes.drawn import Request, drawn_with_plans, means_random
from shmoo.sizes.size import Size
from shmoo.sizes.zoo_plans import read_zoo_plans

_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")


def chosen_plans(path: Path, suite: str | None = None) -> Sequence[Size | Plan]:
    """All of the file's plans, or a random suite that draws some of its problems from them."""
    if suite is None:
        return read_plans(path)
    if not means_random(suite):
        raise ValueError("--plans takes the place of a suite, unless that is a random one")
    return drawn_with_plans(Request.read(suite), read_plans(path))


def read_plans(path: Path) -> list[Plan]:
    if not path.is_file():
        raise ValueError(f"cannot read plans from {path}: there is no such file")
    return read_zoo_plans(path) if path.suffix.lower() in _JSON_SUFFIXES else _run_for_plans(path)


def _run_for_plans(path: Path) -> list[Plan]:
    """Those that the file leaves in its variables, alone or in lists."""
    sys.path.insert(0, folder := os.fspath(path.absolute().parent))  # as for a script
    try:
        variables = runpy.run_path(os.fspath(path))
    except Exception as error:
        raise ValueError(f"{path} failed with {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
    values = (
        v for value in variables.values() for v in (value if isinstance(value, list | tuple) else [value])
    )
    if plans := [value for value in values if isinstance(value, Plan)]:
        return plans
    raise ValueError(f"{path} leaves no plan in a variable: assign the result of schedulers.plan to one")
