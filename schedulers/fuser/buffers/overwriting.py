"""Write a result over an input that nothing reads later, as Inductor's own kernels do, to save its memory.

This names the inputs that may be used so. Inductor orders the kernels later, and that decides whether one is.
"""

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import available_from
from schedulers.fuser.lower.region_op import in_call_order, regions_in
from schedulers.fuser.lower.sharing import hosts_of_outputs
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling
from schedulers.torch_internals.inductor_call import HANDED_OVER


def overwrite_inputs(visit: Visit) -> Iterator[Node]:
    regions = regions_in(visit.graph)
    # Another stream may still be reading, and another pool's memory must stay there.
    if not regions or any(any(compiling.context_of(node)) for node in visit.graph.nodes):
        return
    owns_inputs = compiling.is_backward_graph(visit.graph)  # autograd hands over what it saved
    for node, region in regions:
        _, read, updated, sizes = tuple[Any, ...](node.args)
        # The strides of an axis of length 1 do not show how a longer one would lie.
        if any(isinstance(size, Node) and compiling.size_hint(aten.value_of(size)) < 2 for size in sizes):
            continue
        sources = dict(enumerate(map(available_from, in_call_order(region.call, read, updated))))
        region.spent = [
            number
            for number, source in sources.items()
            if source.op != "placeholder" or owns_inputs or HANDED_OVER in source.meta
        ]
        last_read = [n for n in region.spent if max(aten.final_users(sources[n])) is node]
        if hosts_of_outputs(region.plan, last_read):
            yield node
