"""Where a report may be written."""

from pathlib import Path

SUFFIXES = (".html", ".htm")
SQLITE_HEADER = b"SQLite format 3\0"


def check_target(output: Path) -> None:
    """A slip of the hand must not cost a night's results."""
    if output.suffix.lower() not in SUFFIXES:
        raise ValueError(f"the name of a report must end in .html, unlike {output}")
    if not output.exists():
        return
    if not output.is_file():
        raise ValueError(f"cannot write the report to {output}: it is not a regular file")
    with output.open("rb") as file:
        if file.read(len(SQLITE_HEADER)) == SQLITE_HEADER:
            raise ValueError(f"{output} is a database, which a report would overwrite: choose another name")
