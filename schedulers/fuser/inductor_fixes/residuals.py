"""Store a residual sum that one of Inductor's norms works out, in place of holding its terms for a later use.

Inductor stores a sum once it has many terms. A region's result starts that count again, so two terms could
stay in memory through a layer in which stock torch.compile holds only their sum.
"""

import operator
from collections.abc import Iterator

from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, value_of
from schedulers.fuser.lower.region_op import OPS
from schedulers.fuser.regions.repeating import MOST_RECOMPUTED
from schedulers.fuser.roundings import Mark
from schedulers.fuser.storing import store
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling

# The most ops between a norm's input and its reduction: a cast and a square.
NORM_DISTANCE = 2


def store_sums(visit: Visit) -> Iterator[Node]:
    graph = visit.graph
    products = [node for node in graph.nodes if op_of(node) in aten.MATRIX_PRODUCTS | aten.CONVOLUTIONS]
    for node in graph.find_nodes(op="call_function", target=aten.aten.add.Tensor):
        total = value_of(node)
        if not compiling.is_plain_fake(total) or aten.is_stored(node) or not total.is_contiguous():
            continue
        norm, last = _reduction_of(node, NORM_DISTANCE), max(aten.final_users(node), default=node)
        if norm and _frees_its_terms(node) and any(norm < product < last for product in products):
            store(node)
            yield node


def _reduction_of(node: Node, distance: int) -> Node | None:
    for user in aten.final_users(node):
        if aten.is_reduction(user):
            return user
        if distance and aten.is_pointwise(user) and (found := _reduction_of(user, distance - 1)):
            return found
    return None


def _frees_its_terms(total: Node) -> bool:
    """Whether tensors of twice its bytes, one of them a region's, are needed only to work it out."""
    waiting, seen, terms = [total], set[Node](), list[Node]()
    while waiting:
        if (node := waiting.pop()) in seen or aten.bytes_of(node) < aten.elements_of(total):
            continue  # a gate or a bias is next to nothing
        seen.add(node)
        if len(seen) > MOST_RECOMPUTED or any(mark.is_on(node) for mark in Mark):
            return False  # storing would round it
        if aten.is_view(node) or (aten.is_pointwise(node) and not aten.is_stored(node)):
            waiting += node.all_input_nodes
        else:
            terms.append(node)
    is_private = all(user in seen for node in seen - {total} for user in node.users)
    freed = sum(aten.bytes_of(term) for term in terms if term.op != "placeholder")
    return is_private and freed >= 2 * aten.bytes_of(total) and any(map(_is_a_regions, terms))


def _is_a_regions(node: Node) -> bool:
    return op_of(node) is operator.getitem and node.all_input_nodes[0].target in OPS
