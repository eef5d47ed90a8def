"""Make each piece of a `split` or an `unbind` a slice, which a region can follow by itself."""

import operator
from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from schedulers.fuser.aten import aten, op_of, value_of
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling

# The place of the dimension among each one's arguments.
DIM_AT = {aten.split: 2, aten.split_with_sizes: 2, aten.unbind: 1}


def split_into_slices(visit: Visit) -> Iterator[Node]:
    graph = visit.graph
    for split in [node for node in graph.nodes if op_of(node) in DIM_AT]:
        at, unbinds = DIM_AT[op_of(split)], op_of(split) is aten.unbind
        dim: Any = split.args[at] if len(split.args) > at else split.kwargs.get("dim", 0)
        lengths = [1 if unbinds else piece.shape[dim] for piece in value_of(split)]
        is_plain = all(isinstance(n, int) for n in lengths) and all(
            op_of(u) is operator.getitem for u in split.users
        )
        if not lengths or not is_plain or visit.settings.wrong_device(value_of(split)[0].device):
            continue
        yield split
        for piece in list(split.users):
            number: Any = piece.args[1]
            start = sum(lengths[:number])
            piece.target, piece.args = aten.slice.Tensor, (split.args[0], dim, start, start + lengths[number])
            if unbinds:
                with graph.inserting_before(piece):
                    sliced = graph.call_function(piece.target, piece.args)
                sliced.meta = piece.meta | {"val": compiling.fake_result(sliced)}
                piece.target, piece.args = aten.squeeze.dim, (sliced, dim)
        graph.erase_node(split)
