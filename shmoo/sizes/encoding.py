"""Read a file of sizes as text, whichever encoding it was saved in."""

import codecs
import re
from pathlib import Path

from shmoo.sizes.errors import InputError

# Room for over 100,000 CSV rows, yet a data set passed by mistake is refused unread.
MAX_FILE_BYTES = 4 * 2**20

# Control characters other than white space, and halves of surrogate pairs.
NOT_TEXT = re.compile(r"[\x00-\x08\x0e-\x1f\ud800-\udfff]")

_SAVE_AS_TEXT = "save it as CSV, TSV or JSON in UTF-8"
# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_BINARY_FORMATS = {
    b"PK\x03\x04": "an Excel workbook or another zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook or another Office document",
    b"\x1f\x8b": "gzip-compressed",
}


def read_text(path: Path) -> str:
    """The text of a file or pipe, with its line endings as they were."""
    data = _read_bytes(path)
    for magic, kind in _BINARY_FORMATS.items():
        if data.startswith(magic):
            raise InputError(f"the file is {kind}, not text", _SAVE_AS_TEXT)
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        before = data[: error.start].decode(encoding)
        cause = f"byte {data[error.start]:#04x} is not {encoding} text, so the file is binary or damaged"
        raise InputError(cause, _SAVE_AS_TEXT, 1 + line_breaks(before)) from None
    text = text.lstrip("\ufeff").removesuffix("\x1a")  # Windows' `copy` appends Ctrl-Z.
    if found := NOT_TEXT.search(text):
        cause = f"{found[0]!r} is not text, so the file is binary or damaged"
        raise InputError(cause, _SAVE_AS_TEXT, 1 + line_breaks(text[: found.start()]))
    return text


def line_breaks(text: str) -> int:
    """Count LF, CRLF and CR line endings."""
    return text.count("\n") + text.count("\r") - text.count("\r\n")


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)  # A pipe has no size to check beforehand.
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        fix = "give the path of a readable CSV, TSV or JSON file"
        raise InputError(f"cannot read the file ({reason})", fix) from None
    if len(data) > MAX_FILE_BYTES:
        cause = f"the file is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB"
        raise InputError(cause, "split it, or drop the columns other than N, C, H, W and label")
    return data


def _encoding(data: bytes) -> str:
    for encoding in ("utf-8", *_WIDE_ENCODINGS):
        if data.startswith(codecs.encode("\ufeff", encoding)):
            return encoding
    if b"\0" in data:
        # Without a mark: a list of sizes is mostly ASCII, but only in the right encoding.
        for encoding in _WIDE_ENCODINGS:
            text = data.decode(encoding, "replace")
            if 2 * len(text.encode("ascii", "ignore")) > len(text):
                return encoding
    try:
        data.decode("utf-8")
    except UnicodeDecodeError:
        return "cp1252"  # What Excel on Western Windows calls "CSV".
    return "utf-8"
