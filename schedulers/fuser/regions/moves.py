"""The ops that move elements, or combine a few neighbours.

A region holds such a *move* as a producer. For each element of its result, it works out which elements of the
arguments it needs, and then the ops behind those, down to loads at computed indices.
"""

from math import prod
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, shape_of, value_of
from schedulers.torch_internals import compiling, max_pool

_ATEN = aten.aten
# Each part of a concatenation, and each place in a window, is one more load for every element.
MOST_PARTS, LARGEST_WINDOW = 4, 9

MAX_POOLS = frozenset(compiling.pooling_prims())
UNPOOL, WINNERS = max_pool.UNPOOL.overloadpacket, max_pool.WINNERS.overloadpacket
POOLS = MAX_POOLS | {UNPOOL, WINNERS, _ATEN.avg_pool2d, _ATEN.avg_pool2d_backward}
INDEXING = frozenset({_ATEN.index, _ATEN._unsafe_index, _ATEN.embedding, _ATEN.gather})
PADS = frozenset({_ATEN.slice_scatter, _ATEN.constant_pad_nd})
MOVES = POOLS | INDEXING | PADS | aten.WINDOWS | {_ATEN.cat}


class Span(NamedTuple):
    """A pooling window along one dimension."""

    length: int
    stride: int
    padding: int


def named(node: Node) -> dict[str, Any]:
    """Its arguments by name, with their defaults. The first is `input` wherever torch calls it `self`."""
    found = torch.fx.operator_schemas.normalize_function(
        node.target,  # type: ignore[arg-type]
        node.args,
        node.kwargs,
        normalize_to_only_use_kwargs=True,
    )
    assert found is not None
    return found.kwargs


def spans_of(pool: Node, axes: int = 2) -> list[Span]:
    given = named(pool)
    kernel = given.get("kernel") or given["kernel_size"]
    lists = (kernel, given["stride"] or kernel, given["padding"] or [0])  # one number stands for every axis
    return [Span(*(each[dim % len(each)] for each in lists)) for dim in range(axes)]


def overlaps(pool: Node) -> bool:
    """Whether a region can hold it, and an element lies in several of its windows."""
    return is_move(pool) and any(span.length > span.stride for span in spans_of(pool))


def roll_shift(index: Node) -> tuple[int, int] | None:
    """For the index by which torch spells a roll: what it adds to each place, and where that wraps around."""
    if op_of(index) is not _ATEN.fmod or op_of(total := index.all_input_nodes[0]) is not _ATEN.add:
        return None
    places, shift, length = total.all_input_nodes[0], total.args[1], index.args[1]
    counts = op_of(places) is aten.prims.iota and (places.kwargs["start"], places.kwargs["step"]) == (0, 1)
    if not (counts and isinstance(shift, int) and isinstance(length, int)) or total.kwargs:
        return None
    return (shift, length) if 0 <= shift <= length == places.args[0] else None


def is_move(node: Node) -> bool:
    op = op_of(node)
    if op not in MOVES:
        return False
    given, dtypes = named(node), [value_of(arg).dtype for arg in aten.tensor_arguments(node)]
    if op in POOLS:
        spans, kernel = spans_of(node), given.get("kernel") or given["kernel_size"]
        plain = (
            len(kernel) <= 2
            and set(given.get("dilation") or [1]) == {1}
            and len(given.get("dilation") or "hw") == 2
        )
        fixed = all(isinstance(number, int) for span in spans for number in span)
        floats = aten.first_result(node).is_floating_point()
        return plain and fixed and floats and prod(span.length for span in spans) <= LARGEST_WINDOW
    if op in INDEXING:
        indices = (
            node.args[1] if op in (_ATEN.index, _ATEN._unsafe_index) else [given.get("index", node.args[1])]
        )
        whole = (torch.int32, torch.int64)
        ranked = op is not _ATEN.gather or value_of(node.args[0]).dim()
        return bool(ranked) and all(each is None or value_of(each).dtype in whole for each in indices)  # type: ignore[union-attr]
    if op is _ATEN.cat and len(given["tensors"]) > MOST_PARTS:
        return False
    dtypes += [value_of(arg).dtype for arg in node.all_input_nodes if aten.is_constant(arg)]
    fixed = not isinstance(given.get("step"), Node) and not isinstance(given.get("value"), Node)
    return fixed and set(dtypes) == {value_of(node).dtype}


def sources_of(move: Node) -> list[Node]:
    """The tensors whose elements it needs."""
    if op_of(move) is _ATEN.avg_pool2d_backward:  # the second only gives a shape
        return [arg for arg in aten.tensor_arguments(move) if arg is move.args[0]]
    is_indexed = op_of(move) in (_ATEN.index, _ATEN._unsafe_index)
    rolls = [
        arg for arg in move.all_input_nodes if is_indexed and arg is not move.args[0] and roll_shift(arg)
    ]
    return [arg for arg in aten.tensor_arguments(move) if arg not in rolls]


def repeats_its_sources(move: Node) -> bool:
    """Whether the ops behind it are worked out several times for each element."""
    return op_of(move) in POOLS or op_of(move) is _ATEN.cat


def padded_dims(pad: Node, source: Node) -> list[int] | None:
    """For an op that puts `source` into a larger tensor in one piece: the dimensions that grow."""
    if op_of(pad) not in PADS or not is_move(pad) or named(pad).get("step", 1) != 1:
        return None
    if source is not pad.args[op_of(pad) is _ATEN.slice_scatter] or pad.args.count(source) > 1:
        return None
    return [dim for dim, (a, b) in enumerate(zip(shape_of(pad), shape_of(source), strict=True)) if a != b]
