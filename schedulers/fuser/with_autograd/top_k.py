"""Spells a top-k of short rows, what follows from it and its gradient, so that regions can hold them.

Every tensor of a region has whole rows, or one element for each row. So the k results become k tensors, and
so does what is made of them, such as a router's renormalized weights. They are joined only for other users.
"""

import operator
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import chain
from typing import Any

import torch
from torch.fx import Node

from schedulers.fuser import aten, largest
from schedulers.fuser.aten import op_of, shape_of, value_of
from schedulers.fuser.building import Builder, erase_unused
from schedulers.fuser.regions import moves
from schedulers.fuser.visit import Visit
from schedulers.fuser.with_autograd.parts import Parts, is_fold
from schedulers.ir.top_k import MOST_CHOSEN
from schedulers.torch_internals import compiling

_ATEN = aten.aten
_SCATTERS = (_ATEN.scatter.src, _ATEN.scatter.value, _ATEN.scatter_add.default)
# Our kernel takes some instructions for each element and each of the k. On longer rows, torch's own
# radix selection takes fewer.
LONGEST_ROW = 4096
# The most ops that are written out k times, forward and backward together.
MOST_OPS = 32


def spell_by_rank(visit: Visit) -> Iterator[Node]:
    for node in visit.graph.find_nodes(op="call_function", target=_ATEN.topk.default):
        if _is_ours(node, visit):
            yield node
            _Spelling(node).run()


def _is_ours(node: Node, visit: Visit) -> bool:
    given, x = moves.named(node), value_of(node.args[0])
    if visit.settings.wrong_device(x.device) or "regions" in visit.settings.exclude:
        return False
    is_plain = compiling.is_plain_fake(x) and x.dtype in (torch.float32, *aten.SIXTEEN_BITS) and x.dim()
    if not (is_plain and given["largest"] and isinstance(given["k"], int) and compiling.writes_python()):
        return False
    fits = (
        1 <= given["k"] <= MOST_CHOSEN
        and given["k"] < compiling.size_hint(x.shape[given["dim"]]) <= LONGEST_ROW
    )
    return (
        fits
        and aten.elements_of(node.all_input_nodes[0]) > 0
        and all(op_of(u) is operator.getitem for u in node.users)
    )


class _Spelling:
    def __init__(self, node: Node) -> None:
        given, self._node = moves.named(node), node
        self._rows, rank = shape_of(node.all_input_nodes[0]), value_of(node.args[0]).dim()
        self._dim = given["dim"] % rank - rank
        self._parts = Parts(self._dim, given["k"])
        self._chosen = list(self._rows)
        self._chosen[self._dim] = given["k"]
        self._places: set[Node] = set()
        self._replaced: list[Node] = []

    def run(self) -> None:
        parts, build, k = self._parts, Builder(self._node), self._parts.count
        results = build.call(largest.OP.default, self._node.args[0], self._dim, k=k)
        items = [build.call(operator.getitem, results, number) for number in range(2 * k)]
        for whole in self._node.users:
            parts.known[whole] = items[k:] if whole.args[1] else items[:k]
            self._places.update([whole] if whole.args[1] else [])
        waiting, seen = sorted({user for whole in parts.known for user in whole.users}), set[Node]()
        while waiting and len(parts.known) < MOST_OPS:
            if (node := heappop(waiting)) not in seen:
                seen.add(node)
                for user in self._follow(node):
                    heappush(waiting, user)
        for whole in [whole for whole in parts.known if whole in seen or whole in self._node.users]:
            new = Builder(whole).call(_ATEN.cat.default, parts.known[whole], self._dim)
            if whole.users and not compiling.is_backward(whole):
                new = Builder(whole).laid_out(new)
            whole.replace_all_uses_with(new)
        joined = [user for each in parts.known.values() for user in each[0].users]
        erase_unused([*self._replaced, *parts.known, *chain(*parts.known.values()), *joined, *items])

    def _follow(self, node: Node) -> list[Node]:
        """Spells it by parts if it can. Returns the nodes that may be next."""
        parts, users = self._parts, list(node.users)
        if is_fold(node, self._dim):
            if parts.count == 1 and any(user.op == "output" for user in aten.final_users(node)):
                return []  # the caller would get the part's own memory, and Inductor drops a clone
            parts.fold(node)
            self._replaced.append(node)
            return users
        if self._is_at_the_places(node) and op_of(node) is _ATEN.gather:
            build = Builder(node)
            parts.known[node] = [
                build.again((*node.args[:2], each)) for each in parts.known[node.all_input_nodes[1]]
            ]
        elif self._is_at_the_places(node):
            node.replace_all_uses_with(self._choices(node))
            self._replaced.append(node)
            return []
        elif (
            aten.is_pointwise(node) and value_of(node).is_floating_point() and shape_of(node) == self._chosen
        ):
            parts.spell(node)
        else:
            return []
        return users

    def _is_at_the_places(self, node: Node) -> bool:
        """Whether it gathers or scatters at the chosen places, which are in range and all differ."""
        args: Any = node.args
        if (
            node.target not in (_ATEN.gather.default, *_SCATTERS)
            or args[2] not in self._places
            or node.kwargs
        ):
            return False
        is_alike = shape_of(args[0]) == self._rows and args[1] % len(self._rows) == self._dim + len(
            self._rows
        )
        if not is_alike or op_of(node) is _ATEN.gather:
            return is_alike
        if node.target is _ATEN.scatter.value:
            return isinstance(args[3], int | float)
        return shape_of(args[3]) == self._chosen

    def _choices(self, scatter: Node) -> Node:
        build, like = Builder(scatter), value_of(scatter)
        base, _, places, source = tuple[Any, ...](scatter.args)
        if scatter.target is _ATEN.scatter.value:
            sources = [
                build.call(_ATEN.full.default, [], source, dtype=like.dtype, device=like.device)
            ] * self._parts.count
        else:
            sources = list(self._parts.of(source, scatter))
        if compiling.is_backward(scatter):
            sources[0] = build.as_a_reduction(sources[0], self._rows, self._dim)
        numbers = build.numbers(self._rows[self._dim], self._dim, like.device)
        result: Node = base
        is_zero = aten.is_constant(base) and not base.args[-1]
        for place, each in zip(self._parts.known[places], sources, strict=True):
            here = build.call(_ATEN.eq.Tensor, numbers, build.converted(place, torch.int32))
            if op_of(scatter) is _ATEN.scatter_add and not is_zero:
                each = build.call(_ATEN.add.Tensor, base, each)
            result = build.call(_ATEN.where.self, here, each, result)
        result.meta["val"] = like  # whose strides a caller may see
        return result
