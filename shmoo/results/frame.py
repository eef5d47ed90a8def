"""Rows to a DataFrame, and back from any selection of it."""

from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from heuristics import ReductionParams
from heuristics.params import FIELD_TYPES
from shmoo.results.flat_records import COLUMNS, records
from shmoo.results.row import SCHEDULE, Environment, Row
from shmoo.results.store import Contents
from shmoo.workload import Workload

# A peer has no params. With pandas' own types, that would turn counts into floats and flags into objects.
_TYPES: dict[str, Any] = {
    name: "boolean" if kind is bool else "Int64" for name, kind in FIELD_TYPES.items()
} | {
    **dict.fromkeys(("id", "N", "C", "H", "W", "input_bytes"), "int64"),
    **{"is_pick": "bool", "time_us": "float64", "spread_us": "float64", "final": "Int64"},
}


def to_frame(contents: Contents, path: Path) -> pd.DataFrame:
    return pd.DataFrame(records(contents, path), columns=COLUMNS).astype(_TYPES)


def rows_of(frame: pd.DataFrame) -> list[Row]:
    """In the order of measuring, however the frame is sorted."""
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"expected the DataFrame that shmoo.load() returns, not a {type(frame).__name__}")
    if missing := [name for name in COLUMNS if name not in (*frame.columns, "kernel")]:
        raise ValueError(f"the frame lacks columns of shmoo.load(): {', '.join(missing)}")
    frame = frame.sort_values("id", kind="stable")

    def column(name: str) -> list[Any]:
        if name in _TYPES:
            typed = frame[name].astype(_TYPES[name])
            return [
                None if absent else value for value, absent in zip(typed.tolist(), typed.isna(), strict=True)
            ]
        return list(map(str, frame[name].to_numpy(object, na_value="")))

    def columns(*names: str) -> Any:
        return zip(*map(column, names), strict=True)

    @cache
    def params(values: tuple[Any, ...]) -> ReductionParams:
        return ReductionParams(**dict(zip(FIELD_TYPES, values, strict=True)))

    plain = ("status", "time_us", "spread_us", "message", "is_pick", "final", "station", "measured_at", "id")
    return [
        Row(
            environment=Environment(*environment),
            workload=Workload(*workload),
            contender=params(fields) if contender == SCHEDULE else contender,
            **dict(zip(plain, values, strict=True)),
        )
        for environment, workload, contender, fields, values in zip(
            columns(*Environment._fields),
            columns("op", "dtype", "N", "C", "H", "W", "spec"),
            column("contender"),
            columns(*FIELD_TYPES),
            columns(*plain),
            strict=True,
        )
    ]
