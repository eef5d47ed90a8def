"""A fuser's own plans, from its Python file."""

import os
import runpy
import sys
from pathlib import Path

from schedulers import Plan


def read_plans(path: Path) -> list[Plan]:
    """Runs the file. Gives the plans that it leaves in its variables, alone or in lists."""
    if not path.is_file():
        raise ValueError(f"cannot read plans from {path}: there is no such file")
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
