"""Transpose a tensor before it is copied many times. An example is the keys that all queries share.

Inductor's copy would load each element of its far larger result by itself, and take several times as long.
"""

from collections.abc import Iterator

import torch
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, value_of
from schedulers.fuser.building import Builder, erase_unused, long_dims
from schedulers.fuser.storing import store
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling

# The transposition reads and writes the tensor once more, which is little beside this many copies.
FEWEST_COPIES = 4
# It also takes a launch, in whose time a GPU loads about this many elements one by one.
FEWEST_ELEMENTS = 1 << 20


def transpose_first(visit: Visit) -> Iterator[Node]:
    for copy in visit.graph.find_nodes(op="call_function", target=aten.aten.clone.default):
        result, spread = value_of(copy), copy.all_input_nodes[0]
        if op_of(spread) is not aten.aten.expand or visit.settings.wrong_device(result.device):
            continue
        source, least = spread.all_input_nodes[0], 2 if visit.settings.force else FEWEST_ELEMENTS
        is_large = aten.elements_of(copy) >= max(least, FEWEST_COPIES * aten.elements_of(source))
        is_plain = compiling.is_plain_fake(result) and aten.is_stored(copy)
        if is_large and is_plain and result.is_contiguous() and _is_strided(spread, long_dims(copy)[-1]):
            build = Builder(spread, before=copy)
            dense = build.call(aten.aten.clone.default, source, memory_format=torch.contiguous_format)
            copy.replace_input_with(spread, build.again((dense, *spread.args[1:])))
            store(dense)
            erase_unused([spread])
            yield copy


def _is_strided(node: Node, dim: int) -> bool:
    return compiling.size_hint(value_of(node).stride(dim)) > 1
