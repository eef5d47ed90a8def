"""The stage `many_tensors`: the norms of a list of tensors, and their scaling, each in one launch.

torch's own kernels take their tensors as arguments, which have room for only so many. Ours read a table.
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, value_of
from schedulers.fuser.building import Builder
from schedulers.fuser.reporting import origins
from schedulers.fuser.settings import Settings
from schedulers.fuser.visit import Visit
from schedulers.ops.list_operators import NORM_OF_EACH, SCALE_EACH, fusions_for
from schedulers.ops.tensor_checks import DTYPES
from schedulers.runtime import many_tensors
from schedulers.torch_internals import compiling, nested_graphs

_ATEN = aten.aten
# Our op takes about this long on the host. A GPU that is done sooner would wait for it.
HOST_US = 50
# torch's allocates a result for each tensor, so from this many on it takes longer there in any case.
MANY = 32

for _op in (NORM_OF_EACH, SCALE_EACH):
    nested_graphs.call_as_it_is(_op)


def take_lists(visit: Visit) -> Iterator[Node]:
    for node in visit.graph.find_nodes(op="call_function", target=_ATEN._foreach_norm.Scalar):
        given = nested_graphs.named_arguments(node)
        tensors, order = given["self"], given["ord"]
        reason = _why_not(tensors, visit.settings)
        if not isinstance(order, int | float) or not order > 0:
            reason = "our kernels have only the norms of a fixed order above 0"
        if order == math.inf and not all(map(aten.elements_of, tensors)):
            reason = "an empty tensor has no largest element"
        if reason:
            visit.findings[node.name] = origins.finding([node], reason=reason)
            continue
        first = value_of(tensors[0])
        rows = many_tensors.rows_in(list(map(aten.elements_of, tensors)), first.dtype)
        subject = many_tensors.subject_of(fusions_for(order)[0], rows, [("y", torch.float32, 1)])
        params = many_tensors.pick_for(subject, visit.settings.card_for(first.device))
        visit.findings[node.name] = origins.finding([node], params=params)
        yield _take_norms(node, tensors, float(order))
    for node in visit.graph.find_nodes(op="call_function", target=_ATEN._foreach_mul.Tensor):
        tensors, factor = tuple[Any, ...](node.args)
        if not _why_not([*tensors, factor], visit.settings) and (copies := _copies_back(node, tensors)):
            scaling = Builder(node, min(copies)).call(SCALE_EACH, tensors, factor)
            _erase([*copies, *node.users, node])
            yield scaling


def _why_not(nodes: Sequence[Node], settings: Settings) -> str | None:
    tensors = list(map(value_of, nodes))
    if elsewhere := settings.wrong_device(device := tensors[0].device):
        return elsewhere
    if not all(compiling.is_plain_fake(t) and t.dtype in DTYPES and t.device == device for t in tensors):
        return "its tensors are not all plain floats on one device"
    if not compiling.writes_python():
        return "the kernels are launched from Python, which Inductor's wrapper here is not"
    is_long = sum(map(aten.bytes_of, nodes)) * 1e6 > HOST_US * settings.card_for(device).dram_bandwidth
    return None if settings.force or is_long or len(nodes) >= MANY else "it has only a few small tensors"


def _take_norms(node: Node, tensors: Sequence[Node], order: float) -> Node:
    dtypes = {result.dtype for result in value_of(node)}
    dtype = reduce(torch.promote_types, dtypes)
    norms = Builder(node).call(NORM_OF_EACH, tensors, order, dtype)
    # A stack of them all is the op's own result. Inductor would copy them one by one.
    for stack in {last for part in node.users for view in part.users for last in view.users}:
        if op_of(stack) is _ATEN.cat and _numbers_stacked(stack, node) == list(range(len(tensors))):
            views = stack.all_input_nodes
            stack.replace_all_uses_with(Builder(stack).call(_ATEN.clone.default, norms))
            _erase([stack, *views])
    for part in list(node.users):
        if part.users:  # as a copy, since torch's results share no memory
            add = Builder(node, part).call
            own = add(_ATEN.select.int, norms, 0, part.args[1])
            part.replace_all_uses_with(
                add(aten.prims.convert_element_type.default, own, value_of(part).dtype)
            )
    _erase([*node.users, node])
    return norms


def _numbers_stacked(stack: Node, source: Node) -> list[Any]:
    views: Any = stack.args[0]
    parts = [view.args[0] if op_of(view) is _ATEN.unsqueeze else None for view in views]
    return [part.args[1] if part in source.users else None for part in parts]


def _copies_back(node: Node, tensors: Sequence[Node]) -> list[Node]:
    """Those that put each product in its tensor's place, if nothing else becomes of the products."""
    parts = sorted(node.users, key=lambda part: tuple[Any, ...](part.args)[1])
    copies = [user for part in parts for user in part.users]
    if not len(parts) == len(copies) == len(set(tensors)) == len(tensors) or value_of(node.args[1]).dim():
        return []
    pairs = zip(copies, tensors, strict=True)
    if not all(op_of(copy) is _ATEN.copy_ and copy.args[0] is own and not copy.users for copy, own in pairs):
        return []
    first, own = min(copies), set(copies)
    readers = {user for tensor in tensors for user in tensor.users} - own
    is_alone = all(user < first and not aten.is_view(user) for user in readers)
    return copies if is_alone and node.args[1] not in tensors else []


def _erase(nodes: Sequence[Node]) -> None:
    for node in nodes:
        if not node.users:
            node.graph.erase_node(node)
