"""A run's results in a file, from which it can be resumed: a heading, and then one line of JSON for each."""

import fcntl
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar

from shmoo.backend_bench.printing import json_line

Result = TypeVar("Result")

# A foreign file may be one huge line.
LONGEST_HEADING = 1 << 16


class Journal(Generic[Result]):
    def __init__(self, file: BinaryIO, stored: list[Result]) -> None:
        self._file, self.stored = file, stored

    def add(self, record: Mapping[str, Any]) -> None:
        self._file.write(_line(record))
        self._file.flush()


def _line(record: Mapping[str, Any]) -> bytes:
    return json_line(record).encode() + b"\n"


@contextmanager
def open_journal(
    path: Path, kind: str, settings: Mapping[str, Any], read: Callable[[Any], Result]
) -> Iterator[Journal[Result]]:
    """Only a run of the same `kind` and `settings` may go on in a file. Any other file is left as it is.

    `read` makes a result of a record, and raises a TypeError or a ValueError if it cannot.
    """
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a file")
    heading = _line({"kind": kind, "settings": settings})
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another run is writing to {path}: give each run a file of its own") from None
        file.seek(0)
        first, stored = file.readline(LONGEST_HEADING), []
        is_new = first != heading and heading.startswith(first)
        if not is_new:
            _check_heading(path, first, json.loads(heading))
        end = 0 if is_new else len(first)
        last = first
        for number, line in enumerate(file, 2):
            try:
                stored += [read(json.loads(line))] if line.strip() else []
            except (TypeError, ValueError, RecursionError) as error:
                if not line.endswith(b"\n"):  # the run was killed as it wrote this
                    break
                raise ValueError(f"line {number} of {path} is damaged ({error}): delete that line") from None
            end, last = end + len(line), line
        file.truncate(end)
        file.write(heading if is_new else b"" if last.endswith(b"\n") else b"\n")
        file.flush()
        yield Journal(file, stored)


def _check_heading(path: Path, line: bytes, expected: Mapping[str, Any]) -> None:
    try:
        heading = json.loads(line)
        settings = dict(heading["settings"]) if heading["kind"] == expected["kind"] else None
    except (TypeError, ValueError, KeyError, RecursionError):
        settings = None
    if settings is None or not line.endswith(b"\n"):
        raise ValueError(f"{path} was not written by {expected['kind']}: give another file")
    for name in settings | expected["settings"]:
        old, new = settings.get(name), expected["settings"].get(name)
        if old != new:
            old, new = ("not set" if value is None else value for value in (old, new))
            raise ValueError(
                f"{path} is of a run whose {name} was {old}, and now it is {new}: give another file"
            )
