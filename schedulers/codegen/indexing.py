"""Where a tile lies in memory: the sizes that a kernel takes, and its offsets and masks as source."""

from math import gcd
from typing import NamedTuple

from heuristics import Operand
from heuristics.geometry import Geometry

INT32_LIMIT = 2**31


class Size(NamedTuple):
    value: int
    divisor: int = 1  # what the compiler is told divides it: wide loads need that proof


class Indexing:
    """Sizes are run-time arguments, so one kernel serves every problem with the same pattern of strides.

    Names in the source: `column` counts along the (folded) kept axes and `keep` is the result it belongs to;
    `position` counts along the (folded) reduced axes.
    """

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.problem, self.params = problem, params = geometry.problem, geometry.params
        self.inner = problem.fastest_dim
        self.folded = params.row_fold > 1
        self.reduce_axis = int(self.inner)
        self.shape = (geometry.keep_tile, geometry.reduce_tile)[:: 1 if self.inner else -1]
        # Operands with equal strides share their offsets.
        self.layouts = list(dict.fromkeys(operand.strides for operand in problem.operands))
        self.span = params.grid_splits * geometry.reduce_tile  # positions that the grid covers in a step
        self.sizes = self._sizes()

    def _sizes(self) -> dict[str, Size]:
        problem, params, geometry = self.problem, self.params, self.geometry

        def along_vector(value: int, applies: bool = True) -> Size:
            return Size(value, gcd(value, params.vectorize_factor) if applies else 1)

        # A folded row may be cut short, so there the bounds are offsets and not positions.
        end = problem.reduce_size * (problem.keep_size if self.folded else 1)
        step = self.span * (geometry.columns if self.folded else 1)
        sizes = {
            "keep_size": along_vector(problem.keep_size, not self.inner),
            "columns": along_vector(geometry.columns, not self.inner),
            "tiles": Size(geometry.tiles),
            "end": along_vector(end, self.inner or self.folded),
            "full_steps": Size(end // step),
            "streamed": Size(geometry.streamed_steps),
            "streamed_end": Size(min(end, geometry.streamed_steps * step)),
        }
        sizes["streamed_end"] = sizes["streamed_end"]._replace(divisor=sizes["end"].divisor)
        for axis, extent in enumerate(problem.extents):
            if problem.reduced[axis] in problem.reduced[:axis]:
                sizes[f"extent{axis}"] = along_vector(extent, axis == len(problem.extents) - 1)
        for layout, strides in enumerate(self.layouts):
            sizes |= {f"stride{layout}_{axis}": along_vector(s) for axis, s in enumerate(strides) if s > 1}
        return sizes

    def largest_index(self) -> int:
        """A bound on every offset that is used, and on everything that a mask compares."""
        problem, geometry = self.problem, self.geometry
        steps = geometry.steps + self.params.unroll_factor + self.params.held_tiles
        columns = (geometry.tiles + geometry.groups) * geometry.keep_tile
        positions = steps * self.span * (geometry.columns if self.folded else 1) + columns
        reach = (
            sum(s * n for s, n in zip(strides, problem.extents, strict=True)) for strides in self.layouts
        )
        return max(positions, *reach)

    def per_result(self, vector: str) -> str:
        """A value for each result, spread over the tile."""
        return f"{vector}[:, None]" if self.inner else f"{vector}[None, :]"

    def per_position(self, vector: str) -> str:
        return f"{vector}[None, :]" if self.inner else f"{vector}[:, None]"

    def offset_name(self, operand: Operand) -> str:
        return f"offset{self.layouts.index(operand.strides)}"

    def result_offset(self, operand: Operand) -> str:
        return self._offset(operand, "keep", reduced=False) or "keep * 0"

    def mask_lines(self, step: str, end: str) -> list[str]:
        lines = [f"position = {self.per_position(f'(lane + {step} * span)')}"]
        if self.folded:
            lines.append(f"{self._bounded} = position * columns + column[None, :]")
        return [*lines, f"mask = ({self._bounded} < {end}) & {self.per_result('in_range')}"]

    def offset_lines(self, operands: list[Operand]) -> list[str]:
        """Follows `mask_lines`."""
        if self.folded:
            return []
        lines = {}
        for operand in operands:
            kept = self._offset(operand, self.per_result("keep"), reduced=False)
            reduced = self._offset(operand, "position", reduced=True)
            lines[self.offset_name(operand)] = " + ".join(filter(None, (reduced, kept)))
        return [f"{name} = {offset}" for name, offset in lines.items()]

    @property
    def _bounded(self) -> str:
        return self.offset_name(self.problem.operands[0]) if self.folded else "position"

    def _offset(self, operand: Operand, index: str, reduced: bool) -> str:
        """Splits `index` over the axes of one kind, innermost first."""
        layout = self.layouts.index(operand.strides)
        axes = [axis for axis, kind in enumerate(self.problem.reduced) if kind == reduced]
        terms = []
        for axis in reversed(axes):
            coordinate = index if axis == axes[0] else f"{index} % extent{axis}"
            if stride := operand.strides[axis]:
                terms.append(coordinate if stride == 1 else f"{coordinate} * stride{layout}_{axis}")
            index = f"{index} // extent{axis}"
        return " + ".join(reversed(terms))
