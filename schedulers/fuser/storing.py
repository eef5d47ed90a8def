"""An op that has Inductor put a result in memory.

Inductor's own, `force_stride_order`, takes strides as numbers, which ties a graph to the sizes of one call.
"""

import torch
from torch import Tensor
from torch.fx import Node

from schedulers.fuser.building import Builder
from schedulers.torch_internals import inductor_ir


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


_library = torch.library.Library("schedulers", "FRAGMENT")
_library.define("stored(Tensor tensor) -> Tensor", tags=[torch.Tag.flexible_layout])
_library.impl("stored", _copy, "CompositeExplicitAutograd")
STORED = torch.ops.schedulers.stored.default
torch.library.register_fake(STORED, _copy, lib=_library)
inductor_ir.lower_with(STORED, inductor_ir.stored_by_rows)


def store(node: Node) -> None:
    """For a contiguous result. All its users then read it from memory."""
    stored = Builder(node, before=node.next).call(STORED, node)
    node.replace_all_uses_with(stored, lambda user: user is not stored)
