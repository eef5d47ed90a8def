"""Finds a pad that gives a region's only result a few more rows, as in the gradient of shifted logits.

The region had better be grown again from that pad. It then runs over all the rows, and writes them whole.
"""

from typing import NamedTuple

from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.regions import moves
from schedulers.fuser.regions.domain import leaves
from schedulers.fuser.regions.region import Region

# The kernel may read its inputs in the added rows too. Up to this, that costs less than a second kernel.
MOST_GROWTH = 2


class Padding(NamedTuple):
    pad: Node
    dims: list[int]
    """Those of the pad that are reduced."""
    carried: set[Node]
    """The members that must join again behind the pad: the reductions, what follows from them, and views."""


def padding_of(region: Region) -> Padding | None:
    members = region.members
    reduced = {node: member for node, member in members.items() if member.is_reduced}
    uses = [(node, user) for node in reduced for user in node.users if user not in members]
    if len(uses) != 1:
        return None
    source, pad = uses[0]
    place, grown = members[source].place, moves.padded_dims(pad, source)
    if grown is None or not region.domain.is_full(place):
        return None
    kinds = [{axis.reduced for axis in leaves(axes)} for axes in place]
    dims = [dim for dim, kind in enumerate(kinds) if True in kind]
    by_rows = all(
        member.summed is None and aten.op_of(node) not in moves.MOVES and (node is source or node.users)
        for node, member in reduced.items()
    )
    is_near = 1 <= aten.elements_of(pad) / aten.elements_of(source) <= MOST_GROWTH
    if not (by_rows and is_near) or set(grown) & set(dims) or {False, True} in kinds:
        return None
    return Padding(
        pad, dims, {node for node, member in members.items() if member.stage or aten.is_view(node)}
    )
