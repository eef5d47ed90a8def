"""Where a tile lies in memory: the sizes that a kernel takes, and its offsets and masks as source."""

from math import gcd
from typing import NamedTuple

from heuristics import Operand
from heuristics.arithmetic import floor_pow2
from heuristics.device import LINE_BYTES
from heuristics.model.geometry import Geometry
from heuristics.model.resources import loads_ahead

INT32_LIMIT = 2**31
FEW_COLUMNS = 16  # pairs of so few lie in different banks of shared memory


class Size(NamedTuple):
    value: int
    divisor: int = 1  # what the compiler is told divides it: wide loads need that proof


class Term(NamedTuple):
    """An offset grows by `jump` each time that an index passes a multiple of `inside`."""

    axis: int
    inside: int
    jump: int


def _longest_end(geometry: Geometry) -> int:
    """A peeled row's middle starts at a multiple of this many elements.

    That is a cache line, so that no two warps share a sector, if the block has a thread for each element of
    two such ends. A variance's ends stay within one warp, since it is slow to merge across several.
    """
    problem, vector = geometry.problem, geometry.params.vectorize_factor
    if problem.body.variance:
        return vector
    threads = geometry.threads // geometry.keep_tile
    return max(vector, min(LINE_BYTES // problem.itemsize, threads // 2, floor_pow2(problem.reduce_size)))


class Indexing:
    """Sizes are run-time arguments, so one kernel serves every problem with the same pattern of strides.

    Names in the source: `column` counts along the (folded) kept axes and `keep` is the result it belongs to;
    `position` counts along the (folded) reduced axes. In a peeled row it counts from the aligned middle,
    which has `head` elements before it and is `middle` long.
    """

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.problem, self.params = problem, params = geometry.problem, geometry.params
        self.inner = problem.fastest_dim
        self.folded = params.row_fold > 1
        self.reduce_axis = int(self.inner)
        self.shape = (geometry.keep_tile, geometry.reduce_tile)[:: 1 if self.inner else -1]
        self._end_length = _longest_end(geometry)
        self.ends_shape = (geometry.keep_tile, 2 * self._end_length)
        self._tile_shape = self.shape  # of the tile that was located last
        # Operands with equal strides share their offsets.
        self.layouts = list(dict.fromkeys(o.strides for o in problem.operands if not o.summed))
        self.span = params.grid_splits * geometry.reduce_tile  # positions that the grid covers in a step
        self.wide = self._largest_index() >= INT32_LIMIT  # a large workspace sets it too

    def _terms(self, strides: tuple[int, ...], reduced: bool) -> list[Term]:
        """Innermost first. An axis that only continues the one inside it needs no term, and no division."""
        terms, inside, spanned = [], 1, 0
        for axis in reversed(range(len(strides))):
            if self.problem.reduced[axis] == reduced:
                if jump := strides[axis] - spanned:
                    terms.append(Term(axis, inside, jump))
                inside *= self.problem.extents[axis]
                spanned = strides[axis] * self.problem.extents[axis]
        return terms

    def _along_vector(self, value: int, applies: bool = True) -> Size:
        return Size(value, gcd(value, self.params.vectorize_factor) if applies else 1)

    def sizes(self) -> dict[str, Size]:
        problem, geometry, along_vector = self.problem, self.geometry, self._along_vector
        # A folded row may be cut short, so there the bounds are offsets and not positions.
        end = problem.reduce_size * (problem.keep_size if self.folded else 1)
        step = self.span * (geometry.columns if self.folded else 1)
        # A transposed operand's vectors lie across the others'.
        across = bool(problem.transposed)
        sizes = {
            "keep_size": along_vector(problem.keep_size, across or not self.inner),
            "columns": along_vector(geometry.columns, across or not self.inner),
            "tiles": Size(geometry.tiles),
            "end": along_vector(end, across or self.inner or self.folded),
            "full_steps": Size(end // step),
            "streamed": Size(geometry.streamed_steps),
            "streamed_end": Size(min(end, (self.params.shared_tiles + geometry.streamed_steps) * step)),
        }
        sizes["streamed_end"] = sizes["streamed_end"]._replace(divisor=sizes["end"].divisor)
        if loads_ahead(self.params):  # as a constant it would unroll the copies, with registers for each
            sizes["shared"] = Size(self.params.held_tiles)
        if shared := self.params.shared_tiles:
            shared_end = min(end, shared * step)
            sizes |= {"shared": Size(shared), "shared_end": Size(shared_end, sizes["end"].divisor)}
        if problem.slab:
            sizes |= {
                "slab": along_vector(problem.slab.length, not self.inner),
                "period": Size(geometry.period),
            }
        for operand in problem.operands:
            if operand.table:
                sizes[f"{operand.name}_extent"] = Size(operand.table.extent)
                if self.table_factor(operand):
                    sizes[f"{operand.name}_stride"] = along_vector(operand.table.stride)
        for layout, strides in enumerate(self.layouts):
            for reduced in (True, False):
                for term in self._terms(strides, reduced):
                    if term.jump != 1:
                        sizes[self._factor(layout, term)] = along_vector(term.jump)
                    if term.inside > 1:
                        sizes |= self._divisor_sizes(term, reduced)
        return sizes

    def _divisor_sizes(self, term: Term, reduced: bool) -> dict[str, Size]:
        if self.wide or not reduced:
            return {f"inside{term.axis}": self._along_vector(term.inside, reduced == self.inner)}
        # A position is divided for every load, so it is done by a multiplication. See `quotient`.
        shift = (term.inside - 1).bit_length()
        magic = -(-(INT32_LIMIT << shift) // term.inside) - 2 * INT32_LIMIT
        return {f"magic{term.axis}": Size(magic), f"shift{term.axis}": Size(shift)}

    def _largest_index(self) -> int:
        """A bound on every offset that is used, on its terms, and on everything that a mask compares."""
        problem, geometry = self.problem, self.geometry
        steps = geometry.steps + self.params.unroll_factor + self.params.tiles_on_chip
        columns = (
            geometry.tiles + self.params.num_stages * geometry.groups
        ) * geometry.keep_tile + 2 * problem.group_size
        positions = steps * self.span * (geometry.columns if self.folded else 1) + columns
        kinds = ((True, problem.reduce_size), (False, problem.keep_size))
        reach = (
            sum(size // t.inside * abs(t.jump) for kind, size in kinds for t in self._terms(strides, kind))
            for strides in self.layouts
        )
        tables = (number for operand in problem.operands for number in operand.table or ())
        return max(positions, *reach, *tables)

    @property
    def column_lanes(self) -> int | None:
        """Threads that share a column once the tile is turned for merging its rows; None if it is not.

        Triton 3.6 merges rows that lie in several warps through shared memory, with a warp's vectors all in
        one bank. That takes microseconds for a wide tile. Its changes of layout have no such conflicts.
        """
        width, threads = self.shape[1], self.geometry.threads
        lanes = max(1, threads // width)
        vector = self.params.vectorize_factor
        in_one_warp = self.params.num_warps == 1 or width >= threads * vector
        few = vector == 1 or (vector == 2 and width <= FEW_COLUMNS)
        return None if in_one_warp or few else lanes

    def per_result(self, vector: str) -> str:
        """A value for each result, spread over the tile."""
        return f"{vector}[:, None]" if self.inner else f"{vector}[None, :]"

    def per_position(self, vector: str) -> str:
        return f"{vector}[None, :]" if self.inner else f"{vector}[:, None]"

    def offset_name(self, operand: Operand) -> str:
        return f"offset{self.layouts.index(operand.strides)}"

    def result_offset(self, operand: Operand, keep: str = "keep") -> str:
        return self._offset(operand, keep, reduced=False) or f"{keep} * 0"

    def table_factor(self, operand: Operand) -> str:
        """What turns an index into an offset."""
        return "" if operand.table and operand.table.stride == 1 else f" * {operand.name}_stride"

    def spread(self, source: str, coarse: bool = False) -> str:
        """Over the whole of the tile that was located last."""
        height, width = self._tile_shape
        if coarse and not self.inner:
            return f"({source})"
        width //= self.params.vectorize_factor if coarse else 1
        return f"tl.broadcast_to({source}, {(height, width)})"

    def is_same_in_all_entrances(self, operand: Operand) -> bool:
        problem = self.problem
        moving = [
            a for a, reduced in enumerate(problem.reduced) if not reduced and a not in problem.unsummed_axes
        ]
        return not any(operand.strides[axis] for axis in moving)

    def result_lines(self, tile: str) -> list[str]:
        """Locates a tile's results. They run from `first_column` up to `column_end`, at the most."""
        width, slab = self.geometry.keep_tile, self.problem.slab
        if slab:
            number, part = (f"{tile} // period", f"{tile} % period")[:: 1 if slab.apart else -1]
            start = f"first_column, column_end = {number} * slab + {part} * {width}, ({number} + 1) * slab"
        else:
            start = f"first_column, column_end = {tile} * {width}, columns"
        lines = [start, *self.column_lines("first_column", "column_end")]
        if self.params.peeled:
            vector, unit = self.params.vectorize_factor, self._end_length
            lines += [
                f"row_start = {self.per_result(f'({self.result_offset(self.problem.operands[0])})')}",
                f"middle_start = (row_start + {unit - 1}) // {unit} * {unit}",
                "head = middle_start - row_start",
                f"middle = (end - head) // {vector} * {vector}",
            ]
            for part in ("streamed", "shared") if self.params.shared_tiles else ("streamed",):
                lines.append(
                    f"{part}_middle = tl.minimum(middle, {part}_end + {vector - 1}) // {vector} * {vector}"
                )
        return lines

    def vector_lines(self, tile: str) -> list[str]:
        """As `result_lines`, but the masks and offsets that follow are of each vector's first element."""
        vector, (_, width) = self.params.vectorize_factor, self.shape
        firsts, lines = f"tl.arange(0, {width // vector}) * {vector}", self.result_lines(tile)
        if self.inner:
            return [*lines, f"lane = split * {width} + {firsts}"]
        return [lines[0], *self.column_lines("first_column", "column_end", firsts)]

    def spread_over_vectors(self, operand: Operand) -> str:
        """Its offsets, after `vector_lines`."""
        height, width = self.shape
        return (
            f"tl.broadcast_to({self.offset_name(operand)}, {(height, width // self.params.vectorize_factor)})"
        )

    def column_lines(self, first: str, end: str, lanes: str | None = None) -> list[str]:
        return [
            f"column = {first} + {lanes or f'tl.arange(0, {self.geometry.keep_tile})'}",
            f"keep = {'column % keep_size' if self.folded else 'column'}",
            f"in_range = column < {end}",
        ]

    def count_lines(self) -> list[str]:
        """`taken` is the number of elements that each lane of a tile has met in a pass."""
        if self.params.peeled:
            return ["taken = tl.maximum(middle - lane[None, :] + span - 1, 0) // span"]
        return [*self.mask_lines("full_steps", "end"), "taken = full_steps + mask.to(tl.int32)"]

    def ends_lines(self, operands: list[Operand]) -> list[str]:
        """As `mask_lines` and `offset_lines`, for what comes before and after a peeled row's middle."""
        self._tile_shape, length = self.ends_shape, self._end_length
        return [
            f"nth = tl.arange(0, {2 * length})[None, :]",
            f"position = tl.where(nth < {length}, nth, head + middle + nth - {length})",
            f"mask = (position < tl.where(nth < {length}, head, end)) & in_range[:, None] & (split == 0)",
            *self._offset_lines(operands, "position"),
        ]

    def is_coarse(self, operand: Operand) -> bool:
        """Whether a whole vector shares one of this input's values, as in a contiguous group norm.

        In an outer tile it counts only if a whole row does.
        """
        vector = self.params.vectorize_factor
        along = self._terms(operand.strides, reduced=True)
        plain = not (operand.virtual or operand.table or self.params.peeled)
        if not self.inner:
            return plain and not self._terms(operand.strides, reduced=False)
        return vector > 1 and plain and all(term.inside % vector == 0 for term in along)

    def mask_lines(self, step: str, end: str, coarse: bool = False) -> list[str]:
        """With `coarse`, for only the first element of each vector."""
        vector, length = self.params.vectorize_factor, self.geometry.reduce_tile
        if coarse and not self.inner:
            return [f"position_coarse = lane + {step} * span", f"mask_coarse = position_coarse < {end}"]
        lane = f"split * {length} + tl.arange(0, {length // vector}) * {vector}" if coarse else "lane"
        tag, self._tile_shape = "_coarse" * coarse, self.shape
        if self.params.peeled:
            end = end.replace("end", "middle")
        lines = [f"position{tag} = {self.per_position(f'({lane} + {step} * span)')}"]
        if self.folded:
            lines.append(f"{self._bounded} = position * columns + column[None, :]")
        within = f"({self._bounded}{tag} < {end})"
        if self.params.staged:  # only a row's last step needs its mask, and the others' would cost time
            within = f"({within} | ({step} < {self.geometry.steps - 1}))"
        return [*lines, f"mask{tag} = {within} & {self.per_result('in_range')}"]

    def offset_lines(self, operands: list[Operand], coarse: bool = False, vectors: bool = True) -> list[str]:
        """Follows `mask_lines`. Without `vectors`, it follows `vector_lines` too."""
        if self.folded:
            return []
        if not self.params.peeled:
            return self._offset_lines(operands, f"position{'_coarse' * coarse}", coarse, vectors)
        main, vector = self.problem.operands[0], self.params.vectorize_factor
        starts = {self.offset_name(main): "middle_start"}
        for operand in filter(self.problem.is_peeled_alike, operands):
            # The division is exact. It only shows the compiler that the middle is aligned.
            row = self.per_result(f"({self.result_offset(operand)})")
            starts.setdefault(self.offset_name(operand), f"({row} + head) // {vector} * {vector}")
        others = [operand for operand in operands if self.offset_name(operand) not in starts]
        aligned = [f"{name} = {start} + position" for name, start in starts.items()]
        return [*aligned, *self._offset_lines(others, "(head + position)")]

    def _offset_lines(
        self, operands: list[Operand], position: str, coarse: bool = False, vectors: bool = True
    ) -> list[str]:
        lines = {}
        for operand in operands:
            kept = self._offset(operand, self.per_result("keep"), reduced=False)
            if reduced := self._offset(operand, position, reduced=True, vectors=vectors and not coarse):
                lines[self.offset_name(operand) + "_coarse" * coarse] = (
                    f"{reduced} + {kept}" if kept else reduced
                )
        return [f"{name} = {offset}" for name, offset in lines.items()]

    @property
    def _bounded(self) -> str:
        return self.offset_name(self.problem.operands[0]) if self.folded else "position"

    @staticmethod
    def _factor(layout: int, term: Term) -> str:
        return f"{'jump' if term.inside > 1 else 'stride'}{layout}_{term.axis}"

    def _offset(self, operand: Operand, index: str, reduced: bool, vectors: bool = True) -> str:
        """The part that comes from the axes of one kind."""
        layout, parts = self.layouts.index(operand.strides), []
        for term in reversed(self._terms(operand.strides, reduced)):
            if term.inside == 1:
                count = index
            elif self.wide or not reduced:
                count = f"{index} // inside{term.axis}"
            else:
                alike = self._along_vector(term.inside, self.inner and vectors).divisor
                count = f"quotient({index}, magic{term.axis}, shift{term.axis}, {alike})"
            parts.append(count if term.jump == 1 else f"{count} * {self._factor(layout, term)}")
        return " + ".join(parts)
