"""Which database a command reads: a file, a recording that ships, or the last sweep."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from schedulers.files import data_directory, write_atomically

# Sweeps of random problems on an H100, and of the TIMM sizes on an H200.
RECORDINGS = {
    name: Path(__file__).parent.parent / "recordings" / f"{name}.sqlite.xz" for name in ("h100", "h200")
}
DEFAULT_RECORDING = "h200"
RECORDING = RECORDINGS[DEFAULT_RECORDING]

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
    """A recording's name stands for it, unless a file has that name."""
    if db is None:
        with suppress(OSError, RuntimeError):
            if (last := Path(os.fsdecode(_pointer().read_bytes()))).is_file():
                return Source(last, f"the last local GPU sweep, {last}")
        return locate(RECORDING)
    for name, path in RECORDINGS.items():
        if Path(db) == path or (str(db).lower() == name and not Path(db).is_file()):
            return Source(path, f"the {name.capitalize()} recording that ships in the package")
    return Source(Path(db), str(db))
