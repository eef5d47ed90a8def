"""Split one row of delimited text into cells.

The `csv` module cannot do this job: it either refuses padding around quotes or lets an unclosed quote
swallow the rows below, and it does not tell which cells were quoted.
"""

import re
from functools import cache
from typing import NamedTuple

from shmoo.sizes.errors import InputError, shown

# As a separator, this stands for any run of spaces and tabs.
SPACES = " "


class Row(NamedTuple):
    cells: list[str]
    quoted: set[int]  # Positions of the cells that were in quotes.
    end: int  # Offset of the row's line ending in the text.


def split_row(text: str, start: int, separator: str, line: int) -> Row:
    """The row that begins at offset `start`. Quoted cells may carry it over several lines."""
    pattern = _cell_pattern(separator)
    cells: list[str] = []
    quoted: set[int] = set()
    while match := pattern.match(text, start):
        if match["quoted"] is None:
            cells.append(match["plain"])
        else:
            quoted.add(len(cells))
            cells.append(match["quoted"].replace('""', '"'))
        start = match.end()
        if match["more"] is None:
            return Row(cells, quoted, start)
    cell = re.split(r"[\r\n]", text[start:], maxsplit=1)[0]
    cause = f"the quote in {shown(cell)} is not closed at the end of its cell"
    raise InputError(cause, 'close it, and write a quote inside quotes as ""', line)


@cache
def _cell_pattern(separator: str) -> re.Pattern[str]:
    quoted = r'"(?P<quoted>(?:[^"]++|"")*+)"'
    end = r"(?=[\r\n]|\Z)"
    if separator == SPACES:
        return re.compile(
            rf'[ \t]*+(?:{quoted}|(?!")(?P<plain>[^ \t\r\n]*+))(?:[ \t]*+{end}|(?P<more>[ \t]))'
        )
    mark = re.escape(separator)
    pad = " *+" if separator == "\t" else r"[ \t]*+"
    return re.compile(
        rf'(?:{pad}{quoted}{pad}|(?!{pad}")(?P<plain>[^{mark}\r\n]*+))(?:{end}|(?P<more>{mark}))'
    )
