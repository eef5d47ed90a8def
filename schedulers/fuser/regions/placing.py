"""How an op carries places: from its result to its arguments, and from an argument to its result."""

import operator
from collections.abc import Mapping
from typing import Any

from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, shape_of
from schedulers.fuser.regions import moves
from schedulers.fuser.regions.domain import (
    Axis,
    Domain,
    Place,
    axes_of,
    elsewhere,
    leaves,
    quotient,
    regrouped,
    same,
)
from schedulers.torch_internals import compiling

# Behind a move, a tensor with this many times fewer elements than its user is a weight or an index.
SMALL_RATIO = 16

Places = dict[Node, Place]


def argument_places(node: Node, place: Place, domain: Domain) -> Places | None:
    """For a node that is no reduction. None if a region cannot hold it there."""
    op, arguments = op_of(node), aten.tensor_arguments(node)
    first: Any = node.args[0] if node.args else None
    if aten.is_pointwise(node) or op is aten.aten.expand:
        return {arg: _broadcast(place, arg) for arg in arguments}
    if op in aten.RESHAPES:
        source = regrouped(axes_of(place), shape_of(first))
        return None if source is None else dict.fromkeys(arguments, source)
    if op is aten.aten.permute:
        order = permutation(node)
        return dict.fromkeys(arguments, tuple(place[order.index(dim)] for dim in range(len(place))))
    if op is aten.prims.iota:
        return {} if all(isinstance(node.kwargs.get(name), int) for name in ("start", "step")) else None
    if op is operator.getitem and op_of(first) in moves.MAX_POOLS:
        return {first: place}
    if compiling.is_uniform_random(node):
        return {}
    if half := aten.half_taken(node):
        if op is aten.aten.slice:
            whole = _doubled(place, half.dim, domain)
            return None if whole is None else dict.fromkeys(arguments, whole)
        part = _halved(place, half.dim)
        distinct = part is not None and node.args[0] is not node.args[1]
        return {arg: place if arg is first else part for arg in arguments} if distinct and part else None
    if (dim := joined_dim(node)) is not None:
        part = _halved(place, dim)
        return None if part is None else dict.fromkeys(arguments, part)
    return None


def moved_places(node: Node, large: bool, repeated: bool) -> Places:
    """The places of the arguments of a move, or of an op behind one."""
    is_move, size = op_of(node) in moves.MOVES, aten.elements_of(node)
    sources = node.all_input_nodes if op_of(node) is operator.getitem else aten.tensor_arguments(node)
    repeated = repeated or moves.repeats_its_sources(node)
    return {
        arg: elsewhere(large and SMALL_RATIO * aten.elements_of(arg) >= size, repeated)
        for arg in (moves.sources_of(node) if is_move else sources)
    }


def result_place(node: Node, known: Mapping[Node, Place], domain: Domain) -> Place | None:
    """For a node that is no reduction. `known` has the places of some of its arguments."""
    op, (first, place) = op_of(node), next(iter(known.items()))
    if op is operator.getitem:
        return place
    if aten.is_pointwise(node) or op is aten.aten.expand:
        return _joined(shape_of(node), known, domain)
    if op in aten.RESHAPES:
        return regrouped(axes_of(place), shape_of(node))
    if op is aten.aten.permute:
        return tuple(place[dim] for dim in permutation(node))
    if half := aten.half_taken(node):
        if op is aten.aten.slice:
            return _halved(place, half.dim)
        return place if first is node.args[0] else _doubled(place, half.dim, domain)
    dim = joined_dim(node)
    return None if dim is None else _doubled(place, dim, domain)


def reduction_places(node: Node, source: Place) -> tuple[tuple[Axis, ...], Place]:
    """The axes that a reduction takes in, and the place of its results."""
    dims = aten.reduced_dims(node)
    kept = tuple(() if dim in dims else axes for dim, axes in enumerate(source))
    if aten.first_result(node).dim() < len(source):
        kept = tuple(axes for dim, axes in enumerate(source) if dim not in dims)
    return axes_of(tuple(source[dim] for dim in dims)), kept


def gathered_place(node: Node, source: Place) -> Place | None:
    """For a gather of one element from each row, as of a target's logit."""
    table, dim, index = node.args[:3]
    assert isinstance(table, Node) and isinstance(dim, int) and isinstance(index, Node)  # noqa: PT018
    dim %= max(1, len(source))
    along = leaves(source[dim]) if source else ()
    wanted = [1 if each == dim else extent for each, extent in enumerate(shape_of(table))]
    if len(along) != 1 or not along[0].reduced or shape_of(index) != wanted:
        return None
    return _with(source, dim, ())


def joined_dim(node: Node) -> int | None:
    """For a concatenation of two halves."""
    if op_of(node) is not aten.aten.cat:
        return None
    pieces: Any = node.args[0]
    dim: Any = node.args[1] if len(node.args) > 1 else 0
    alike = len(pieces) == 2 and shape_of(pieces[0]) == shape_of(pieces[1])
    return dim % aten.value_of(node).dim() if alike else None


def permutation(node: Node) -> list[int]:
    order: Any = node.args[1]
    return [dim % len(order) for dim in order]


def _with(place: Place, dim: int, axes: tuple[Axis, ...]) -> Place:
    return (*place[:dim], axes, *place[dim + 1 :])


def _halved(place: Place, dim: int) -> Place | None:
    """Only a row is halved: both of its halves are then in one block's cache."""
    axes = leaves(place[dim])
    if not axes or not axes[0].reduced or (rest := quotient(axes[0].extent, 2)) is None:
        return None
    if rest != 1:
        axes[0].split(2, rest)
    inner = leaves(axes)[1:]
    return _with(place, dim, inner) if inner else None


def _doubled(place: Place, dim: int, domain: Domain) -> Place | None:
    axis = domain.halving_axis(place, dim)
    return _with(place, dim, (axis, *place[dim])) if axis else None


def _broadcast(place: Place, argument: Node) -> Place:
    shape = shape_of(argument)
    return tuple(
        () if n == 1 else axes for n, axes in zip(shape, place[len(place) - len(shape) :], strict=True)
    )


def _joined(shape: list[Any], known: Mapping[Node, Place], domain: Domain) -> Place | None:
    """What the arguments broadcast to. Dimensions that none of them has take the axes that are left."""
    dims: list[tuple[Axis, ...]] = [()] * len(shape)
    for place in known.values():
        for dim, axes in enumerate(place, len(shape) - len(place)):
            dims[dim] = dims[dim] or axes
    used = axes_of(tuple(dims))
    if len(set(used)) < len(used):
        return None
    if missing := [dim for dim, extent in enumerate(shape) if extent != 1 and not dims[dim]]:
        extents = [shape[dim] for dim in missing]
        rest = regrouped([axis for axis in domain.axes if axis not in used], extents)
        if rest is None and len(shape) == len(domain.place):  # it is still broadcast along some
            alike = axes_of(tuple(domain.place[dim] for dim in missing))
            rest = regrouped([axis for axis in alike if axis not in used], extents)
        if rest is None:
            return None
        for dim, axes in zip(missing, rest, strict=True):
            dims[dim] = axes
    place = tuple(dims)
    return place if all(same(_broadcast(place, arg), own) for arg, own in known.items()) else None
