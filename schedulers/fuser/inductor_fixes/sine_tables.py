"""Store a small table of sines or cosines that a much larger tensor reads, as a rotary embedding's is.

Left alone, Inductor works an entry out anew for every element that uses it, in every layer.
"""

from collections.abc import Iterator

from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, value_of
from schedulers.fuser.storing import store
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling

# Exact versions take dozens of instructions, where `exp` or `rsqrt` takes one or two.
COSTLY = (aten.aten.sin, aten.aten.cos, aten.aten.tan)
# A table takes a launch of its own, in whose time a GPU works out about this many entries.
FEWEST_SAVED = 1 << 20


def store_tables(visit: Visit) -> Iterator[Node]:
    graph, settings = visit.graph, visit.settings
    for node in [node for node in graph.nodes if op_of(node) in COSTLY]:
        table = value_of(node)
        if not compiling.is_plain_fake(table) or settings.wrong_device(table.device):
            continue
        saved = _uses(node) - aten.elements_of(node)
        if (
            saved >= (1 if settings.force else max(FEWEST_SAVED, aten.elements_of(node)))
            and table.is_contiguous()
        ):
            store(node)
            yield node


def _uses(table: Node) -> int:
    """The elements of all the pointwise results that it is broadcast into."""
    size, total, waiting, seen = aten.elements_of(table), 0, [table], set[Node]()
    while waiting:
        for user in waiting.pop().users:
            if user in seen or not (aten.is_view(user) or aten.is_pointwise(user)):
                continue
            seen.add(user)
            if aten.is_pointwise(user) and aten.elements_of(user) > size:
                total += aten.elements_of(user)
            else:
                waiting.append(user)
    return total
