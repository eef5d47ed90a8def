"""The outputs that have one value for each result, such as a mean: working them out, and storing them.

A grouped tile treats every column as a result. Some outputs do differ between a group's columns, such as the
sums of each channel in a group norm's backward. The others have one value for the whole group.
"""

from functools import cached_property

from schedulers.codegen.addressing.columns import Columns
from schedulers.codegen.addressing.grouped import BY_GROUP
from schedulers.codegen.maths.expressions import Expressions
from schedulers.ir.value import Value


class Results:
    def __init__(self, expressions: Expressions, columns: Columns, dtypes: dict[str, str]) -> None:
        self._expressions, self._columns, self._dtypes = expressions, columns, dtypes
        fusion, tiled = expressions.fusion, {operand.name for operand in columns.geometry.problem.tiled}
        outputs = {n: v for n, v in fusion.outputs.items() if n not in tiled and n not in fusion.summed}
        for name, value in outputs.items():
            if value in expressions.tiled:
                raise ValueError(f"{name} varies along the reduced axes, but its tensor does not")
        apart = columns.keeps_group_states
        self._in_groups = {n: v for n, v in outputs.items() if apart and columns.is_one_a_group(n)}
        self.in_columns = {n: v for n, v in outputs.items() if n not in self._in_groups}
        """The outputs that every column works out. The kernel does that beside the last pass's own values."""

    @cached_property
    def _group_expressions(self) -> Expressions:
        own, groups = self._expressions, self._columns.geometry.tile_results
        return Expressions(own.fusion, own.types, own.addressing, groups, BY_GROUP)

    def work_out_groups(self, stage: int) -> None:
        """As much of the groups' own outputs as is known after `stage` stages."""
        if self._in_groups:
            self._group_expressions.work_out_per_result(self._in_groups.values(), stage)

    def store(self, columns: str) -> None:
        """`columns` is the mask of those that this block stores. Groups have a mask of their own."""
        for name, value in self.in_columns.items():
            shared = self._columns.is_one_a_group(name)
            mask = f"({columns}) & (column % group_size == 0)" if shared else columns
            self._store(name, value, self._expressions, mask)
        for name, value in self._in_groups.items():
            self._store(name, value, self._group_expressions, self._group_expressions.in_range)

    def _store(self, name: str, value: Value, expressions: Expressions, mask: str) -> None:
        source, keep = expressions.for_storing(value, self._dtypes[name]), expressions.keep
        if operand := expressions.operands.get(name):
            offset = expressions.addressing.strides.of_result(operand, keep)
            if operand.in_place and not any(operand.strides):  # a counter, which must not count each result
                mask = f"({mask}) & ({keep} == 0)"
        else:  # a dense buffer, which a later kernel adds up
            offset = f"{keep} // group_size" if self._columns.is_one_a_group(name) else keep
        # Each row's result is in threads of its own. They may not all have loaded an input that it replaces.
        addressing = expressions.addressing
        by_rows = addressing.inner and addressing.shape[0] > 1 and not (operand and operand.in_place)
        store = "store_from_holders" if by_rows else "tl.store"
        expressions.code.do(f"{store}({name}_ptr + ({offset}), {source}, {mask})")
