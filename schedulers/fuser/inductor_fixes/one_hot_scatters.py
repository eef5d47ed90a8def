"""Spell a scatter of one element into each row of a constant as a `where` on the index.

The gradient of a gather is such a scatter. Inductor would fill a tensor as large as the logits, add to it
with atomics, and read it back. As a `where`, it is part of the kernel that needs it.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, shape_of, value_of
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling

_ATEN = aten.aten
_SCATTERS = (_ATEN.scatter_add.default, _ATEN.scatter.src, _ATEN.scatter.value)


def spell_as_choices(visit: Visit) -> Iterator[Node]:
    for node in [node for node in visit.graph.nodes if node.target in _SCATTERS and _is_one_hot(node)]:
        if not visit.settings.wrong_device(value_of(node).device):
            with visit.graph.inserting_before(node):
                choice = _choice(node)
            node.replace_all_uses_with(choice)
            visit.graph.erase_node(node)
            yield choice


def _is_one_hot(node: Node) -> bool:
    base, dim, index, source = tuple[Any, ...](node.args)
    if op_of(base) is not _ATEN.full or not aten.is_constant(base) or not value_of(base).dim():
        return False
    rows = shape_of(base)
    rows[dim] = 1
    fits = (
        shape_of(source) == rows
        if isinstance(value_of(source), torch.Tensor)
        else not isinstance(source, Node)
    )
    return fits and shape_of(index) == rows and value_of(base).is_floating_point()


def _choice(scatter: Node) -> Node:
    def call(op: Any, *arguments: Any, **named: Any) -> Node:
        node = scatter.graph.call_function(op, arguments, named)
        node.meta = scatter.meta | {"val": compiling.fake_result(node)}
        return node

    base, dim, index, source = tuple[Any, ...](scatter.args)
    (shape, fill), like = base.args, value_of(base)
    along = [n if each == dim % len(shape) else 1 for each, n in enumerate(shape)]
    counted = {"start": 0, "step": 1, "dtype": torch.int64, "device": like.device, "requires_grad": False}
    places = call(_ATEN.reshape.default, call(aten.prims.iota.default, shape[dim], **counted), along)
    # Each index is looked up among the places, so that one which is out of range still raises.
    checked = call(_ATEN.gather.default, call(_ATEN.expand.default, places, shape), dim, index)
    if not isinstance(source, Node):
        source = call(_ATEN.full.default, [], source, dtype=like.dtype, device=like.device)
    if op_of(scatter) is _ATEN.scatter_add and fill:
        source = call(_ATEN.add.Tensor, source, fill)
    choice = call(_ATEN.where.self, call(_ATEN.eq.Tensor, checked, places), source, base)
    choice.meta["val"] = value_of(scatter)  # whose strides a caller may see
    return choice
