"""Keep a dropout's mask the same where backward draws it again, whichever kernels draw it."""

from collections.abc import Iterator

from torch.fx import Node

from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling


def keep_the_mask(visit: Visit) -> Iterator[Node]:
    if compiling.draws_twice(visit.graph):
        compiling.draw_singly(visit.graph)
        yield from filter(compiling.is_uniform_random, visit.graph.nodes)
