"""Parse JSON into a tree that keeps what `json` drops: lines, repeated keys and the spelling of numbers."""

import json
import re
from dataclasses import dataclass
from typing import Literal

from shmoo.sizes.errors import InputError, shown

# Lists of sizes are a few levels deep. This leaves room for metadata, far inside Python's stack.
MAX_DEPTH = 64

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[][{}\n]|[^][{}\s,:"]+')
_COMMENT_LINE = re.compile(r"^[ \t]*(?://|#).*", re.MULTILINE)
_CONTENT = re.compile(r"[^ \t\n]")


@dataclass(slots=True, eq=False)
class Node:
    kind: Literal["object", "list", "string", "literal"]
    text: str
    line: int
    children: list["Node"]
    key: str = ""  # Its name in the object that holds it.


def parse_documents(text: str) -> list[Node]:
    """The top-level values: one for JSON, and one a line for JSON Lines."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
    text = _COMMENT_LINE.sub("", text)  # Safe, because a JSON string cannot span lines.
    _check_syntax(text)
    stack = [Node("list", "", 1, [])]
    line = 1
    key: str | None = None
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token == "\n":
            line += 1
        elif token in ("]", "}"):
            stack.pop()
        elif stack[-1].kind == "object" and key is None:
            key = json.loads(token)
        else:
            node = _node(token, line)
            node.key, key = key or "", None
            stack[-1].children.append(node)
            if token in ("[", "{"):
                if len(stack) > MAX_DEPTH:
                    cause = f"the JSON is nested deeper than the limit of {MAX_DEPTH} levels"
                    raise InputError(cause, "save the sizes as a flat list of objects", line)
                stack.append(node)
    return stack[0].children


def _node(token: str, line: int) -> Node:
    if token == "{":
        return Node("object", "{...}", line, [])
    if token == "[":
        return Node("list", "[...]", line, [])
    if token.startswith('"'):
        return Node("string", json.loads(token), line, [])
    return Node("literal", token, line, [])


def _check_syntax(text: str) -> None:
    decoder = json.JSONDecoder(parse_int=str)  # int() would refuse a long number without naming its line.
    end = 0
    try:
        while content := _CONTENT.search(text, end):
            _, end = decoder.raw_decode(text, content.start())
    except RecursionError:
        return  # The text is valid to beyond MAX_DEPTH, where building the tree stops and names the line.
    except json.JSONDecodeError as error:
        rest = text[error.pos :].partition("\n")[0]
        where = f"column {error.colno}, {shown(rest)}" if rest else "the end of the line"
        cause = f"invalid JSON at {where} ({error.msg.removesuffix(' at')})"
        fix = "use double quotes, close every bracket, and remove comments and trailing commas"
        raise InputError(cause, fix, error.lineno) from None
