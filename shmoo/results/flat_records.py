"""Rows as flat records, for CSV and pandas."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from heuristics.params import FIELD_TYPES
from shmoo.results.comparison import sizes_by_problem
from shmoo.results.row import Environment, Row
from shmoo.results.store import Contents

COLUMNS = (
    *("id", "problem", "op", "dtype", "N", "C", "H", "W", "label", "family", "direction", "input_bytes"),
    *("contender", "stage", "is_pick", "status", "time_us", "spread_us"),
    *FIELD_TYPES,
    *Environment._fields,
    *("final", "station", "measured_at", "message", "rerun", "spec", "kernel"),
)


def rerun_command(row: Row, path: Path) -> str:
    return f"shmoo rerun {row.id} --db {shlex.quote(str(path.absolute()))}"


def records(contents: Contents, path: Path) -> Iterator[dict[str, Any]]:
    """`label` joins the labels of all the sizes that make the row's problem."""
    labels = {
        key: "; ".join(dict.fromkeys(size.label for size in sizes if size.label))
        for key, sizes in sizes_by_problem(contents.sizes).items()
    }
    for row in contents.rows:
        workload = row.workload
        values = {
            **vars(row),
            **(vars(row.params) if row.params else {}),
            **row.environment._asdict(),
            **dict(zip("NCHW", workload.shape, strict=True)),
            "problem": workload.key,
            "op": workload.op,
            "dtype": workload.dtype,
            "label": labels.get(workload.size_key, ""),
            "family": workload.family,
            "direction": workload.direction,
            "input_bytes": workload.tensor_bytes,
            "contender": row.contender_name,
            "stage": "search" if row.final is None else "final",
            "rerun": rerun_command(row, path),
            "spec": workload.spec,
        }
        yield {column: values.get(column) for column in COLUMNS}
