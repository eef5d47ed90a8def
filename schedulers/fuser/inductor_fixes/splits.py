"""Make each piece of a `split` or an `unbind` a slice, which a region can follow by itself.

Slices that no region uses are joined into a split again. Whether Inductor stores a tensor depends on how many
users it has, and each slice counts as one. So it would compile other kernels than stock, at times slower.
"""

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from schedulers.fuser.aten import aten, final_users, op_of, value_of
from schedulers.fuser.building import Builder
from schedulers.fuser.lower.region_op import OPS
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling

# The place of the dimension among each one's arguments.
DIM_AT = {aten.split: 2, aten.split_with_sizes: 2, aten.unbind: 1}
# In a slice's `meta`: the `_Split` that it was a piece of, and its number there.
_PIECE = "schedulers_piece"


class _Split(NamedTuple):
    name: str
    lengths: tuple[int, ...]
    dim: int
    used_pieces: int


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
        whole = _Split(split.name, tuple(lengths), dim, len(split.users))
        for piece in list(split.users):
            number: Any = piece.args[1]
            start = sum(lengths[:number])
            piece.target, piece.args = aten.slice.Tensor, (split.args[0], dim, start, start + lengths[number])
            sliced = piece
            if unbinds:
                with graph.inserting_before(piece):
                    sliced = graph.call_function(piece.target, piece.args)
                sliced.meta = piece.meta | {"val": compiling.fake_result(sliced)}
                piece.target, piece.args = aten.squeeze.dim, (sliced, dim)
            sliced.meta[_PIECE] = whole, number
        graph.erase_node(split)


def join_unfollowed(visit: Visit) -> Iterable[Node]:
    """It only takes changes back, so the report has nothing to show."""
    groups = defaultdict[_Split, list[Node]](list)
    for piece in visit.graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        if _PIECE in piece.meta:
            groups[piece.meta[_PIECE][0]].append(piece)
    for whole, pieces in groups.items():
        sources = {piece.args[0] for piece in pieces}
        is_read = any(user.target in OPS for piece in pieces for user in final_users(piece))
        if len(pieces) == whole.used_pieces and len(sources) == 1 and not is_read:
            split = Builder(min(pieces)).call(
                aten.split_with_sizes.default, *sources, [*whole.lengths], whole.dim
            )
            for piece in pieces:
                piece.target, piece.args = operator.getitem, (split, piece.meta[_PIECE][1])
    return ()
