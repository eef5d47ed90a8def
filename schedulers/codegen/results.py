"""The outputs that have one value for each result, such as a mean: working them out, and storing them."""

from schedulers.codegen.expressions import Expressions
from schedulers.codegen.grouping import BY_GROUP, Grouping
from schedulers.ir.fusion import Fusion
from schedulers.ir.value import Value


class Results:
    def __init__(
        self, fusion: Fusion, dtypes: dict[str, str], expressions: Expressions, grouping: Grouping | None
    ) -> None:
        self._dtypes, self._indexing, self._write = dtypes, expressions.indexing, expressions.write
        self._by_column = self._by_group = expressions
        tiled = {operand.name for operand in self._indexing.problem.tiled}
        outputs = {n: v for n, v in fusion.outputs.items() if n not in tiled and n not in fusion.summed}
        for name, value in outputs.items():
            if value in expressions.tiled:
                raise ValueError(f"{name} varies along the reduced axes, but its tensor does not")
        # In a grouped tile, these differ between the columns of a group.
        self._per_column = {operand.name for operand in self._indexing.geometry.whole.tiled}
        self._of_groups: dict[str, Value] = {}
        if grouping and grouping.finishes_groups:
            self._by_group = Expressions(
                fusion, expressions.types, self._indexing, self._write, by_group=True
            )
            self._of_groups = {n: v for n, v in outputs.items() if n not in self._per_column}
        self.of_columns = {n: v for n, v in outputs.items() if n not in self._of_groups}
        """The last phase works these out together with its pass, with which they share values."""

    def work_out_groups(self, stage: int) -> None:
        """As far as is known after `stage` stages."""
        self._by_group.write_per_result(self._of_groups.values(), stage)

    def store(self, owner: str) -> None:
        """`owner` is the mask of the columns that this block stores."""
        for name, value in self.of_columns.items():
            once = self._indexing.params.grouped and name not in self._per_column
            mask = f"({owner}) & (column % group_size == 0)" if once else owner
            self._store(name, self._by_column, value, "keep", mask, once)
        for name, value in self._of_groups.items():
            self._store(name, self._by_group, value, f"keep{BY_GROUP}", f"in_range{BY_GROUP}", once=True)

    def _store(
        self, name: str, expressions: Expressions, value: Value, keep: str, mask: str, once: bool
    ) -> None:
        source = expressions.for_storing(value, self._dtypes[name], in_tile=False)
        if operand := expressions.operands.get(name):
            offset = self._indexing.result_offset(operand, keep)
        else:  # the terms of a second sum
            offset = f"{keep} // group_size" if once else keep
        self._write(f"tl.store({name}_ptr + ({offset}), {source}, {mask})")
