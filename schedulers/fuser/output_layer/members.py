"""Which nodes of a graph a slab runs, and what it hands back to the rest.

A tensor is *wide* if its rows are longer than the hidden states. No wide tensor may be needed whole.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, value_of
from schedulers.fuser.output_layer import rows
from schedulers.fuser.output_layer.rows import Need, Place, all_but_last, has_tensors, shape_of, width_of
from schedulers.fuser.reporting import origins
from schedulers.torch_internals import compiling

_ATEN = aten.aten
_PRODUCTS = (_ATEN.mm.default, _ATEN.bmm.default)
# Over rows and their elements at once, these can be done within each row first.
IN_TWO_STEPS = frozenset({_ATEN.sum, _ATEN.mean, _ATEN.amax, _ATEN.amin})
# The most narrow nodes in a row between two wide ones, as from a teacher's logits to its log-softmax.
LONGEST_NARROW_CHAIN = 8


class Unsuited(Exception):
    """Why the logits must exist whole."""


class Factors(NamedTuple):
    rows: Node
    matrix: Node
    bias: Node | None


class Exit(NamedTuple):
    """A value that slabs put together. `kind` is a `Result`'s, or "reduced" for one of `IN_TWO_STEPS`."""

    kind: str
    source: Node
    factor: Node | None = None


def factors_of(node: Node) -> Factors | None:
    given: Any = node.args
    if node.target in _PRODUCTS:
        return Factors(given[0], given[1], None) if _is_one_matrix(given[1]) else None
    is_biased = node.target is _ATEN.addmm.default and not node.kwargs and len(shape_of(given[0])) == 1
    return Factors(given[1], given[2], given[0]) if is_biased else None


def _is_one_matrix(node: Node) -> bool:
    """`einsum` makes a batch of one. With a frozen weight, `linear` may repeat it for each sequence."""
    return (
        len(shape_of(node)) == 2
        or shape_of(node)[0] == 1
        or compiling.expression(value_of(node).stride(0)) == 0
    )


