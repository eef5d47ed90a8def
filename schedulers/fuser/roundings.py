"""One rounding for each value: where a value meets its own reduction again, both must see the same bits.

A compiler may work a value out twice, in two kernels or once more in backward. Our arithmetic rounds a little
differently from Inductor's, and a 16-bit float is rounded only where it is stored. With two versions of `t`,
`t == t.amax()` may hold nowhere, and `t - t.amin()` may be negative.

This module finds such values and marks their nodes. A mark that is made before autograd's graph is cut in two
is in both the forward and the backward.
"""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from itertools import islice

from torch import Tensor
from torch.fx import Node

from schedulers.fuser import aten, reduction_kinds
from schedulers.fuser.aten import op_of, value_of
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling


class Mark(Enum):
    ONCE = "schedulers_once"
    """Only one kernel may work it out. All others read what that one stores."""
    ROUNDED = "schedulers_rounded"
    """A 16-bit float that every kernel rounds, since some kernel reads it from memory."""
    UNROUNDED = "schedulers_unrounded"
    """A 16-bit float that no kernel rounds, and which therefore must not go through memory."""

    def is_on(self, node: Node) -> bool:
        return self.value in node.meta and node.op == "call_function"

    def put_on(self, node: Node) -> None:
        node.meta[self.value] = True
        if self is Mark.ROUNDED:
            node.meta.pop(Mark.UNROUNDED.value, None)


# How many nodes a search visits, which keeps the work for one reduction apart from the size of the graph.
MOST_FOLLOWED = 64

_ATEN = aten.aten
_MOVES = """gather index _unsafe_index index_select take cat constant_pad_nd flip repeat roll split
    split_with_sizes slice_scatter select_scatter"""
_MOVING = frozenset({*(getattr(_ATEN, name) for name in _MOVES.split()), *aten.WINDOWS})
# Each element of their result is an element of an argument, but for its sign.
_COPYING = _MOVING | aten.VIEWS | aten.CHOICES | {_ATEN.clone, _ATEN.abs, _ATEN.neg, _ATEN.relu, _ATEN.where}
_SCALING = frozenset({_ATEN.mul, _ATEN.div, aten.prims.convert_element_type})

Test = Callable[[Node], bool]


def mark_within(visit: Visit) -> Iterator[Node]:
    """For a forward, backward or inference graph. Marks alone change nothing, so it yields no node."""
    for node in visit.graph.nodes:
        if compiling.is_uniform_random(node):
            Mark.ONCE.put_on(node)
        for value in _meetings(node, _is_elementwise):
            Mark.ONCE.put_on(value)
    return iter(())


def mark_across(visit: Visit) -> Iterator[Node]:
    """For the graph that has both the forward and the backward. What is not saved is worked out again."""
    for node in visit.graph.nodes if compiling.is_backward_graph(visit.graph) else ():
        if compiling.is_checkpointed(node):  # backward then reduces it anew
            continue
        for value, meetings in _meetings(node, _is_exact).items():
            if visit.settings.wrong_device(value_of(value).device):
                continue
            # A softmax's input is too large to save. Its exponential hides the last bit of an fp32, but not
            # that of a 16-bit float.
            if all(map(_shifts_an_exponent, meetings)):
                _mark_16_bits_behind(value)
            else:
                compiling.save_for_backward(value)
                if _has_16_bits(value):
                    Mark.ROUNDED.put_on(value)
                yield value


def round_behind(tensors: Iterable[Node]) -> None:
    """For what a region reads from memory, and so sees rounded."""
    for node in _search(tensors, _arguments, _is_exact):
        if Mark.ONCE.is_on(node) and _has_16_bits(node):
            Mark.ROUNDED.put_on(node)


def have_inductor_round(visit: Visit) -> Iterator[Node]:
    """For the nodes that are marked `ROUNDED`, and that no region has taken."""
    for node in [node for node in visit.graph.nodes if Mark.ROUNDED.is_on(node)]:
        if users := [user for user in node.users if aten.is_inlining(user) or aten.is_view(user)]:
            rounded = compiling.rounded_copy(node)
            for user in users:
                user.replace_input_with(node, rounded)
            yield node


