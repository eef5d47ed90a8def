"""Spell the gradient of rows that are put in another order as a lookup in the opposite order.

A mixture of experts sorts its tokens by expert, and later sorts them back. Autograd adds each row's gradient
to zeros with atomic operations, as it must for any indices. Backward alone could not tell that saved indices
are a permutation.
"""

from collections.abc import Iterator
from operator import getitem
from typing import Any

import torch
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, shape_of, value_of
from schedulers.fuser.building import Builder, erase_unused
from schedulers.fuser.inductor_fixes.crowded_scatters import adds_to_zeros
from schedulers.fuser.inductor_fixes.short_sums import MOST_TERMS
from schedulers.fuser.visit import Visit

_ATEN = aten.aten
_PUT = _ATEN.index_put.default


def look_up_in_reverse(visit: Visit) -> Iterator[Node]:
    for node in visit.graph.find_nodes(op="call_function", target=_PUT):
        _, indices, terms = tuple[Any, ...](node.args[:3])
        by_rows = len(indices) == 1 and aten.elements_of(node) > 1
        if not (by_rows and adds_to_zeros(node)) or visit.settings.wrong_device(value_of(node).device):
            continue
        (order, copies), (rows, *row) = _divided(indices[0]), shape_of(node)
        is_whole = shape_of(terms) == [rows * copies, *row] and shape_of(order) == [rows * copies]
        if is_whole and value_of(node).is_floating_point() and _is_permutation(order):
            build = Builder(node)
            found = build.call(_ATEN.index.Tensor, terms, [_inverse(order, build)])
            if copies > 1:
                lengths = [build.length_of(terms, dim) for dim in range(1, 1 + len(row))]
                found = build.call(_ATEN.reshape.default, found, [-1, copies, *lengths])
                found = build.call(_ATEN.sum.dim_IntList, found, [1])
            node.replace_all_uses_with(found := build.laid_out(found))
            erase_unused([node])
            yield found


def _divided(index: Node) -> tuple[Node, int]:
    """Each token has a few copies among the sorted rows, so its index is one of theirs over their number."""
    floors = op_of(index) is _ATEN.div and index.kwargs.get("rounding_mode") in ("floor", "trunc")
    given: Any = index.args
    return given[:2] if floors and type(given[1]) is int and 0 < given[1] <= MOST_TERMS else (index, 1)


def _is_permutation(node: Node) -> bool:
    """For a tensor of one dimension."""
    is_sorted = node.target is getitem and op_of(node.all_input_nodes[0]) is _ATEN.sort and node.args[1] == 1
    return bool(is_sorted) or _inverted(node) is not None


def _inverted(node: Node) -> Node | None:
    """The permutation `order`, for the result of `inverse[order] = arange(len(order))`."""
    if node.target is not _PUT or any(node.args[3:]) or node.kwargs:
        return None
    _, (order, *others), numbers = tuple[Any, ...](node.args[:3])
    counts = op_of(numbers) is aten.prims.iota and (numbers.kwargs["start"], numbers.kwargs["step"]) == (0, 1)
    is_whole = not others and shape_of(order) == shape_of(numbers) == shape_of(node)
    is_no_mask = value_of(node).dtype in (torch.int32, torch.int64)
    return order if counts and is_whole and is_no_mask and _is_permutation(order) else None


def _inverse(order: Node, build: Builder) -> Node:
    if known := _inverted(order):
        return known
    length, device = build.length_of(order, 0), value_of(order).device
    numbers = build.arange(length, device)
    zeros = build.call(_ATEN.full.default, [length], 0, dtype=torch.int64, device=device)
    return build.call(_PUT, zeros, [order], numbers)
