"""Read the sizes of a sweep from a CSV, TSV or JSON file. It is JSON if it starts or is named like JSON.

A table's cells are parted by commas, tabs, semicolons, bars, spaces, or what Excel's `sep=` line names. They
may be padded or quoted. Titles, blank rows, comments, repeated headers and Markdown's rules are skipped.
JSON may be a list or an object of objects, JSON Lines, or any `orient` of pandas but `values`.

What could be read in two ways is refused, such as `1,024`, two columns named N, or a row of totals.
"""

import re
from pathlib import Path

from shmoo.sizes.encoding import read_text
from shmoo.sizes.errors import InputError
from shmoo.sizes.from_json import json_records
from shmoo.sizes.from_table import table_records
from shmoo.sizes.size import Size
from shmoo.terminal import log

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# More than the first bracket, because a table's title may be "[draft] sizes".
_JSON_START = re.compile(r"""(?:\s|(?:#|//)[^\r\n]*)*+(?:\{\s*["'}]|\[\s*[][{"])""")
# Text pasted from Markdown. What is kept starts with the fence's line ending, so line numbers hold.
_FENCED = re.compile(r"```\w*([\r\n].*[\r\n])```\s*", re.DOTALL)


def read_sizes(path: Path) -> list[Size]:
    """The sizes in a file, in its order and with any repeats.

    Raises `ValueError` with one line that names the file, the line or entry, the cause and the fix.
    """
    try:
        text = read_text(path)
        if fenced := _FENCED.fullmatch(text):
            text = fenced[1]
        if not text.strip():
            raise InputError("the file is empty", "add the header N,C,H,W and a row for each size")
        is_json = path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text)
        records = list(json_records(text) if is_json else table_records(text))
        if not records:
            raise InputError("the file has no sizes", "add at least one, with its N, C, H and W")
    except InputError as error:
        name = str(path) if str(path).isprintable() else repr(str(path))
        where = f"{name}, {error.place}" if error.place else name
        raise ValueError(f"{where}: {error}") from None
    if unused := sorted({name for record in records for name in record.unused}):
        log.warning(
            "%s: %s is ignored where no op is named. Add an op column to use it", path, ", ".join(unused)
        )
    return [record.size for record in records]