def _meetings(reduction: Node, follows: Test) -> dict[Node, list[Node]]:
    """The inexact values that go into a reduction, with the nodes in which each meets its result again.

    Any use beside a maximum or a minimum counts. Beside a sum, or an element picked by its place, only
    a comparison does: other arithmetic hides a last bit.
    """
    selects = reduction_kinds.selects(reduction)
    if not (selects or aten.is_reduction(reduction) or op_of(reduction) in _MOVING):
        return {}
    behind = _search(_arguments(reduction), _arguments, _is_exact)
    if not (values := [node for node in behind if _is_inexact(node)]):
        return {}
    results = _search([reduction], _users, lambda node: node is reduction or _carries(node, follows))
    found: dict[Node, list[Node]] = {}
    for meeting in results:
        if aten.is_pointwise(meeting) and (selects or op_of(meeting) in aten.COMPARISONS):
            others = [arg for arg in _arguments(meeting) if arg not in results or not _carries(arg, follows)]
            others = [arg for arg in others if arg is not reduction]
            reached = _search(others, _arguments, lambda node: node is not reduction and follows(node))
            for value in values:
                if value in reached:
                    found.setdefault(value, []).append(meeting)
    return found


def _search(start: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]], follows: Test) -> list[Node]:
    """The nearest nodes, and those beyond each one that `follows`."""
    found = dict.fromkeys(start)
    waiting = deque(found)
    while waiting and len(found) < MOST_FOLLOWED:
        if follows(node := waiting.popleft()):
            fresh = [other for other in islice(neighbours(node), MOST_FOLLOWED) if other not in found]
            found |= dict.fromkeys(fresh)
            waiting += fresh
    return list(found)


def _arguments(node: Node) -> list[Node]:
    return [arg for arg in node.all_input_nodes if _has_floats(arg)]


def _users(node: Node) -> Iterable[Node]:
    return node.users


def _has_floats(node: Node) -> bool:
    value = value_of(node)
    first = value[0] if isinstance(value, tuple | list) and value else value
    return isinstance(first, Tensor) and first.is_floating_point()


def _has_16_bits(node: Node) -> bool:
    return getattr(value_of(node), "dtype", None) in aten.SIXTEEN_BITS


def _is_exact(node: Node) -> bool:
    if op_of(node) is aten.prims.convert_element_type:
        return bool(value_of(node).itemsize > value_of(node.args[0]).itemsize)
    return op_of(node) in _COPYING or op_of(node) is operator.getitem


def _is_inexact(node: Node) -> bool:
    """Whether two kernels that work it out could get different bits."""
    return aten.is_inlining(node) and not _is_exact(node) and isinstance(value_of(node), Tensor)


def _is_elementwise(node: Node) -> bool:
    return _is_exact(node) or aten.is_pointwise(node)


def _carries(node: Node, follows: Test) -> bool:
    """Whether a reduction's result is still in it, after a cast or after another selection too."""
    again = reduction_kinds.selects(node) or op_of(node) is aten.prims.convert_element_type
    return _has_floats(node) and (again or follows(node))


def _shifts_an_exponent(meeting: Node) -> bool:
    following = _search([meeting], _users, lambda node: node is meeting or op_of(node) in _SCALING)
    return op_of(meeting) is _ATEN.sub and any(op_of(node) is _ATEN.exp for node in following)


def _mark_16_bits_behind(value: Node) -> None:
    size = aten.elements_of(value)
    for node in sorted(_search([value], _arguments, _is_elementwise)):
        may_be_unrounded = _is_inexact(node) or any(map(Mark.UNROUNDED.is_on, node.all_input_nodes))
        if not (_has_16_bits(node) and _is_elementwise(node) and may_be_unrounded):
            continue
        stays_in_kernel = all(
            aten.is_pointwise(user) or aten.is_reduction(user) or op_of(user) in aten.VIEWS
            for user in node.users
        )
        # A region reads a small tensor, such as a bias, rather than work it out for each element.
        is_read = not stays_in_kernel or aten.elements_of(node) < size or compiling.is_users_cast(node)
        (Mark.ROUNDED if is_read or Mark.ROUNDED.is_on(node) else Mark.UNROUNDED).put_on(node)
