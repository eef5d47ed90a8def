"""Which database a command reads when none is named."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from schedulers.files import data_directory, write_atomically

RECORDING = Path(__file__).parent.parent / "recordings" / "h100.sqlite.xz"

PathLike = str | os.PathLike[str]


class Source(NamedTuple):
    path: Path
    description: str


def default_database() -> Path:
    return data_directory() / "results.sqlite"


def _pointer() -> Path:
    return data_directory() / "last-gpu-sweep"


def remember_gpu_sweep(path: Path) -> None:
    with suppress(OSError, RuntimeError):  # a read-only home must not stop a sweep that writes elsewhere
        write_atomically(_pointer(), os.fsencode(path.absolute()))


def locate(db: PathLike | None) -> Source:
    if db is not None and Path(db) != RECORDING:
        return Source(Path(db), str(db))
    if db is None:
        with suppress(OSError, RuntimeError):
            if (last := Path(os.fsdecode(_pointer().read_bytes()))).is_file():
                return Source(last, f"the last local GPU sweep, {last}")
    return Source(RECORDING, "the H100 recording that ships in the package")
