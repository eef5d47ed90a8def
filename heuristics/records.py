"""Dataclasses as versioned dicts, the form in which users store them."""

import os
from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any


def to_record(instance: Any, version: int) -> dict[str, Any]:
    return {"version": version} | {field.name: getattr(instance, field.name) for field in fields(instance)}


def record_fields(cls: Any, record: Mapping[str, Any], version: int) -> dict[str, Any]:
    """The constructor arguments in `record`. One typed by hand may leave its version out."""
    if not isinstance(record, Mapping):
        raise ValueError(f"a saved {cls.__name__} is a dict, not {type(record).__name__}")
    values = dict(record)
    found = values.pop("version", version)
    if found != version:
        raise ValueError(
            f"this {cls.__name__} has format version {found!r}, and this release reads version {version}: "
            "upgrade reduction-schedulers"
        )
    known = {field.name: field for field in fields(cls)}
    if unknown := [name for name in values if name not in known]:
        raise ValueError(f"{cls.__name__} has no field {unknown[0]!r}; its fields are {', '.join(known)}")
    if missing := [name for name, field in known.items() if field.default is MISSING and name not in values]:
        raise ValueError(f"this {cls.__name__} lacks {', '.join(missing)}")
    return values


def read_record(path: str | os.PathLike[str], most_bytes: int) -> Any:
    """A JSON file's content. Any fault is a ValueError."""
    import json  # few callers need it, and this package must be quick to import

    try:
        with open(path, "rb") as file:
            content = file.read(most_bytes + 1)
        if len(content) > most_bytes:
            raise ValueError(f"it is larger than the limit of {most_bytes >> 20} MiB")
        return json.loads(content)
    except OSError as error:
        raise ValueError(error.strerror) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
