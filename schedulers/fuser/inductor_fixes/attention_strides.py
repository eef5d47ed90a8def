"""Give the backward of cuDNN's attention a gradient with the same strides as in eager.

torch keeps one cuDNN plan for all attention backwards of a process that have the same queries, keys and
values by size and strides. A plan also depends on the gradient's strides, but torch does not compare those.
Our kernels change how Inductor lays that gradient out. After an eager step, or beside a layer that we
left alone, cuDNN would then read it from the wrong addresses.
"""

from collections.abc import Iterator
from typing import Any, cast

import torch
from torch.fx import Node

from schedulers.fuser.aten import aten, value_of
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import inductor_ir
from schedulers.torch_internals.compiling import size_hint

BACKWARD = aten._scaled_dot_product_cudnn_attention_backward.default
OUTPUT_PLACE = 4
_TRACED = "schedulers_traced_strides"

_library = torch.library.Library("schedulers", "FRAGMENT")
_library.define("as_traced(Tensor(a) gradient) -> Tensor(a)", tags=[torch.Tag.flexible_layout])
_library.impl("as_traced", aten.alias.default, "CompositeExplicitAutograd")
AS_TRACED = torch.ops.schedulers.as_traced.default


def note_strides(visit: Visit) -> Iterator[Node]:
    """Remembers the strides as they were traced, before other stages change the graph."""
    for node in visit.graph.find_nodes(op="call_function", target=BACKWARD):
        gradient, output = (value_of(cast(Node, node.args[place])) for place in (0, OUTPUT_PLACE))
        # torch copies a gradient whose last stride is not 1, into the output's layout.
        node.meta[_TRACED] = (gradient if size_hint(gradient.stride(-1)) == 1 else output).stride()
    return iter(())


def keep_strides(visit: Visit) -> Iterator[Node]:
    """Has Inductor use those strides. That nearly always changes nothing, so no place is reported."""
    for node in visit.graph.find_nodes(op="call_function", target=BACKWARD):
        gradient = cast(Node, node.args[0])
        with visit.graph.inserting_before(node):
            kept = visit.graph.call_function(AS_TRACED, (gradient,))
        kept.meta = node.meta | {"val": value_of(gradient)}
        node.update_arg(0, kept)
    return iter(())


def _lowered(gradient: Any) -> Any:
    return inductor_ir.with_strides(gradient, inductor_ir.current_node().meta[_TRACED])


inductor_ir.lower_with(AS_TRACED, _lowered)
