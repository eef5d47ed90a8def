"""Follows the rows of a matrix product through the ops that work on each row by itself."""

import operator
from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, value_of
from schedulers.torch_internals import compiling, nested_graphs

_ATEN = aten.aten
# Each of these works along its argument `dim`, and treats every place in the other dimensions alike.
_ALONG_A_DIM = """gather scatter scatter_add scatter_reduce slice slice_scatter select select_scatter cat
    split split_with_sizes topk sort cumsum cumprod logcumsumexp"""
ALONG_A_DIM = frozenset(getattr(_ATEN, name) for name in _ALONG_A_DIM.split())
BY_NUMBER = frozenset({_ATEN.index, _ATEN.index_put})


class Cut(NamedTuple):
    """A slice of the rows. Seen as (outer, length, inner), they keep `count` of the middle, from `start`."""

    outer: Any
    length: Any
    inner: Any
    start: Any
    count: Any


class Place(NamedTuple):
    """Where a tensor has the product's rows. They are always in their own order."""

    dims: tuple[int, ...]
    """Those that number the rows. None of them has length 1."""
    cuts: tuple[Cut, ...] = ()


class Need(NamedTuple):
    """What an op needs of one argument."""

    place: Place
    shape: list[Any] | None = None
    """If the argument lacks some of the rows' dimensions, what it is broadcast to."""


Needs = dict[Node, Need]


def shape_of(node: Node) -> list[Any]:
    """Of its first result."""
    return [compiling.expression(extent) for extent in aten.first_result(node).shape]


def has_tensors(node: Node) -> bool:
    value = value_of(node)
    return isinstance(value[0] if isinstance(value, tuple | list) and value else value, Tensor)


def all_but_last(node: Node) -> Place:
    """As a product has its rows."""
    return Place(tuple(dim for dim, extent in enumerate(shape_of(node)[:-1]) if extent != 1))


def width_of(node: Node, place: Place) -> int:
    """The elements in each row."""
    width = prod(compiling.size_hint(n) for dim, n in enumerate(shape_of(node)) if dim not in place.dims)
    is_stacked = _is_stack(node) and _dim_of(node) in place.dims
    return width * len(argument(node, "tensors")) if is_stacked else width


def argument(node: Node, name: str) -> Any:
    return nested_graphs.named_arguments(node)[name]


def needs_of(node: Node, place: Place) -> Needs | None:
    """For a result that lies at `place`. Arguments that all rows share are left out. None if rows mix."""
    op, tensors = op_of(node), [arg for arg in node.all_input_nodes if has_tensors(arg)]
    if op is None or compiling.is_effectful(node.target):
        return None
    if op is operator.getitem:
        return {tensors[0]: Need(place)}
    if op in (_ATEN.expand, _ATEN.full) or _is_pointwise(node):
        needs = {arg: _broadcast(arg, node, place) for arg in tensors}
        return {arg: need for arg, need in needs.items() if need}
    if op in ALONG_A_DIM:
        return _along_a_dim(node, place, tensors)
    if op in BY_NUMBER:
        return _by_number(node, place)
    dims = _moved(node, place.dims, forward=False) if len(tensors) == 1 else None
    return {tensors[0]: Need(Place(dims, place.cuts))} if dims else None


def place_after(node: Node, arg: Node, place: Place) -> Place | None:
    """Where the result would lie, for an argument at `place`. `needs_of` has the last word."""
    op, added = op_of(node), len(shape_of(node)) - len(shape_of(arg))
    if op is operator.getitem or op in BY_NUMBER:
        return place
    if op is _ATEN.expand or _is_pointwise(node):
        return Place(tuple(dim + added for dim in place.dims), place.cuts)
    if op not in ALONG_A_DIM:
        dims = _moved(node, place.dims, forward=True)
        return Place(dims, place.cuts) if dims else None
    dim = _dim_of(node)
    if added:
        return Place(tuple(d + added * (d >= dim) for d in place.dims), place.cuts)
    if dim in place.dims and op is _ATEN.slice:
        cut = _cut(node, place.dims)
        return Place(place.dims, (*place.cuts, cut)) if cut else None
    is_put_back = dim in place.dims and op is _ATEN.slice_scatter and arg is not node.args[0]
    return Place(place.dims, place.cuts[:-1]) if is_put_back else place


def moves_rows(node: Node, place: Place) -> bool:
    """Whether it slices the rows, or puts a slice of them back."""
    return op_of(node) in (_ATEN.slice, _ATEN.slice_scatter) and _dim_of(node) in place.dims


def _is_pointwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    is_tagged = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return is_tagged or aten.is_pointwise(node)


def _broadcast(arg: Node, node: Node, place: Place) -> Need | None:
    own, whole = shape_of(arg), shape_of(node)
    added = len(whole) - len(own)
    dims = tuple(dim - added for dim in place.dims if dim >= added and own[dim - added] != 1)
    if len(dims) == len(place.dims):
        return Need(Place(dims, place.cuts))
    spread = [whole[dim] if dim in place.dims else n for dim, n in enumerate([1] * added + own)]
    return Need(place, spread) if dims else None


def _dim_of(node: Node) -> int:
    dim: int = argument(node, "dim") % max(1, len(shape_of(node.all_input_nodes[0])))
    return dim


