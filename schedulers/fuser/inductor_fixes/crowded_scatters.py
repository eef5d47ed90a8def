"""Add a scatter's terms into many copies of a small table, and then sum the copies.

The gradient of an embedding adds each term with an atomic operation, and those on one row wait for each
other. A table of relative positions has a few dozen rows and a million terms, and can take most of a layer's
time.
"""

from collections.abc import Iterator
from math import prod
from typing import Any

import torch
from torch.fx import Node

from heuristics.arithmetic import floor_pow2
from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, value_of
from schedulers.fuser.building import Builder
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling

# L2 takes a few nanoseconds for each atomic addition to one address. With fewer terms for each row, they wait
# less long than the sum of the copies would take.
FEWEST_TERMS_PER_ROW = 2048
# A row of one copy gets about this many, and all copies together stay in a small share of L2.
TERMS_PER_COPIED_ROW, MOST_COPIED_BYTES = 32, 1 << 20
FEWEST_COPIES = 8

ops: Any = aten.aten
# Each takes a table first. This has the place of the indices among its arguments.
INDICES_AT = {ops.index_put: 1, ops._unsafe_index_put: 1, ops._unsafe_masked_index_put_accumulate: 2}


def spread_scatters(visit: Visit) -> Iterator[Node]:
    if torch.are_deterministic_algorithms_enabled():  # then nothing is added atomically
        return
    for node in [node for node in visit.graph.nodes if op_of(node) in INDICES_AT]:
        if not visit.settings.wrong_device(value_of(node).device) and (copies := _copies_for(node)):
            yield _spread(node, copies)


def adds_to_zeros(node: Node) -> bool:
    """Whether it is a scatter that does so."""
    arguments: Any = node.args
    if not (at := INDICES_AT.get(op_of(node))):
        return False
    accumulates = at == 2 or node.kwargs.get("accumulate", arguments[3:] == (True,))
    return bool(accumulates and aten.is_constant(arguments[0]) and arguments[0].args[-1] == 0)


def _copies_for(node: Node) -> int | None:
    """For one that adds rows of fp32 to zeros."""
    arguments: Any = node.args
    indices = arguments[INDICES_AT[op_of(node)]]
    if not adds_to_zeros(node) or len(indices) != 1:
        return None
    index, result = value_of(indices[0]), value_of(node)
    is_plain = result.dtype == torch.float32 and index.dtype in (torch.int32, torch.int64) and index.dim()
    if not is_plain or not all(isinstance(extent, int) and extent for extent in result.shape):
        return None
    lengths = list(map(compiling.size_hint, index.shape))
    terms = prod(lengths) // result.shape[0]
    copies = min(terms // TERMS_PER_COPIED_ROW, MOST_COPIED_BYTES // aten.bytes_of(node), *lengths[-1:])
    return floor_pow2(copies) if terms >= FEWEST_TERMS_PER_ROW and copies >= FEWEST_COPIES else None


def _spread(node: Node, copies: int) -> Node:
    """Neighbouring terms go to different copies. The row stays a separate index, so it is still checked."""
    graph, result = node.graph, value_of(node)
    arguments: list[Any] = list(node.args)
    (index,) = arguments[at := INDICES_AT[op_of(node)]]
    build = Builder(node)
    add, length = build.call, build.length_of(index, value_of(index).dim() - 1)
    copy = add(ops.bitwise_and.Scalar, build.arange(length, result.device), copies - 1)
    zeros = add(ops.full.default, [copies, *result.shape], 0, dtype=result.dtype, device=result.device)
    arguments[0], arguments[at] = zeros, [copy, index]
    total = add(ops.sum.dim_IntList, add(node.target, *arguments, **node.kwargs), [0])
    node.replace_all_uses_with(total)
    graph.erase_node(node)
    return total
