"""The plain way to address a tile, from which the others differ: its shape, its mask and its offsets."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from heuristics import Operand
from heuristics.device import WARP_SIZE
from heuristics.model.geometry import Geometry
from schedulers.codegen.addressing.grid import Grid
from schedulers.codegen.addressing.promises import with_promises
from schedulers.codegen.addressing.strides import Strides
from schedulers.codegen.kernel_ir import Builder
from schedulers.codegen.signature import Size

FEW_COLUMNS = 16  # pairs of so few lie in different banks of shared memory


class Steps(NamedTuple):
    """Some steps of a block, for which the source is unrolled."""

    length: int
    step: str
    """Source for the number of a step, with {} for its number among these."""
    part: str | None = None
    """They are masked at the end of this part, or with none at the end of the reduction."""

    def at(self, number: str) -> str:
        return self.step.format(number)


class Tile(NamedTuple):
    """A tile that has been located: the variables that hold its mask, and some operands' offsets."""

    shape: tuple[int, ...]
    mask: str
    offsets: Mapping[Operand, str]

    def spread(self, source: str) -> str:
        """Over the whole tile."""
        return f"tl.broadcast_to({source}, {self.shape})" if len(self.shape) > 1 else f"({source})"

    def address(self, operand: Operand) -> str:
        return f"{operand.name}_ptr + {self.spread(self.offsets[operand])}"


