"""A *table* is a tensor that is gathered from. It has an operand for each way in which that is done."""

import re
from collections.abc import Iterable, Sequence
from math import gcd, prod
from typing import NamedTuple

from heuristics import Operand, Problem
from heuristics.problem.operand import INDEX, Table
from schedulers.ir.places import unguarded
from schedulers.ir.value import Value
from schedulers.planning.tensors import Layout

_NAME = re.compile(r"_at([\dx]+)((?:by[\dx]*)*)_(.*)")
# A load's address and mask take about this many, and so does the place along an axis, as compiled for sm_90.
ADDRESS_INSTRUCTIONS = 9
# From this length on, they are no more than what is counted too often: index arithmetic, for each element.
SHARING_VECTOR = 4


class Access(NamedTuple):
    """What an operand's name says."""

    tensor: str
    axes: tuple[int, ...] = ()
    """Those along which an index says where to read. A plain operand has none."""
    walks: tuple[tuple[int, ...], ...] = ()
    """For each index, the axes along which only it moves the address. Empty if there are none at all."""

    @staticmethod
    def of(operand: str) -> "Access":
        if not (found := _NAME.fullmatch(operand)):
            return Access(operand)
        axes, *walks = (tuple(map(int, re.findall(r"\d+", n))) for n in (found[1] + found[2]).split("by"))
        return Access(found[3], axes, tuple(walks))

    @property
    def operand(self) -> str:
        lists = ("x".join(map(str, axes)) for axes in (self.axes, *self.walks))
        return f"_at{'by'.join(lists)}_{self.tensor}"


def table_operands(
    layout: Layout, loads: Sequence[Value], shape: Sequence[int], late: bool, cached: bool
) -> list[Operand]:
    """The operand that all of `loads` read, and any that `Operand.base_name` names.

    The tensor is `cached` if a plain operand reads it too.
    """
    name = loads[0].detail.operand
    _, axes, walks = Access.of(name)
    own = [stride if extent > 1 else 0 for extent, stride in zip(layout.shape, layout.strides, strict=True)]
    base = tuple(0 if axis in axes else stride for axis, stride in enumerate(own))
    table = Table(tuple(layout.shape[axis] for axis in axes), tuple(own[axis] for axis in axes))
    if not walks:
        return [Operand(name, layout.dtype, base, layout.alignment, late=late, table=table)]
    strides, alignment = list(base), layout.alignment
    for number, (walk, step) in enumerate(zip(walks, table.strides, strict=True)):
        if step == 1 and walk:
            alignment = gcd(alignment, layout.itemsize * _run(load.args[number] for load in loads))
        for axis in reversed(walk):
            strides[axis], step = step, step * shape[axis]
    stored = prod(extent for extent, stride in zip(layout.shape, own, strict=True) if stride)
    visited = prod(extent for extent, stride in zip(shape, strides, strict=True) if stride)
    table = table._replace(loads=len(loads), share=0 if cached else min(stored / visited, len(loads)))
    operand = Operand(name, layout.dtype, tuple(strides), alignment, late=late, table=table)
    return [operand, Operand(operand.base_name, "int64", base)]


def addressing(problem: Problem) -> int:
    """The instructions for each element that go into computed addresses, where no wide vector shares them."""
    names, vector = {operand.name for operand in problem.operands}, problem.max_vectorize_factor()
    loads = sum(operand.loads for operand in problem.tiled if operand.base_name in names)
    if not loads or vector >= SHARING_VECTOR:
        return 0
    return ADDRESS_INSTRUCTIONS * (loads + sum(operand.virtual for operand in problem.tiled)) // vector


def _run(places: Iterable[Value]) -> int:
    """A length of the aligned runs in which all these indices count up by one. 0 if they do so throughout."""
    return gcd(*(_own_run(unguarded(place)[0]) for place in places))


def _own_run(place: Value) -> int:
    if place.op == "input" and place.detail.startswith(INDEX):
        return 0
    if place.op == "cast" or (place.op in ("add", "sub", "wrap") and place.args[1].op == "constant"):
        return gcd(_own_run(place.args[0]), *(int(arg.detail) for arg in place.args[1:]))
    return 1
