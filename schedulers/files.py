"""Where the library keeps files, and how it writes them."""

import os
import re
import uuid
from pathlib import Path


def _directory(variable: str, default: str) -> Path:
    if chosen := os.environ.get("REDUCTION_SCHEDULERS_HOME"):
        return Path(chosen)
    return Path(os.environ.get(variable) or Path.home() / default) / "reduction-schedulers"


def cache_directory() -> Path:
    """For what can be made again."""
    return _directory("XDG_CACHE_HOME", ".cache")


def data_directory() -> Path:
    """For what a user would miss."""
    return _directory("XDG_DATA_HOME", ".local/share")


def profile_path(card: str) -> Path:
    """Where the ops look for the device profile of a model of card."""
    return data_directory() / "profiles" / f"{re.sub('[^a-z0-9]+', '-', card.lower())}.json"


def write_atomically(path: Path, content: str | bytes) -> None:
    """A reader sees the old file or the new one, however many write at once and whenever they are killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
