"""Have each costly part of a concatenation written by itself, straight into its place in the result.

Left alone, Inductor works out every part for every element, and then chooses one. In the backward of a gated
activation such as GEGLU, that makes the kernel nearly three times as slow as its memory traffic.
"""

from collections.abc import Iterator

import torch
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, value_of
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling, inductor_ir

# Inductor's version of each takes a dozen instructions or more: about all that a GPU has time for while it
# moves one element.
COSTLY = (aten.aten.erf, aten.aten.tanh, aten.aten.exp, aten.aten.sigmoid, aten.aten.log)
# The parts may take a launch each, in whose time a GPU works out about this many elements.
FEWEST_ELEMENTS = 1 << 20

_library = torch.library.Library("schedulers", "FRAGMENT")
_library.define("joined(Tensor[] parts, int dim) -> Tensor", tags=[torch.Tag.flexible_layout])
_library.impl("joined", torch.cat, "CompositeExplicitAutograd")
JOINED = torch.ops.schedulers.joined.default
torch.library.register_fake(JOINED, lambda parts, dim: torch.cat(parts, dim), lib=_library)
inductor_ir.lower_with(JOINED, inductor_ir.written_side_by_side)


def join_costly_parts(visit: Visit) -> Iterator[Node]:
    settings = visit.settings
    for node in visit.graph.find_nodes(op="call_function", target=aten.aten.cat.default):
        result, parts = value_of(node), node.all_input_nodes
        if not compiling.is_plain_fake(result) or settings.wrong_device(result.device):
            continue
        elements = aten.elements_of(node)
        worth_it = elements >= (1 if settings.force else FEWEST_ELEMENTS) and any(map(_is_costly, parts))
        together = all(compiling.context_of(part) == compiling.context_of(node) for part in parts)
        if (
            worth_it
            and together
            and aten.is_stored(node)
            and all(_is_like(value_of(part), result) for part in parts)
        ):
            dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
            node.target, node.args, node.kwargs = JOINED, (node.args[0], dim % result.dim()), {}
            yield node


def _is_like(part: torch.Tensor, result: torch.Tensor) -> bool:
    """`cat` also converts types, and skips empty parts of any shape."""
    return part.dtype == result.dtype and all(map(compiling.size_hint, part.shape))


def _is_costly(part: Node) -> bool:
    """Whether the ops that Inductor would work out inside the concatenation include a costly one."""
    waiting, seen = [part], set[Node]()
    while waiting:
        node = waiting.pop()
        if node in seen or not (aten.is_view(node) or aten.is_pointwise(node)) or aten.is_stored(node):
            continue
        if op_of(node) in COSTLY:
            return True
        seen.add(node)
        waiting += node.all_input_nodes
    return False
