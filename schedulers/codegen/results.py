"""The outputs that have one value for each result, such as a mean: working them out, and storing them.

A grouped tile treats every column as a result. Some outputs do differ between a group's columns, such as the
sums of each channel in a group norm's backward. The others have one value for the whole group.
"""

from functools import cached_property

from schedulers.codegen.expressions import Expressions
from schedulers.codegen.grouping import BY_GROUP, Grouping
from schedulers.ir.fusion import Fusion
from schedulers.ir.value import Value


class Results:
    def __init__(
        self, fusion: Fusion, dtypes: dict[str, str], expressions: Expressions, grouping: Grouping | None
    ) -> None:
        self._fusion, self._dtypes, self._expressions = fusion, dtypes, expressions
        self._indexing = indexing = expressions.indexing
        self._write = expressions.write
        tiled = {operand.name for operand in indexing.problem.tiled}
        outputs = {n: v for n, v in fusion.outputs.items() if n not in tiled and n not in fusion.summed}
        for name, value in outputs.items():
            if value in expressions.tiled:
                raise ValueError(f"{name} varies along the reduced axes, but its tensor does not")
        # `whole` is the problem before grouping, in which a group's columns still lie along a reduced axis.
        differing = {operand.name for operand in indexing.geometry.whole.tiled}
        self._one_a_group = {name for name in outputs if indexing.params.grouped and name not in differing}

        keeps_states = grouping and grouping.keeps_states
        self._in_groups = {n: v for n, v in outputs.items() if keeps_states and n in self._one_a_group}
        self.in_columns = {n: v for n, v in outputs.items() if n not in self._in_groups}
        """The outputs that every column works out. The kernel does that beside the last pass's own values."""

    @cached_property
    def _group_expressions(self) -> Expressions:
        return Expressions(self._fusion, self._expressions.types, self._indexing, self._write, by_group=True)

    def work_out_groups(self, stage: int) -> None:
        """Writes as much of the groups' own outputs as is known after `stage` stages."""
        if self._in_groups:
            self._group_expressions.write_per_result(self._in_groups.values(), stage)

    def store(self, columns: str) -> None:
        """`columns` is the mask of those that this block stores. Groups have a mask of their own."""
        for name, value in self.in_columns.items():
            mask = f"({columns}) & (column % group_size == 0)" if name in self._one_a_group else columns
            self._store(name, value, self._expressions, "keep", mask)
        for name, value in self._in_groups.items():
            self._store(name, value, self._group_expressions, f"keep{BY_GROUP}", f"in_range{BY_GROUP}")

    def _store(self, name: str, value: Value, expressions: Expressions, keep: str, mask: str) -> None:
        source = expressions.for_storing(value, self._dtypes[name], in_tile=False)
        if operand := expressions.operands.get(name):
            offset = self._indexing.result_offset(operand, keep)
        else:  # a dense buffer, which a later kernel adds up
            offset = f"{keep} // group_size" if name in self._one_a_group else keep
        self._write(f"tl.store({name}_ptr + ({offset}), {source}, {mask})")
