"""Takes apart a `stack` of a few tensors that is only reduced along its new dimension.

`stack([a, b]).logsumexp(0)` is pointwise in a and b. Left as it is, autograd would save the whole stack, and
no region along the rows of a and b could reach across it.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, shape_of, value_of
from schedulers.fuser.building import Builder, erase_unused
from schedulers.fuser.visit import Visit
from schedulers.fuser.with_autograd.parts import Parts, is_fold, is_long
from schedulers.torch_internals import compiling

_ATEN = aten.aten
# Every op on the stack is written out once for each part.
MOST_PARTS, MOST_OPS = 4, 32


def take_apart(visit: Visit) -> Iterator[Node]:
    for cat in visit.graph.find_nodes(op="call_function", target=_ATEN.cat.default):
        if visit.settings.wrong_device(value_of(cat).device) or not (found := _stack_of(cat)):
            continue
        stack, dim = found
        if nodes := _uses(stack, dim):
            yield stack
            _spell_by_parts(cat, stack, nodes, dim)


def _stack_of(cat: Node) -> tuple[Node, int] | None:
    """The stack, and its new dimension counted from the end. torch may concatenate, and then reshape."""
    pieces: Any = cat.args[0]
    given: Any = cat.args[1] if len(cat.args) > 1 else 0
    shape, dim = shape_of(pieces[0]), given % value_of(cat).dim()
    alike = all(shape_of(piece) == shape and value_of(piece).dtype == value_of(cat).dtype for piece in pieces)
    if not alike or not 1 < len(pieces) <= MOST_PARTS or not value_of(cat).is_floating_point():
        return None
    views = [user for user in cat.users if op_of(user) in aten.RESHAPES and len(cat.users) == 1]
    if views and shape_of(views[0]) == [*shape[:dim], len(pieces), *shape[dim:]]:
        return views[0], dim - len(shape) - 1
    return (cat, dim - len(shape)) if shape[dim] == 1 else None


def _uses(stack: Node, dim: int) -> list[Node]:
    """All that follows from it up to where that dimension is gone, if each can be spelled by parts."""
    stacked, ends, waiting = {stack}, set(), list(stack.users)
    while waiting:
        node = waiting.pop()
        if compiling.is_checkpointed(node):
            return []
        if _ends_the_stack(node, dim):
            ends.add(node)
        elif (
            not aten.is_pointwise(node)
            or value_of(node).dim() != value_of(stack).dim()
            or len(stacked) > MOST_OPS
        ):
            return []
        elif node not in stacked:
            stacked.add(node)
            waiting += node.users
    others = (arg for node in stacked - {stack} for arg in node.all_input_nodes if arg not in stacked)
    is_broadcast = not any(is_long(arg, dim) for arg in others)
    return sorted((stacked | ends) - {stack}) if is_broadcast and any(map(aten.is_reduction, ends)) else []


def _ends_the_stack(node: Node, dim: int) -> bool:
    if op_of(node) is not _ATEN.select:
        return is_fold(node, dim)
    # In the forward, a caller could tell that it is no copy of the part.
    is_along = node.args[1] in (dim, dim + value_of(node.args[0]).dim())
    return compiling.is_backward(node) and is_along and isinstance(node.args[2], int)


def _spell_by_parts(cat: Node, stack: Node, nodes: list[Node], dim: int) -> None:
    pieces: Any = cat.args[0]
    lift, parts = partial(Builder(cat).call, _ATEN.unsqueeze.default), Parts(dim, len(pieces))
    parts.known[stack] = [piece if stack is cat else lift(piece, dim) for piece in pieces]
    for node in nodes:
        if aten.is_pointwise(node):
            parts.spell(node)
        elif op_of(node) is _ATEN.select:
            parts.put_in_place_of(node, parts.known[node.all_input_nodes[0]][cast(int, node.args[2])])
        else:
            parts.fold(node)
    erase_unused(nodes)
