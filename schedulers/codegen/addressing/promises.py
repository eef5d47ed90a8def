"""Tells the compiler along which side of a tile a tensor is contiguous, where it could not prove that.

Triton lays a warp's lanes along the side on which it knows offsets to be contiguous, and a division hides
that. On the wrong side, each lane would touch a sector of its own.
"""

from collections.abc import Mapping
from math import gcd

from heuristics import Operand
from heuristics.model.geometry import Geometry
from heuristics.model.sectors import lies_across
from schedulers.codegen.addressing.strides import Strides

# Runs this long are enough to turn the lanes. They need not be whole: with no promise of alignment, each
# access is still to one element.
SHORTEST_RUN = 2


def with_promises(offsets: Mapping[str, str], geometry: Geometry, strides: Strides) -> dict[str, str]:
    """`offsets` has the source of a whole tile's, by the names that `strides` gives them."""
    problem, promised = geometry.problem, dict(offsets)
    inner, vector = problem.fastest_dim, strides.vector
    rows = geometry.keep_tile if inner else geometry.reduce_tile
    for operand in problem.tiled if min(geometry.keep_tile, geometry.reduce_tile) > 1 else ():
        if (name := strides.name(operand)) not in offsets or operand.virtual or operand.table:
            continue
        if lies_across(problem, operand):
            across = min(rows, _vector_across(operand, geometry, strides))
            promised[name] = _promise(offsets[name], [across, 1], [max(across, SHORTEST_RUN), 1])
        elif vector == 1 and any(term.inside > 1 for term in strides.terms(operand.strides, reduced=inner)):
            promised[name] = _promise(offsets[name], [1, 1], [1, SHORTEST_RUN])
    return promised


def promised_in_table(offset: str, geometry: Geometry, operand: Operand) -> str:
    """`offset` is a whole tile's, with the table's indices. Those may break any alignment."""
    turns = lies_across(geometry.problem, operand) and min(geometry.keep_tile, geometry.reduce_tile) > 1
    return _promise(offset, [1, 1], [SHORTEST_RUN, 1]) if turns else offset


def _promise(offset: str, divisors: list[int], runs: list[int]) -> str:
    return f"tl.max_contiguous(tl.multiple_of({offset}, {divisors}), {runs})"


def _vector_across(operand: Operand, geometry: Geometry, strides: Strides) -> int:
    problem = geometry.problem
    across = strides.terms(operand.strides, reduced=not problem.fastest_dim)[1:]  # the first has stride 1
    jumps = [term.jump for term in (*across, *strides.terms(operand.strides, reduced=problem.fastest_dim))]
    slab = problem.slab.length if problem.slab and problem.fastest_dim else 0
    return gcd(strides.vector, slab, *jumps, *(term.inside for term in across))
