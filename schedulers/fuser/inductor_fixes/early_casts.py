"""Cast a result before it is sliced for a product, so that a region stores it in the narrower type.

Some attention layers add a column, the *sink*, for their softmax. They drop it before autocast's cast.
"""

from collections.abc import Iterator

from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, value_of
from schedulers.fuser.building import Builder, erase_unused
from schedulers.fuser.visit import Visit


def cast_before_slicing(visit: Visit) -> Iterator[Node]:
    for cast in visit.graph.find_nodes(op="call_function", target=aten.prims.convert_element_type.default):
        whole, chain = cast.all_input_nodes[0], list[Node]()
        while op_of(whole) in (aten.aten.slice, aten.aten.clone) and len(whole.users) == 1:
            chain.insert(0, whole)
            whole = whole.all_input_nodes[0]
        is_sliced = (
            aten.aten.slice in map(op_of, chain) and len(whole.users) == 1 and aten.is_pointwise(whole)
        )
        if not is_sliced or visit.settings.wrong_device(value_of(cast).device):
            continue
        is_narrower = value_of(cast).itemsize < value_of(whole).itemsize
        if is_narrower and aten.feeds_only_products(cast):
            yield cast
            narrow = Builder(cast, before=chain[0]).again((whole, *cast.args[1:]))
            for node in chain:
                narrow = Builder(node).again((narrow, *node.args[1:]))
            cast.replace_all_uses_with(Builder(cast).call(aten.aten.clone.default, narrow))
            erase_unused([cast])