def _along_a_dim(node: Node, place: Place, tensors: Sequence[Node]) -> Needs | None:
    dim, whole = _dim_of(node), shape_of(node)
    if moves_rows(node, place):
        if not (cut := _cut(node, place.dims)):
            return None
        if op_of(node) is _ATEN.slice_scatter:
            return {tensors[0]: Need(place), tensors[-1]: Need(Place(place.dims, (*place.cuts, cut)))}
        return {tensors[0]: Need(Place(place.dims, place.cuts[:-1]))} if place.cuts[-1:] == (cut,) else None
    if dim in place.dims and _is_stack(node):
        return dict.fromkeys(tensors, Need(place))
    if dim in place.dims and op_of(node) is not _ATEN.select:
        return None
    needs = {}
    for arg in tensors:
        own = shape_of(arg)
        dims = tuple(d + (len(own) - len(whole)) * (d >= dim) for d in place.dims)
        if not all(0 <= d < len(own) for d in dims) or [own[d] for d in dims] != [
            whole[d] for d in place.dims
        ]:
            return None
        needs[arg] = Need(Place(dims, place.cuts))
    return needs


def _is_stack(node: Node) -> bool:
    """`torch.stack` is a concatenation and a view. Between the two, each row is there several times."""
    if op_of(node) is not _ATEN.cat or len(node.users) != 1:
        return False
    parts, dim, (view,) = argument(node, "tensors"), _dim_of(node), node.users
    shape = shape_of(parts[0])
    is_even = all(shape_of(part) == shape for part in parts)
    return (
        is_even
        and op_of(view) in aten.RESHAPES
        and shape_of(view) == [*shape[:dim], len(parts), *shape[dim:]]
    )


def _cut(node: Node, dims: Sequence[int]) -> Cut | None:
    whole, dim = shape_of(node.all_input_nodes[0]), _dim_of(node)
    part = node if op_of(node) is _ATEN.slice else argument(node, "src")
    start = compiling.expression(value_of(argument(node, "start")) or 0)
    start += whole[dim] if compiling.size_hint(start) < 0 else 0
    count = shape_of(part)[dim]
    if argument(node, "step") != 1 or compiling.size_hint(start) < 0 or compiling.size_hint(count) < 2:
        return None
    outer, inner = (prod(whole[d] for d in dims if side(d, dim)) for side in (operator.lt, operator.gt))
    return Cut(outer, whole[dim], inner, start, count)


def _by_number(node: Node, place: Place) -> Needs | None:
    """`x[arange(len(x)), chosen]`, and its gradient."""
    x, indices, *values = tuple[Any, ...](node.args)
    if place.dims != (0,) or len(shape_of(x)) != 2 or len(indices) != 2 or None in indices:
        return None
    counts = op_of(indices[0]) is aten.prims.iota and value_of(indices[1]).dtype == torch.int64
    counts = counts and (indices[0].kwargs["start"], indices[0].kwargs["step"]) == (0, 1)
    others = [*indices, *(each for each in values[:1] if shape_of(each))]
    if not counts or any(shape_of(each) != shape_of(x)[:1] for each in others):
        return None
    return dict.fromkeys([x, *others[1:]], Need(place))


def _moved(node: Node, dims: Sequence[int], forward: bool) -> tuple[int, ...] | None:
    """For an op on one tensor: the rows' dimensions in its result, from its argument's. Or the reverse."""
    op, before, after = op_of(node), shape_of(node.all_input_nodes[0]), shape_of(node)
    pairs: dict[int, int] = {}
    if _is_stack(source := node.all_input_nodes[0]):
        pairs = {dim: dim + (dim >= _dim_of(source)) for dim in range(len(before))}
    elif op in aten.RESHAPES:
        return _reshaped(dims, before, after) if forward else _reshaped(dims, after, before)
    elif op is _ATEN.permute:
        pairs = {old % len(before): new for new, old in enumerate(argument(node, "dims"))}
    elif op is _ATEN.constant_pad_nd:
        amounts = argument(node, "pad")
        padded = {len(before) - 1 - number // 2 for number, amount in enumerate(amounts) if amount != 0}
        pairs = {dim: dim for dim in range(len(before)) if dim not in padded}
    elif op in (_ATEN.flip, aten.prims.rev):
        flipped = {dim % len(before) for dim in argument(node, "dims")}
        pairs = {dim: dim for dim in range(len(before)) if dim not in flipped}
    elif aten.is_reduction(node):
        kept = [dim for dim in range(len(before)) if dim not in aten.reduced_dims(node)]
        pairs = dict(zip(kept, kept if len(after) == len(before) else range(len(kept)), strict=True))
    pairs = pairs if forward else {new: old for old, new in pairs.items()}
    found = [pairs[dim] for dim in dims if dim in pairs]
    return tuple(found) if len(found) == len(dims) and found == sorted(found) else None


def _reshaped(dims: Sequence[int], old: Sequence[Any], new: Sequence[Any]) -> tuple[int, ...] | None:
    """Dimensions may be split or merged, but none of the rows' with any other."""
    old_ends, new_ends = (list(accumulate(map(compiling.size_hint, s), operator.mul)) for s in (old, new))
    found = []
    for dim, end in enumerate(new_ends):
        start = end // compiling.size_hint(new[dim])
        overlapped = {
            d in dims
            for d, e in enumerate(old_ends)
            if max(start, e // compiling.size_hint(old[d])) < min(end, e)
        }
        if len(overlapped) > 1:
            return None
        found += [dim] * (True in overlapped)
    difference = prod(old[dim] for dim in dims) - prod(new[dim] for dim in found)
    return tuple(found) if sympy.expand(difference) == 0 else None
