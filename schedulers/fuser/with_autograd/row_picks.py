"""Spell `x[arange(rows), targets]` as the gather that it is, and its gradient as that gather's.

It must be done before the graph is cut in two: backward could not tell that a saved index only counts.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, shape_of, value_of
from schedulers.fuser.building import Builder, erase_unused
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling

_ATEN = aten.aten


def spell_as_gathers(visit: Visit) -> Iterator[Node]:
    for node in [node for node in visit.graph.nodes if _picks_from_rows(node)]:
        if visit.settings.wrong_device(value_of(node).device):
            continue
        (x, indices, *rest), build = tuple[Any, ...](node.args), Builder(node)
        places = build.call(_ATEN.unsqueeze.default, _from_the_start(indices[-1], x, node), -1)
        if rest:
            new = build.call(
                _ATEN.scatter_add.default, x, -1, places, build.call(_ATEN.unsqueeze.default, rest[0], -1)
            )
        else:
            new = build.call(_ATEN.squeeze.dim, build.call(_ATEN.gather.default, x, -1, places), -1)
        node.replace_all_uses_with(new)
        erase_unused([node])
        yield new


def _picks_from_rows(node: Node) -> bool:
    if node.target not in (_ATEN.index.Tensor, _ATEN.index_put.default) or compiling.is_checkpointed(node):
        return False
    x, (*counting, targets), *rest = tuple[Any, ...](node.args)
    rows = shape_of(x)[:-1]
    if rest and not (aten.is_constant(x) and rest[1:] == [True] and shape_of(rest[0]) == rows):
        return False
    if not rows or len(counting) != len(rows) or None in (*counting, targets):
        return False
    is_whole = value_of(targets).dtype in (torch.int32, torch.int64)
    is_dense = value_of(node).is_contiguous() and value_of(targets).is_contiguous()
    fits = (
        is_whole and is_dense and value_of(targets).device == value_of(x).device and shape_of(targets) == rows
    )
    is_sized = all(map(compiling.size_hint, value_of(x).shape))
    return fits and is_sized and all(_counts(index, dim, rows) for dim, index in enumerate(counting))


def _counts(index: Node, dim: int, rows: list[Any]) -> bool:
    """Whether it is each row's own place along `dim`."""
    shape = shape_of(index)
    if [1] * (len(rows) - len(shape)) + shape != [n if each == dim else 1 for each, n in enumerate(rows)]:
        return False
    while op_of(index) in aten.RESHAPES:
        index = index.all_input_nodes[0]
    return op_of(index) is aten.prims.iota and (index.kwargs["start"], index.kwargs["step"]) == (0, 1)


def _from_the_start(targets: Node, x: Node, before: Node) -> Node:
    """Indexing counts a negative index from the end, and a gather does not."""
    build = Builder(before)
    with x.graph.inserting_before(before):
        length = compiling.SizeNodes(x.graph).builder(shape_of(x)[-1])()
    wide = build.converted(targets, torch.int64)
    return build.call(
        _ATEN.where.self,
        build.call(_ATEN.lt.Scalar, wide, 0),
        build.call(_ATEN.add.Tensor, wide, length),
        wide,
    )
