"""Make each piece of a `split` a slice, which a region can follow by itself."""

import operator
from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from schedulers.fuser.aten import aten, op_of, value_of
from schedulers.fuser.visit import Visit


def split_into_slices(visit: Visit) -> Iterator[Node]:
    for split in [node for node in visit.graph.nodes if op_of(node) in (aten.split, aten.split_with_sizes)]:
        dim: Any = split.args[2] if len(split.args) > 2 else split.kwargs.get("dim", 0)
        lengths = [piece.shape[dim] for piece in value_of(split)]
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
        visit.graph.erase_node(split)
