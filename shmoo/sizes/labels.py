"""Keep users' labels text in a spreadsheet that opens an exported CSV."""

import re

# A label that already looks escaped is escaped again, or reading it back would lose an apostrophe.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def text_cell(label: str) -> str:
    """The CSV cell for a label: one that could start a formula gets a leading apostrophe."""
    return "'" + label if _FORMULA.match(label) else label


def cell_label(cell: str) -> str:
    """The inverse of `text_cell`."""
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
