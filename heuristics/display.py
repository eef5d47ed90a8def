"""How params and explanations are shown: counts in words, and tables for Jupyter."""

from collections.abc import Iterable, Sequence

# Jupyter aligns cells to the right, which suits numbers and not sentences.
_LEFT = 'style="text-align: left"'


def html_table(
    title: str,
    headers: Sequence[str],
    rows: Iterable[Sequence[object]],
    notes: Sequence[str] = (),
    lead: str = "",
) -> str:
    """Everything is escaped, since the names of fusions and devices are the user's."""
    from html import escape  # its table of entities would be a tenth of this package's import time

    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag} {_LEFT}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", row) for row in rows)
    table = f"<table><thead>{line('th', headers)}</thead><tbody>{body}</tbody></table>"
    footer = f"<p>{'<br>'.join(map(escape, notes))}</p>" if notes else ""
    opening = f"<p>{escape(lead)}</p>" if lead else ""
    return f"{opening}<p><b>{escape(title)}</b></p>{table}{footer}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def printable(text: str) -> str:
    """With control characters as escapes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
