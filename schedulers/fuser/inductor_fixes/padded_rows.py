"""Pad a region's rows where a matrix product reads them. cuBLAS is several times slower on unaligned rows."""

from collections.abc import Iterator

from torch.fx import Node

from schedulers.fuser.lower.region_op import regions_in
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling

NAME = "padded_rows"


def pad_rows(visit: Visit) -> Iterator[Node]:
    for node, region in regions_in(visit.graph):
        for output, result in zip(region.call.outputs, node.meta["val"], strict=True):
            if output.padded_row(list(map(compiling.expression, result.shape)), output.order):
                region.pads = True
                yield node