class Addressing:
    """`column` counts along the kept axes, `keep` is its result, and `in_range` masks both.

    `position` counts along the reduced axes, up to `end`. A *part* is a named range of a block's steps. The
    kernel gets the number of its steps under that name, and the position at which it ends as `<name>_end`.
    """

    counts_are_even = True
    """Whether the number of elements that a block meets follows from its place in the grid alone."""

    def __init__(self, code: Builder, geometry: Geometry, grid: Grid, vector: int) -> None:
        self.code, self.geometry, self.grid, self.vector = code, geometry, grid, vector
        self.problem, self.inner = geometry.problem, geometry.problem.fastest_dim
        self.strides = Strides(self.problem, grid, vector)
        self.reduce_axis = int(self.inner)
        self.shape = (geometry.keep_tile, geometry.reduce_tile)[:: 1 if self.inner else -1]
        self._parts: dict[str, range] = {}

    def add_part(self, name: str, first: int, count: int) -> None:
        self._parts[name] = range(first, first + count)

    def extents(self) -> dict[str, Size]:
        end, step = self._end_and_step()
        across = bool(self.problem.transposed) or not self.inner  # some vectors lie along the kept axes
        sizes = {
            "keep_size": self.strides.along_vector(self.problem.keep_size, across),
            "columns": self.strides.along_vector(self.geometry.columns, across),
            "tiles": Size(self.geometry.tiles),
            "end": end,
            "full_steps": Size(end.value // step),
        }
        for name, steps in self._parts.items():
            sizes[name] = Size(len(steps))
            sizes[f"{name}_end"] = Size(min(end.value, steps.stop * step), end.divisor)
        return sizes

    def layout_sizes(self) -> dict[str, Size]:
        if not (slab := self.problem.slab):
            return self.strides.sizes()
        length = self.strides.along_vector(slab.length, not self.inner or bool(self.problem.transposed))
        return {"slab": length, "period": Size(self.geometry.period)} | self.strides.sizes()

    def largest_index(self, more_steps: int, more_entrances: int) -> int:
        """A bound on offsets and on all that a mask compares, where a block may look so far past its end."""
        geometry = self.geometry
        tiles = geometry.tiles + more_entrances * geometry.groups
        columns = tiles * geometry.keep_tile + 2 * self.problem.group_size
        return max((geometry.steps + more_steps) * self._end_and_step()[1] + columns, self.strides.largest())

    def end_of(self, part: str | None) -> str:
        return f"{part}_end" if part else "end"

    def per_result(self, vector: str) -> str:
        """A value for each result, spread over the tile."""
        return f"{vector}[:, None]" if self.inner else f"{vector}[None, :]"

    def per_position(self, vector: str) -> str:
        return f"{vector}[None, :]" if self.inner else f"{vector}[:, None]"

    @property
    def column_lanes(self) -> int | None:
        """Threads that share a column once the tile is turned for merging its rows; None if it is not.

        Triton 3.6 merges rows that lie in several warps through shared memory, with a warp's vectors all in
        one bank. That takes microseconds for a wide tile. Its changes of layout have no such conflicts.
        """
        width, threads = self.shape[1], self.geometry.threads
        in_one_warp = threads == WARP_SIZE or width >= threads * self.vector
        few = self.vector == 1 or (self.vector == 2 and width <= FEW_COLUMNS)
        return None if in_one_warp or few else max(1, threads // width)

    def is_same_in_all_entrances(self, operand: Operand) -> bool:
        kept = (axis for axis, reduced in enumerate(self.problem.reduced) if not reduced)
        return not any(operand.strides[axis] for axis in kept if axis not in self.problem.unsummed_axes)

    def is_coarse(self, operand: Operand) -> bool:
        """Whether a whole vector shares one of this input's values, as in a contiguous group norm.

        In an outer tile it counts only if a whole row does, as a token's channels share its mask.
        """
        if operand.virtual or operand.table:
            return False
        along = self.strides.terms(operand.strides, reduced=self.inner)
        if not self.inner:
            uncrossed = self.problem.slab.length if self.problem.slab else self.geometry.keep_tile
            return all(term.inside > 1 and term.inside % uncrossed == 0 for term in along)
        return self.vector > 1 and all(term.inside % self.vector == 0 for term in along)

    def bound_columns(self, tile: str) -> None:
        """An output tile's columns run from `first_column` up to `column_end`, at the most."""
        width = self.geometry.keep_tile
        first, end = f"{tile} * {width}", "columns"
        if slab := self.problem.slab:
            number, part = (f"{tile} // period", f"{tile} % period")[:: 1 if slab.apart else -1]
            first, end = f"{number} * slab + {part} * {width}", f"({number} + 1) * slab"
        self.code.let(first_column=first, column_end=end)

    def locate_columns(self, first: str, end: str, lanes: str | None = None) -> None:
        code, at = self.code, self.code.names
        code.let(column=f"{first} + {lanes or f'tl.arange(0, {self.geometry.keep_tile})'}")
        code.let(keep=self._result_of(at.column))
        code.let(in_range=f"{at.column} < {end}")

    def locate_results(self, tile: str, lanes: str | None = None) -> None:
        """Of an output tile. This comes before any of its steps is located."""
        self.bound_columns(tile)
        self.locate_columns(self.code.names.first_column, self.code.names.column_end, lanes)

    def locate(self, steps: Steps, number: str, operands: Sequence[Operand]) -> Tile:
        """The tile of one of `steps`."""
        self._mask(self.code.names.lane, steps.at(number), steps.part)
        return self.offsets(self.shape, operands)

    def load(self, operand: Operand, tile: Tile, policy: str) -> str:
        """Source for the tile that was located last. `policy` is that of `tl.load`'s further arguments."""
        return f"tl.load({tile.address(operand)}, {tile.mask}{policy})"

    def locate_coarse(self, steps: Steps, number: str, operands: Sequence[Operand]) -> Tile:
        """As `locate`, with one element for each value of operands that are coarse."""
        code, at, step, part = self.code, self.code.names, steps.at(number), steps.part
        with code.scope("_coarse"):
            if self.inner:
                self._mask(self._vector_lanes(), step, part)
                return self.offsets(self._shape_in_vectors(), operands)
            code.let(position=f"{at.lane} + {step} * span")
            code.let(mask=f"{at.position} < {self.end_of(part)}")
            # The mask covers only rows, so a tile that starts past the last column must read that one's.
            column = f"tl.minimum({at.first_column}, keep_size - 1)"
            return self._tile(self.shape[:1], operands, self._offsets(operands, at.position, False, column))

    def locate_vector_results(self, tile: str) -> None:
        """As `locate_results`, for `locate_vectors`. It needs a scope of its own."""
        self.locate_results(tile, None if self.inner else self._vector_starts())
        if self.inner:
            self.code.let(lane=self._vector_lanes())

    def locate_vectors(self, step: str, operands: Sequence[Operand]) -> Tile:
        """As `locate`, for only the first element of each vector."""
        self._mask(self.code.names.lane, step, None)
        return self.offsets(self._shape_in_vectors(), operands)

    def count_elements(self) -> str:
        """Source for the number of elements that each lane of a tile meets in a pass."""
        self._mask(self.code.names.lane, "full_steps", None)
        return f"full_steps + {self.code.names.mask}.to(tl.int32)"

    def offsets(self, shape: tuple[int, ...], operands: Sequence[Operand]) -> Tile:
        """The tile at the `position` and `mask` of the current scope."""
        in_vectors = self.inner and shape == self.shape  # a smaller one has only a vector's first element
        return self._tile(shape, operands, self._offsets(operands, self.code.names.position, in_vectors))

    def _tile(self, shape: tuple[int, ...], operands: Sequence[Operand], offsets: Mapping[str, str]) -> Tile:
        if shape == self.shape:
            offsets = with_promises(offsets, self.geometry, self.strides)
        for name, source in offsets.items():
            self.code.let(**{name: source})
        at, name_of, tiled = self.code.names, self.strides.name, self.problem.tiled
        located = (o for o in operands if o in tiled and (name_of(o) in offsets or not o.table))
        return Tile(shape, at.mask, {o: at[name_of(o)] for o in located})

    def _offsets(
        self, operands: Sequence[Operand], position: str, in_vectors: bool = True, keep: str | None = None
    ) -> dict[str, str]:
        """With `keep`, the offsets are those of that one result, and not of all in the tile."""
        offsets, keep = {}, keep or self.per_result(self.code.names.keep)
        for operand in operands:
            reduced = self.strides.offset(operand, position, reduced=True, in_vectors=in_vectors)
            kept = self.strides.offset(operand, keep, reduced=False)
            if reduced:  # a table that only its index moves through has none
                offsets[self.strides.name(operand)] = f"{reduced} + {kept}" if kept else reduced
        return offsets

    def _mask(self, lane: str, step: str, part: str | None) -> None:
        code = self.code
        code.let(position=self.per_position(f"({lane} + {step} * span)"))
        code.let(mask=f"{self._within(step, self.end_of(part))} & {self.per_result(code.names.in_range)}")

    def _within(self, step: str, end: str) -> str:
        return f"({self.code.names.position} < {end})"

    def _end_and_step(self) -> tuple[Size, int]:
        """What `_within` compares with, and by how much a step brings that nearer."""
        # A transposed operand's vectors lie across the others'.
        along = self.inner or bool(self.problem.transposed)
        return self.strides.along_vector(self.problem.reduce_size, along), self.grid.span

    def _result_of(self, column: str) -> str:
        return column

    def _shape_in_vectors(self) -> tuple[int, int]:
        return self.shape[0], self.shape[1] // self.vector

    def _vector_starts(self) -> str:
        return f"tl.arange(0, {self.shape[1] // self.vector}) * {self.vector}"

    def _vector_lanes(self) -> str:
        return f"split * {self.shape[1]} + {self._vector_starts()}"
