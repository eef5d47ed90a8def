"""A few sentences and tables, for a terminal and for Jupyter. Users' names stay text in both."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple, TypeVar

from heuristics.display import html_table, printable

T = TypeVar("T")


class Row(NamedTuple):
    cells: Sequence[str]
    remarks: Sequence[str] = ()
    """Too long for a terminal's columns, so each gets a line there."""


class Table(NamedTuple):
    title: str
    headers: Sequence[str]
    rows: Sequence[Row]

    def lines(self) -> list[str]:
        rows = [
            Row(list(map(printable, cells)), remarks) for cells, remarks in (Row(self.headers), *self.rows)
        ]
        widths = [max(map(len, column)) for column in zip(*(row.cells for row in rows), strict=True)]
        lines = [self.title]
        for cells, remarks in rows:
            lines.append("  " + "  ".join(map(str.ljust, cells, widths)).rstrip())
            lines += [f"      {remark}" for remark in remarks]
        return lines

    def html(self) -> str:
        has_remarks = any(row.remarks for row in self.rows)
        rows = [[*cells, *["; ".join(remarks)] * has_remarks] for cells, remarks in self.rows]
        headers = [*self.headers, *[""] * has_remarks]
        return html_table(self.title, headers, [list(map(printable, row)) for row in rows])


@dataclass(frozen=True, repr=False)
class Page:
    parts: Sequence[Table | Sequence[str]]
    """Tables, and paragraphs as their lines."""

    def __repr__(self) -> str:
        parts = (part.lines() if isinstance(part, Table) else part for part in self.parts)
        return "\n\n".join("\n".join(map(printable, lines)) for lines in parts if lines)

    def _repr_html_(self) -> str:
        parts = (
            part.html()
            if isinstance(part, Table)
            else f"<p>{'<br>'.join(escape(printable(t)) for t in part)}</p>"
            for part in self.parts
        )
        # Or a name with dollar signs would be typeset as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def grouped(entries: Iterable[T], layer: Callable[[T], str], rest: Callable[[T], Hashable]) -> list[list[T]]:
    """Together, those that agree in the `rest` and whose layers differ only in numbers."""
    groups: dict[Hashable, list[T]] = {}
    for entry in entries:
        groups.setdefault((any_number(layer(entry)), rest(entry)), []).append(entry)
    return list(groups.values())


def any_number(layer: str) -> str:
    return ".".join("*" if part.isdigit() else part for part in layer.split("."))


def common_name(layers: Iterable[str]) -> str:
    """For a group: a glob, with a star for each number that differs."""
    parts = zip(*(layer.split(".") for layer in layers), strict=True)
    return ".".join(each[0] if len(set(each)) == 1 else "*" for each in parts)


def shape_text(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))
