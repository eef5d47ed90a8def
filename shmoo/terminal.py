"""Output that shows users' text as it is."""

import logging
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, TextIO, cast

from heuristics.display import printable

if TYPE_CHECKING:
    from rich.console import Console

# A file or a pipe has no width, and a row is easier to search if it is one line.
UNFOLDED_COLUMNS = 1000
# What a terminal would obey: control characters but for tabs and line endings, and reversals of direction.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)")


def harmless(text: str) -> str:
    """With control codes as escapes. Unlike `printable`, it keeps lines and spaces."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


class _Guarded:
    def __init__(self, stream: TextIO) -> None:
        self.unguarded = unguarded(stream)

    def write(self, text: str) -> int:
        self.unguarded.write(harmless(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        if name == "buffer":  # Typer would write there, around the guard
            raise AttributeError(name)
        return getattr(self.unguarded, name)


def unguarded(stream: TextIO) -> TextIO:
    return stream.unguarded if isinstance(stream, _Guarded) else stream


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Whoever prints meanwhile, a command, a library or a warning, prints no control code."""
    with (
        redirect_stdout(cast(TextIO, _Guarded(sys.stdout))),
        redirect_stderr(cast(TextIO, _Guarded(sys.stderr))),
    ):
        yield


def _harmless_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = harmless(record.getMessage()), None
    return True


log = logging.getLogger("shmoo")
log.addFilter(_harmless_record)


def console(stderr: bool = False, quiet: bool = False) -> "Console":
    """With no markup, so that `[red]` stays text. It moves the cursor itself, so give it harmless text."""
    from rich.console import Console  # `shmoo --help` does without

    class Lasting(Console):
        def on_broken_pipe(self) -> None:
            # Rich would exit, and take a sweep with it.
            self.quiet = True

    stream = unguarded(sys.stderr if stderr else sys.stdout)
    return Lasting(file=stream, quiet=quiet, markup=False, emoji=False, highlight=False, force_jupyter=False)


def table_text(
    rows: Iterable[Sequence[str]],
    headings: Sequence[str] = (),
    *,
    words: Collection[int] = (0,),
    widths: Sequence[int] = (),
) -> str:
    """Cells stand to the right, except in the columns of `words`. If it ends in one, it fits a terminal.

    Rows that are printed one at a time line up if they have the same least `widths`.
    """
    from rich.table import Table

    cells, out = [[printable(cell) for cell in row] for row in rows], console()
    count = max(map(len, [headings, *cells]))
    folds = out.is_terminal and count - 1 in words and not widths
    table = Table(box=None, show_header=bool(headings), pad_edge=False, collapse_padding=folds)
    for number, heading, width in zip_longest(range(count), headings, widths):
        justify: Any = "left" if number in words else "right"
        table.add_column(
            heading or "", justify=justify, no_wrap=number not in words, overflow="fold", min_width=width
        )
    for row in cells:
        table.add_row(*row)
    lines = out.render_lines(
        table, out.options.update_width(out.width if folds else UNFOLDED_COLUMNS), pad=False
    )
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)
