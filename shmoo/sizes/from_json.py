"""Find the sizes in JSON, in the layouts that people and pandas write."""

from collections.abc import Iterator

from shmoo.sizes.encoding import NOT_TEXT
from shmoo.sizes.errors import InputError, shown
from shmoo.sizes.json_tree import Node, parse_documents
from shmoo.sizes.records import EXTENTS, LABEL, Value, field_name, find_fields, make_size
from shmoo.sizes.size import Size

_USE_OBJECTS = 'write a list of objects such as [{"N": 8, "C": 64, "H": 56, "W": 56}]'


def json_sizes(text: str) -> Iterator[Size]:
    for document in parse_documents(text):
        marked: set[Node] = set()
        _mark_holders(document, marked)
        yield from _sizes(document, marked)


def _sizes(node: Node, marked: set[Node]) -> Iterator[Size]:
    children = node.children
    if node.kind == "list":
        if children and _is_header(children[0]):
            yield from _rows(children[0], children[1:])
        else:
            yield from map(_record, children)
    elif split := _split_table(node):
        yield from _rows(*split)
    elif _extent_keys(node) == len(EXTENTS):
        if nested := next((child for child in children if child in marked), None):
            cause = f"sizes are both in {shown(nested.key)} and beside it, which is ambiguous"
            raise InputError(cause, "keep only one of them", nested.line)
        by_column = all(child.kind in ("list", "object") for child in children if field_name(child.key))
        yield from _columns(node) if by_column else [_record(node)]
    else:
        yield from _unwrap(node, marked)


def _unwrap(node: Node, marked: set[Node]) -> Iterator[Size]:
    """An object that holds one list of sizes, or one size under each key."""
    holders = [child for child in node.children if child in marked]
    if not holders:
        if _extent_keys(node):
            _record(node)  # Names the missing keys.
        raise InputError(f"{shown(node.text)} holds no sizes with N, C, H and W", _USE_OBJECTS, node.line)
    if all(map(_extent_keys, holders)):
        # Objects with fewer keys than a size are read too, so that they are reported rather than lost.
        entries = [child for child in node.children if _extent_keys(child) or child in marked]
        if len(entries) > 1:
            yield from map(_record, entries)
            return
    if len(holders) > 1:
        cause = f"both {shown(holders[0].key)} and {shown(holders[1].key)} hold sizes, which is ambiguous"
        raise InputError(cause, "merge them into one list", holders[1].line)
    yield from _sizes(holders[0], marked)


def _mark_holders(node: Node, marked: set[Node]) -> None:
    """Collect the nodes that hold sizes at any depth, in one pass."""
    for child in node.children:
        if child.children:
            _mark_holders(child, marked)
    # One key such as "n" is likely to be metadata, and two a size with a mistake.
    if not marked.isdisjoint(node.children) or _extent_keys(node) > 1 or _is_table(node):
        marked.add(node)


def _extent_keys(node: Node) -> int:
    return len({field_name(child.key) for child in node.children}.intersection(EXTENTS))


def _is_header(node: Node) -> bool:
    return node.kind == "list" and {field_name(child.text) for child in node.children}.issuperset(EXTENTS)


def _is_table(node: Node) -> bool:
    if node.kind == "list":
        return bool(node.children) and _is_header(node.children[0])
    return _split_table(node) is not None


def _split_table(node: Node) -> tuple[Node, list[Node]] | None:
    """The header and rows of pandas' `orient="split"`."""
    if not any(child.key == "columns" and _is_header(child) for child in node.children):
        return None
    members = _by_key(node)
    return (members["columns"], members["data"].children) if "data" in members else None


def _rows(header: Node, rows: list[Node]) -> Iterator[Size]:
    fields = find_fields((name.text for name in header.children), header.line)
    for row in rows:
        if row.kind == "object":
            yield _record(row)
        elif len(row.children) == len(header.children):
            yield _size({name: row.children[position] for name, position in fields.items()}, row.line)
        else:
            cause = f"the row has {len(row.children)} value(s) for {len(header.children)} columns"
            raise InputError(cause, "give one value per column", row.line)


def _columns(node: Node) -> Iterator[Size]:
    """A list of values for each field, or pandas' object of values by row name."""
    members = _fields(node)
    columns = {name: _by_key(column) for name, column in members.items()}
    for name, column in columns.items():
        if unmatched := column.keys() ^ columns["N"].keys():
            cause = f"only one of N and {name} has a value for row {shown(min(unmatched))}"
            raise InputError(cause, "give every column the same rows", members[name].line)
    for key, n in columns["N"].items():
        yield _size({name: column[key] for name, column in columns.items()}, n.line)


def _by_key(node: Node) -> dict[str, Node]:
    members: dict[str, Node] = {}
    for position, child in enumerate(node.children):
        key = child.key if node.kind == "object" else str(position)
        if members.setdefault(key, child) is not child:
            cause = f"the key {shown(key)} is given twice, which is ambiguous"
            raise InputError(cause, "remove or rename one", child.line)
    return members


def _record(node: Node) -> Size:
    if node.kind != "object":
        raise InputError(f"{shown(node.text)} does not name N, C, H and W", _USE_OBJECTS, node.line)
    return _size(_fields(node), node.line)


def _fields(node: Node) -> dict[str, Node]:
    positions = find_fields((child.key for child in node.children), node.line)
    return {name: node.children[position] for name, position in positions.items()}


def _size(fields: dict[str, Node], line: int) -> Size:
    extents = {name: Value(fields[name].text, fields[name].line) for name in EXTENTS}
    return make_size(extents, _label(fields[LABEL]) if LABEL in fields else "", line)


def _label(node: Node) -> str:
    if node.kind in ("list", "object") or NOT_TEXT.search(node.text):
        raise InputError(f"the label {shown(node.text)} is not text", "write a plain string", node.line)
    # Python writes NaN for a label that is missing from a data frame.
    return "" if node.kind == "literal" and node.text in ("null", "NaN") else node.text
