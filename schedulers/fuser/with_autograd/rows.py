"""What the stages for losses ask of a graph: which rows are long, and what follows element by element."""

from collections.abc import Callable, Iterable

import torch
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.partition.inductor_time import LONGEST_HELD_ROW
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling

# A bound on the nodes that one search visits.
MOST_FOLLOWED = 128


def sums_of_long_rows(visit: Visit) -> list[Node]:
    """A short row stays in registers, so that a second pass over it is free."""

    def is_wanted(total: Node) -> bool:
        source, dims = aten.value_of(total.args[0]), aten.reduced_dims(total)
        if len(dims) != 1 or total.kwargs.get("dtype") or visit.settings.wrong_device(source.device):
            return False
        if source.dtype not in (torch.float32, *aten.SIXTEEN_BITS) or not aten.elements_of(total):
            return False
        return compiling.size_hint(source.shape[dims[0]]) > (1 if visit.settings.force else LONGEST_HELD_ROW)

    return list(
        filter(is_wanted, visit.graph.find_nodes(op="call_function", target=aten.aten.sum.dim_IntList))
    )


def reached(start: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    found = list(dict.fromkeys(start))
    for node in found:
        if len(found) < MOST_FOLLOWED:
            found += [other for other in neighbours(node) if other not in found]
    return found
