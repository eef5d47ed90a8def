"""From an index along the kept or the reduced axes to an offset in each tensor."""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

from heuristics import Operand, Problem
from schedulers.codegen.addressing.grid import Grid
from schedulers.codegen.signature import INT32_LIMIT, Size


class Term(NamedTuple):
    """An offset grows by `jump` each time that an index passes a multiple of `inside`."""

    axis: int
    inside: int
    jump: int


class Strides:
    """Strides are run-time arguments, so one kernel serves every problem with the same pattern of them."""

    def __init__(self, problem: Problem, grid: Grid, vector: int) -> None:
        self._problem, self._grid, self.vector = problem, grid, vector
        named = {operand.name: operand for operand in problem.operands}
        self._own = {o.name: named.get(o.base_name, o).strides for o in problem.operands if not o.summed}
        # Operands with equal strides share their offsets.
        self._layouts = list(dict.fromkeys(self._own.values()))

    def name(self, operand: Operand) -> str:
        """Of the variable for its offsets."""
        return f"offset{self._layouts.index(self._own[operand.name])}"

    def along_vector(self, value: int, applies: bool = True) -> Size:
        """A size that the compiler may know to be a multiple of a vector's length."""
        # Peeled rows show their alignment by other means, so one kernel serves them all.
        return Size(value, gcd(value, self.vector) if applies and not self._problem.peeled else 1)

    def sizes(self) -> dict[str, Size]:
        sizes = {}
        for operand in self._problem.operands:
            for number, (extent, stride) in enumerate(_table_axes(operand)):
                sizes[self.table_extent(operand, number)] = Size(extent)
                if stride != 1:
                    sizes[self._table_stride(operand, number)] = self.along_vector(stride)
        for layout, strides in enumerate(self._layouts):
            for reduced in (True, False):
                for term in self.terms(strides, reduced):
                    if term.jump != 1:
                        sizes[_factor(layout, term)] = self.along_vector(term.jump)
                    if term.inside > 1:
                        sizes |= self._divisor_sizes(term, reduced)
        return sizes

    def largest(self) -> int:
        """A bound on every offset, and on its terms."""
        kinds = ((True, self._problem.reduce_size), (False, self._problem.keep_size))
        reach = {
            strides: sum(n // t.inside * abs(t.jump) for kind, n in kinds for t in self.terms(strides, kind))
            for strides in self._layouts
        }
        tables = (
            reach[self._own[o.name]] + sum(extent * max(1, stride) for extent, stride in _table_axes(o))
            for o in self._problem.operands
            if o.table
        )
        return max(0, *reach.values(), *tables)

    def terms(self, strides: tuple[int, ...], reduced: bool) -> list[Term]:
        """Innermost first. An axis that only continues the one inside it needs no term, and no division."""
        terms, inside, spanned = [], 1, 0
        for axis in reversed(range(len(strides))):
            if self._problem.reduced[axis] == reduced:
                if jump := strides[axis] - spanned:
                    terms.append(Term(axis, inside, jump))
                inside *= self._problem.extents[axis]
                spanned = strides[axis] * self._problem.extents[axis]
        return terms

    def of_result(self, operand: Operand, keep: str) -> str:
        """The offset of each result in `keep`."""
        return self.offset(operand, keep, reduced=False) or f"{keep} * 0"

    def table_extent(self, operand: Operand, number: int) -> str:
        """The size that bounds one of a table's indices."""
        return f"{operand.name}_extent{number or ''}"

    def in_table(self, operand: Operand, indices: Sequence[str]) -> str:
        """What a table's indices add to its offset."""
        return " + ".join(
            index if stride == 1 else f"{index} * {self._table_stride(operand, number)}"
            for number, (index, (_, stride)) in enumerate(zip(indices, _table_axes(operand), strict=True))
        )

    def offset(self, operand: Operand, index: str, reduced: bool, in_vectors: bool = False) -> str:
        """The part that comes from the axes of one kind, if any. `index` may run along vectors."""
        layout, parts = self._layouts.index(self._own[operand.name]), []
        for term in reversed(self.terms(self._layouts[layout], reduced)):
            if term.inside == 1:
                count = index
            elif not self._multiplies(reduced):
                count = f"{index} // inside{term.axis}"
            else:
                alike = self.along_vector(term.inside, in_vectors).divisor
                count = f"quotient({index}, magic{term.axis}, magic_shift{term.axis}, {alike})"
            parts.append(count if term.jump == 1 else f"{count} * {_factor(layout, term)}")
        return " + ".join(parts)

    def _table_stride(self, operand: Operand, number: int) -> str:
        """Tables with equal strides share these, and so the arithmetic on equal indices."""
        own = operand.table and operand.table.strides
        first = next(o for o in self._problem.operands if o.table and o.table.strides == own)
        return f"{first.name}_stride{number or ''}"

    def _multiplies(self, reduced: bool) -> bool:
        """Whether an index is divided by way of `quotient`, in 3 instructions where a division takes 20.

        The compiler must see the division of columns that lie in vectors, or it would not load those whole.
        """
        in_vectors = not self._problem.fastest_dim or self._problem.transposed or self._problem.group_size > 1
        return not self._grid.wide and (reduced or not in_vectors)

    def _divisor_sizes(self, term: Term, reduced: bool) -> dict[str, Size]:
        if not self._multiplies(reduced):
            return {
                f"inside{term.axis}": self.along_vector(term.inside, reduced == self._problem.fastest_dim)
            }
        shift = (term.inside - 1).bit_length()
        magic = -(-(INT32_LIMIT << shift) // term.inside) - 2 * INT32_LIMIT
        return {f"magic{term.axis}": Size(magic), f"magic_shift{term.axis}": Size(shift)}


def _table_axes(operand: Operand) -> list[tuple[int, int]]:
    return list(zip(operand.table.extents, operand.table.strides, strict=True)) if operand.table else []


def _factor(layout: int, term: Term) -> str:
    return f"{'jump' if term.inside > 1 else 'stride'}{layout}_{term.axis}"