def reached(start: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, waiting = set(), list(start)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += neighbours(node)
    return found


def readers(node: Node) -> list[Node]:
    """Its users, but for those that only ask for a size."""
    return [user for user in node.users if op_of(user) not in (_ATEN.sym_size, _ATEN.sym_numel)]


@dataclass
class Members:
    depth: int
    products: list[Node]
    """The first is the one that the search began at. Another may be a teacher's."""
    places: dict[Node, Place] = field(default_factory=dict)
    """Of the nodes that follow from a product."""
    exits: dict[Node, Exit] = field(default_factory=dict)
    """By the node whose value each gives."""
    beside: dict[tuple[Node, Place], bool] = field(default_factory=dict)
    """Whether a slab also works out a node that follows from no product, such as a wide mask."""
    inputs: set[Node] = field(default_factory=set)

    def is_wide(self, node: Node, place: Place) -> bool:
        return width_of(node, place) > self.depth

    def has(self, node: Node, need: Need) -> bool:
        is_member = self.places.get(node) == need.place or self.beside.get((node, need.place), False)
        return is_member and not need.shape

    @property
    def nodes(self) -> set[Node]:
        return {*self.places, *self.exits, *(node for (node, _), is_in in self.beside.items() if is_in)}


def members_around(product: Node) -> Members | None:
    """None if nothing like a loss follows the product. Raises `Unsuited`."""
    products, depth = [product], compiling.size_hint(value_of(product.args[-1]).shape[-2])
    while True:
        found = Members(depth, list(products))
        _follow(found)
        if not any(_reduces_a_row(node, found) for node in (*found.places, *found.exits)):
            return None
        _add_arguments(found)
        if found.products == products:
            _add_exits(found)
            return found
        products = found.products


def _reduces_a_row(node: Node, found: Members) -> bool:
    source = node.all_input_nodes[0]
    if not aten.is_reduction(node) or not found.is_wide(source, place := found.places[source]):
        return False
    kept = (*place.dims, *aten.reduced_dims(node))
    return width_of(source, Place(kept)) == 1


def _follow(found: Members) -> None:
    places = {product: all_but_last(product) for product in found.products}
    waiting = {user for product in found.products for user in product.users}
    while waiting:
        waiting.remove(node := min(waiting))
        if node in places or not has_tensors(node) or node.op != "call_function":
            continue
        placed = {arg: places[arg] for arg in node.all_input_nodes if arg in places}
        place = rows.place_after(node, *next(iter(placed.items())))
        needs = rows.needs_of(node, place) if place else None
        if place and needs and all(needs.get(arg) == Need(at) for arg, at in placed.items()):
            places[node] = place
            waiting.update(node.users)
        elif any(found.is_wide(*each) for each in placed.items()) and (exit := _exit_by(node, placed)):
            found.exits[node] = exit
    wide = {node for node, place in places.items() if found.is_wide(node, place)}
    needed = [user for node in wide for user in node.users if user in places]
    kept = reached([*wide, *needed], lambda node: _placed_neighbours(node, places))
    found.places = {node: place for node, place in places.items() if node in kept}


def _placed_neighbours(node: Node, places: dict[Node, Place]) -> list[Node]:
    parts = [] if hasattr(value_of(node), "shape") else list(node.users)
    return [other for other in (*node.all_input_nodes, *parts) if other in places]


def _exit_by(node: Node, placed: dict[Node, Place]) -> Exit | None:
    (source, place), *others = placed.items()
    if others:
        return None
    if node.target in _PRODUCTS and not place.cuts and len(node.all_input_nodes) == 2:
        (left, right), rank = node.all_input_nodes, len(shape_of(node))
        if source is left and place == all_but_last(source) and _is_one_matrix(right):
            return Exit("times", source, right)
        is_summed = place.dims == (rank - (1 if source is left else 2),) and shape_of(node)[:-2] in ([], [1])
        return Exit("columns", source, right if source is left else left) if is_summed else None
    if not aten.is_reduction(node) or op_of(node) not in IN_TWO_STEPS:
        return None
    dims = aten.reduced_dims(node)
    if width_of(source, Place((*place.dims, *dims))) == 1:
        return Exit("reduced", source)
    return Exit("total", source) if op_of(node) is _ATEN.sum and set(place.dims) <= set(dims) else None


def _add_arguments(found: Members) -> None:
    for node, place in found.places.items():
        if node not in found.products:
            _add_needs(node, place, found)
    for product in found.products:
        found.inputs.update(product.all_input_nodes)
    found.inputs.update(exit.factor for exit in found.exits.values() if exit.factor)


def _add_needs(node: Node, place: Place, found: Members) -> None:
    needs = rows.needs_of(node, place) or {}
    for arg in node.all_input_nodes:
        if arg not in needs or needs[arg].shape or not _works_out(arg, needs[arg].place, found, 0):
            found.inputs.add(arg)


def _works_out(node: Node, place: Place, found: Members, chain: int) -> bool:
    """Whether a slab has the node: it is wide, or comes from what is. `chain` counts narrow nodes so far."""
    if node in found.places:
        return found.places[node] == place
    if (node, place) in found.beside:
        return found.beside[node, place]
    is_wide, needs = found.is_wide(node, place), rows.needs_of(node, place)
    if factors_of(node) and is_wide and place == all_but_last(node):
        found.products += [node] * (node not in found.products)
        return True
    chain = 0 if is_wide else chain + 1
    if needs is None or chain > LONGEST_NARROW_CHAIN:
        return False
    sources = (_works_out(arg, need.place, found, chain) for arg, need in needs.items() if not need.shape)
    found.beside[node, place] = is_wide or any(sources)
    if found.beside[node, place]:
        _add_needs(node, place, found)
    return found.beside[node, place]


def _add_exits(found: Members) -> None:
    inside, exits = found.nodes, {}
    for node, place in found.places.items():
        if not (outside := [user for user in readers(node) if user not in inside]):
            continue
        if not found.is_wide(node, place):
            exits[node] = Exit("rows", node)
        elif any(user.op == "output" for user in outside):
            raise Unsuited(
                "the compiled function returns the logits, or a tensor as large that is made of them"
            )
        else:
            raise Unsuited(
                f"{origins.op_name(outside[0])} reads the logits, and is not known to keep to one row"
            )
    found.exits = dict(sorted((found.exits | exits).items()))
