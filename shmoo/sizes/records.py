"""Turn named values from a table or from JSON into a `Size`."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

from shmoo.sizes.details import DETAILS, size_options, stated
from shmoo.sizes.errors import InputError, Place, shown
from shmoo.sizes.size import MAX_ELEMENTS, Size

EXTENTS = ("N", "C", "H", "W")
LABEL = "label"
_FIELDS = {name.lower(): name for name in (*EXTENTS, LABEL, *DETAILS)}
_FIELDS |= {f"input{gap}dtype": "input_dtype" for gap in ("", " ", "-")}

_NUMBER = re.compile(r"([+-]?[0-9]+(?:[.,][0-9]*)?)(?:[eE]([+-]?[0-9]+))?")
# 1.000 is one in London and a thousand in Berlin, and 1,000 the reverse.
_AMBIGUOUS = re.compile(r"\+?[1-9][0-9]{0,2}[.,][0-9]{3}")
# Grouped digits that can be read one way only: 1 024, 1,048,576, 1.024,00.
_GROUPED = re.compile(
    r"(\+?[1-9][0-9]{0,2}([.,'\u2019_ \xa0\u202f])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)[.,]0+)?"
)
# Past this, an exponent puts any number that fits in a file out of range. Decimal cannot hold them all.
_MAX_EXPONENT = 10**9


class Value(NamedTuple):
    """A value as the file spells it."""

    text: str
    place: Place


class Record(NamedTuple):
    size: Size
    unused: list[str]
    """Details that it gives, and that count only beside an op."""


def field_name(name: str) -> str | None:
    """The field that a column or key stands for, or None for one that is ignored."""
    return _FIELDS.get(name.strip().lower())


def find_fields(names: Sequence[str], place: Place) -> dict[str, int]:
    """The positions of N, C, H, W and, if they are there, the label and the details."""
    positions: dict[str, int] = {}
    has_op = "op" in map(field_name, names)
    for position, name in enumerate(names):
        if field := field_name(name):
            if field in positions and (has_op or field not in DETAILS):
                cause = f"{field} is given twice, the second time as {shown(name)}, which is ambiguous"
                raise InputError(cause, "remove or rename one", place)
            positions[field] = position
    if missing := [name for name in EXTENTS if name not in positions]:
        raise InputError(f"missing {', '.join(missing)}", "give every size N, C, H and W by name", place)
    return positions


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text.strip()) is not None


def make_record(extents: Mapping[str, Value], label: str, details: Mapping[str, str], place: Place) -> Record:
    n, c, h, w = (_extent(name, extents[name]) for name in EXTENTS)
    given = stated(details)
    try:
        return Record(Size(n, c, h, w, label, **size_options(given)), [] if "op" in given else list(given))
    except (ValueError, TypeError) as error:
        raise InputError(str(error), "change this size or remove it", place) from None


def _extent(name: str, value: Value) -> int:
    text = value.text.strip()

    def refuse(cause: str, fix: str = "write a positive whole number, such as 64") -> InputError:
        return InputError(f"{name} is {shown(text)}, which {cause}", fix, value.place)

    if not text:
        raise InputError(f"{name} is empty", "fill it in or remove this size", value.place)
    if _AMBIGUOUS.fullmatch(text):
        digits = re.sub(r"\D", "", text)
        raise refuse(f"is ambiguous ({digits} or a decimal)", "write it without a point or comma")
    grouped = _GROUPED.fullmatch(text)
    parts = _NUMBER.fullmatch(grouped[1].replace(grouped[2], "") if grouped else text)
    if not parts:
        raise refuse("is not a number")
    exponent = int(max(-_MAX_EXPONENT, min(_MAX_EXPONENT, float(parts[2] or 0))))
    # Decimal is exact, and compares 1e999999999 without expanding it.
    number = Decimal(f"{parts[1].replace(',', '.')}e{exponent}")
    if number <= 0:
        raise refuse("is not positive")
    if number > MAX_ELEMENTS:
        raise refuse(f"is past the limit of {MAX_ELEMENTS:,} elements a tensor", "use a smaller size")
    if number < 1 or number != int(number):
        raise refuse("is not a whole number")
    return int(number)
