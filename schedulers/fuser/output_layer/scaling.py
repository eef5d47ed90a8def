"""Lets a slab work out its gradients in the forward pass, before the loss's own gradient is known.

Gradients are proportional to that one number, the *seed*. So slabs take it to be 1, and backward scales what
they found.
"""

from collections.abc import Set
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, value_of
from schedulers.fuser.output_layer.members import Members, Unsuited, reached, readers
from schedulers.fuser.output_layer.rows import shape_of
from schedulers.fuser.reporting import origins
from schedulers.torch_internals import nested_graphs

_ATEN = aten.aten
_OF_THE_FIRST = "neg clone sum mean cumsum gather index div slice select flip"
# For each op that is linear, the arguments that it adds up or chooses among.
_TERMS: dict[Any, tuple[int, ...]] = {getattr(_ATEN, name): (0,) for name in _OF_THE_FIRST.split()}
_TERMS |= dict.fromkeys((*aten.VIEWS, aten.prims.convert_element_type, aten.prims.rev, _ATEN.cat), (0,))
_TERMS |= dict.fromkeys((_ATEN.add, _ATEN.sub, _ATEN.slice_scatter, _ATEN.select_scatter), (0, 1))
_TERMS |= dict.fromkeys((_ATEN.index_put, _ATEN.constant_pad_nd), (0, 2))
_TERMS |= {_ATEN.where: (1, 2), _ATEN.scatter: (0, 3), _ATEN.scatter_add: (0, 3)}
# These multiply their first two arguments.
_PRODUCTS = {_ATEN.mul: (), _ATEN.mm: (), _ATEN.bmm: (), aten.prims.fma: (2,)}


class Scaling(NamedTuple):
    seed: Node | None
    between: list[Node]
    """From the seed to the slab's inputs, in the order of the graph."""
    scaled: Set[Node]
    """All that depends on a gradient that backward is given."""


def scaling_of(members: Members) -> Scaling:
    """Raises `Unsuited`."""
    scaled = reached(nested_graphs.tangents_of(members.products[0].graph), readers)
    later = reached(members.products, readers)
    if (members.inputs - scaled) & later:
        raise Unsuited("one row's loss or gradient depends on the logits of other rows")
    factors = {arg for product in members.products for arg in product.all_input_nodes}
    factors |= {exit.factor for exit in members.exits.values() if exit.factor}
    for node in sorted((members.nodes | factors) & scaled):
        if node in factors or not _is_linear(node, scaled):
            raise Unsuited(f"the gradient of {origins.op_name(node)} is not proportional to that of the loss")
    if not (waiting := members.inputs & scaled):
        return Scaling(None, [], scaled)
    # The earliest seed is best. A later one is infinite for the mean of no rows, and 0 times that is NaN.
    found, between = None, list[Node]()
    while True:
        node = max(waiting)
        if len(waiting) == 1 and all(extent == 1 for extent in shape_of(node)):
            found = Scaling(node, between[::-1], scaled)
        needs_logits = bool((set(node.all_input_nodes) - scaled) & later) or node in members.nodes
        if needs_logits or node.op != "call_function" or not _is_linear(node, scaled):
            break
        between.append(node)
        waiting = (waiting - {node}) | (set(node.all_input_nodes) & scaled)
    if found and found.seed not in members.nodes:
        return found
    if needs_logits:
        raise Unsuited("one row's loss or gradient depends on the logits of other rows")
    raise Unsuited("the loss does not end as one number")


def _is_linear(node: Node, scaled: Set[Node]) -> bool:
    """Whether its result is proportional to its `scaled` arguments. A user's own backward may not be."""
    op, value = op_of(node), value_of(node)
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return False
    if node.kwargs.get("rounding_mode") or node.kwargs.get("reduce"):
        return False
    terms = (int(node.args[0] not in scaled), *_PRODUCTS[op]) if op in _PRODUCTS else _TERMS.get(op, ())
    for number, given in enumerate((*node.args, *node.kwargs.values())):
        for arg in given if isinstance(given, list | tuple) else [given]:
            is_scaled = isinstance(arg, Node) and arg in scaled
            if is_scaled != (number in terms) and not _is_zero(arg):
                return False
    return True


def _is_zero(arg: Any) -> bool:
    if not isinstance(arg, Node):
        return bool(arg == 0)
    if aten.is_view(arg) or op_of(arg) in (aten.prims.convert_element_type, _ATEN.clone):
        return _is_zero(arg.args[0])
    return op_of(arg) in aten.CONSTANTS and _is_zero(arg.args[-1])
