"""Keep one of several equal casts. Under autocast, each product that reads a norm's result makes its own.

Autograd merges them for training. Without it, Inductor writes every copy, and so would a region.
"""

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import available_from
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling


def merge_equal_casts(visit: Visit) -> Iterator[Node]:
    first: dict[Any, Node] = {}
    for node in visit.graph.find_nodes(op="call_function", target=aten.prims.convert_element_type.default):
        # One cast of a weight would stay in memory from its first use to its last.
        is_given = available_from(node.all_input_nodes[0]).op != "call_function"
        if is_given or visit.settings.wrong_device(aten.value_of(node).device):
            continue
        # Results that the caller gets, or that an unknown op may write to, must not share their memory.
        if aten.feeds_only_products(node):
            kept = first.setdefault((*node.args, compiling.context_of(node)), node)
            if kept is not node:
                yield node
                node.replace_all_uses_with(kept)
                visit.graph.erase_node(node)
