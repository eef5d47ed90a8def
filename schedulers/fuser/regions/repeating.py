"""Whether a value had better be worked out twice than go through memory."""

from collections.abc import Set

from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of
from schedulers.fuser.roundings import Mark
from schedulers.torch_internals import compiling

# How far to look for the tensors from which a node could be worked out again.
MOST_RECOMPUTED = 48


def is_cheap_to_repeat(node: Node, spare: Set[Node] = frozenset()) -> bool:
    """Whether it may be worked out again, and that moves fewer bytes than writing and reading it would.

    The kernel has no need of those that are `spare`, so they would still be worked out only once.
    """
    if Mark.ONCE.is_on(node) and node not in spare:
        return False
    waiting, seen, read = list(node.all_input_nodes), set(), 0
    size = aten.bytes_of(node)
    while waiting:
        if (source := waiting.pop()) in seen or aten.is_constant(source):
            continue
        seen.add(source)
        is_bound = Mark.ONCE.is_on(source) and source not in spare and not aten.is_stored(source)
        if is_bound or compiling.is_uniform_random(source) or len(seen) > MOST_RECOMPUTED:
            return False
        if aten.elements_of(source) < aten.elements_of(node):  # a weight or a mean is next to nothing
            continue
        if op_of(source) in aten.VIEWS or (aten.is_pointwise(source) and not aten.is_stored(source)):
            waiting += source.all_input_nodes
        else:
            read += aten.bytes_of(source)
    return read < 2 * size


def ends_a_larger_reduction(node: Node) -> bool:
    """Whether it is only combined with the results of reductions, which have more elements to read.

    Inductor works it out in their kernels, for next to nothing. If it were stored, Inductor would have no
    reason to keep such a reduction beside its user, and might hold that large input for longer.
    """
    return all(
        aten.is_pointwise(user) and any(_is_reduced_to(node, other) for other in user.all_input_nodes)
        for user in aten.final_users(node)
    )


def _is_reduced_to(like: Node, node: Node) -> bool:
    while (aten.is_view(node) or aten.is_pointwise(node)) and len(node.all_input_nodes) == 1:
        node = node.all_input_nodes[0]
    return aten.is_reduction(node) and aten.elements_of(node) == aten.elements_of(like)
