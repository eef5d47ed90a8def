"""Rows that start at any address. Tiles cover the aligned middle of each, and one small tile its two ends."""

from collections.abc import Sequence
from functools import cached_property

from heuristics import Operand
from heuristics.arithmetic import floor_pow2
from heuristics.device import LINE_BYTES
from schedulers.codegen.addressing.tiles import Addressing, Tile


class PeeledRows(Addressing):
    """`position` counts from the middle, which has `head` elements before it and is `middle` long."""

    counts_are_even = False

    @cached_property
    def _longest_end(self) -> int:
        """A row's middle starts at a multiple of this many elements.

        That is a cache line, so that no two warps share a sector, if the block has a thread for each element
        of two such ends. A variance's ends stay within one warp, since it is slow to merge across several.
        """
        problem, threads = self.problem, self.geometry.threads // self.geometry.keep_tile
        if problem.body.variance:
            return self.vector
        longest = min(LINE_BYTES // problem.itemsize, threads // 2, floor_pow2(problem.reduce_size))
        return max(self.vector, longest)

    @property
    def ends_shape(self) -> tuple[int, int]:
        return self.geometry.keep_tile, 2 * self._longest_end

    def is_coarse(self, operand: Operand) -> bool:
        return False

    def is_same_in_all_entrances(self, operand: Operand) -> bool:
        """A weight's tiles start where the row's middle does."""
        return not self.grid.reentrant and super().is_same_in_all_entrances(operand)

    def locate_results(self, tile: str, lanes: str | None = None) -> None:
        super().locate_results(tile, lanes)
        code, at, vector = self.code, self.code.names, self.vector
        code.let(row_start=self._row_start(self.problem.operands[0]))
        code.let(middle_start=self._start_of_middle(at.row_start))
        code.let(head=f"{at.middle_start} - {at.row_start}")
        code.let(middle=f"(end - {at.head}) // {vector} * {vector}")
        for part in self._parts:
            end = f"tl.minimum({at.middle}, {part}_end + {vector - 1})"
            code.let(**{f"{part}_middle": f"{end} // {vector} * {vector}"})

    def locate_ends(self, operands: Sequence[Operand]) -> Tile:
        """What comes before and after the middle. The first of the blocks that share a row takes it."""
        code, at, length = self.code, self.code.names, self._longest_end
        code.let(nth=f"tl.arange(0, {2 * length})[None, :]")
        before = f"{at.nth} < {length}"
        code.let(position=f"tl.where({before}, {at.nth}, head + middle + {at.nth} - {length})")
        code.let(mask=f"({at.position} < tl.where({before}, head, end)) & in_range[:, None] & (split == 0)")
        return self._tile(self.ends_shape, operands, self._offsets(operands, at.position))

    def count_elements(self) -> str:
        return "tl.maximum(middle - lane[None, :] + span - 1, 0) // span"

    def offsets(self, shape: tuple[int, ...], operands: Sequence[Operand]) -> Tile:
        at, name, vector = self.code.names, self.strides.name, self.vector
        starts = {name(self.problem.operands[0]): at.middle_start}
        for operand in filter(self.problem.is_peeled_alike, operands):
            # The division is exact. It only shows the compiler that the middle is aligned.
            start = f"({self._row_start(operand)} + {at.head}) // {vector} * {vector}"
            starts.setdefault(name(operand), start)
        aligned = {offset: f"{start} + {at.position}" for offset, start in starts.items()}
        others = [operand for operand in operands if name(operand) not in starts]
        return self._tile(shape, operands, aligned | self._offsets(others, f"({at.head} + {at.position})"))

    def _start_of_middle(self, row_start: str) -> str:
        unit = self._longest_end
        return f"({row_start} + {unit - 1}) // {unit} * {unit}"

    def _row_start(self, operand: Operand) -> str:
        return self.per_result(f"({self.strides.of_result(operand, self.code.names.keep)})")

    def end_of(self, part: str | None) -> str:
        return self.code.names[f"{part}_middle" if part else "middle"]
