"""A fusion with its axes and its tensors' layouts: all that a schedule is picked for."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from heuristics import Operand, Problem
from heuristics.problem.named_ops import index_operand
from heuristics.problem.operand import INDEX
from schedulers.ir import saving
from schedulers.ir.fusion import Fusion, summand
from schedulers.ir.graph import operand_of, walk
from schedulers.ir.liveness import Liveness
from schedulers.ir.migrating import depends_on_rules, migrated
from schedulers.ir.one_pass import in_fewer_passes
from schedulers.ir.types import Types
from schedulers.ir.value import Value, index_axes
from schedulers.planning.shape_rewrites import Resolver, broadcast_shapes
from schedulers.planning.tables import addressing, table_operands
from schedulers.planning.tensors import Layout

Axes = tuple[int, ...]
# Saved data that lacks this number follows the rules for types that `migrated` describes.
TYPE_RULES = 2


@dataclass(frozen=True)
class Subject:
    """The layouts have one rank, and the first is the main input's."""

    fusion: Fusion
    dims: Axes
    layouts: tuple[Layout, ...]
    second_dims: tuple[Axes, ...] = ()
    """The axes of `sum(axis_set=1)`, and so on. A lone set may be left for its outputs' shape to tell."""
    extents: Axes = ()
    """The whole shape, if the tensors do not show it: along some axis, all are only gathered from."""
    integers: tuple[tuple[str, int], ...] = ()
    """The values of integer scalars that are sizes of a region. With others, it may read out of bounds."""

    def to_data(self) -> dict[str, Any]:
        data = {"fusion": saving.to_data(self.fusion), "dims": self.dims, "layouts": self.layouts}
        data |= {"second_dims": self.second_dims} if self.second_dims else {}
        data |= {"extents": self.extents} if self.extents else {}
        data |= {"integers": self.integers} if self.integers else {}
        # A database knows a plan by this data, so it changes only where the rules make a difference.
        return data | {"type_rules": TYPE_RULES} if depends_on_rules(self.fusion, self.dtypes) else data

    @staticmethod
    def from_data(data: Any) -> "Subject":
        layouts = (Layout(name, dtype, tuple(n), tuple(s), a) for name, dtype, n, s, a in data["layouts"])
        second_dims = tuple(map(tuple, data.get("second_dims", ())))
        fusion, extents = saving.from_data(data["fusion"]), tuple(data.get("extents", ()))
        integers = tuple((name, value) for name, value in data.get("integers", ()))
        saved = Subject(fusion, tuple(data["dims"]), tuple(layouts), second_dims, extents, integers)
        if "type_rules" not in data:
            return replace(saved, fusion=migrated(saved.fusion, saved.dtypes))
        if data["type_rules"] != TYPE_RULES:
            raise ValueError(f"{saved.fusion.name} was saved by a later release, with other rules for types")
        return saved

    @property
    def dtypes(self) -> dict[str, str]:
        return {layout.name: layout.dtype for layout in self.layouts}

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """What the tensors broadcast to."""
        shapes = {layout.name: layout.shape for layout in self.layouts}
        shapes |= broadcast_shapes(self.fusion, shapes)
        shape = self.extents or tuple(map(max, zip(*shapes.values(), strict=True)))
        for name, own in shapes.items():
            if any(extent not in (1, full) for extent, full in zip(own, shape, strict=True)):
                raise ValueError(f"{name} has shape {own}, which does not broadcast to {shape}")
        return shape

    @cached_property
    def axis_sets(self) -> tuple[Axes, ...]:
        """`dims`, and then the axes of each set of second sums."""
        if self.second_dims or not self.fusion.summed:
            return (self.dims, *self.second_dims)
        shape = next(layout.shape for layout in self.layouts if layout.name in self.fusion.summed)
        return self.dims, tuple(axis for axis, extent in enumerate(shape) if extent == 1)

    @cached_property
    def resolver(self) -> Resolver:
        return Resolver({layout.name: layout.shape for layout in self.layouts}, self.shape, self.dims)

    @cached_property
    def spared_passes(self) -> int:
        """Those that other compilers take for the sums which we add up in a softmax's own pass."""
        return len(self._by_results(always=True).stages) - len(self._shorter.stages) if self._shorter else 0

    @cached_property
    def _shorter(self) -> Fusion | None:
        return in_fewer_passes(
            self._by_results(always=True), Types(self.fusion, self.dtypes), self.resolver.varies
        )

    @cached_property
    def _placed(self) -> Fusion:
        return self.resolver.resolve(self.fusion, self.dtypes)

    def _by_results(self, always: bool) -> Fusion:
        collapsed = [t.name for t in self.layouts if t.name in self._placed.summed and self._is_per_result(t)]
        return self.resolver.by_results(self._placed, self.axis_sets[1:], collapsed, always)

    @cached_property
    def resolved(self) -> Fusion:
        """The same maths, as the generator takes it."""
        return self._shorter or self._by_results(always=False)

    @cached_property
    def problem(self) -> Problem:
        fusion, operands = self.resolved, self._operands()
        problem = Problem.fused(self.shape, self.dims, operands, fusion.accumulators, op=fusion.name)
        types = Types(fusion, {operand.name: operand.dtype for operand in operands})
        body = Liveness(fusion, types, problem.tiled, problem.full_size).body()
        return replace(problem, body=replace(body, instructions=body.instructions + addressing(problem)))

    def _is_per_result(self, layout: Layout) -> bool:
        return all(layout.shape[axis] == 1 for axis in self.dims)

    def _early_outputs(self) -> list[str]:
        """Those that need no pass after the last reduction. One that overwrites an input must wait for it."""
        fusion, tiled = self.resolved, self.resolver.tiled(self.resolved.values)
        early = []
        for layout in self.layouts:
            if layout.name in fusion.summed:
                by_results = not any(summand(total) in tiled for total in fusion.summed[layout.name])
                early += [layout.name] if by_results and self._is_per_result(layout) else []
            elif layout.name in fusion.outputs and layout.name not in self.fusion.inputs:
                value = fusion.outputs[layout.name]
                early += [layout.name] if value in tiled and value.stage < len(fusion.stages) else []
        return early

    def _operands(self) -> list[Operand]:
        fusion, early = self.resolved, self._early_outputs()
        written_early = (fusion.outputs[name] for name in early if name not in fusion.summed)
        late = fusion.late - {operand_of(value) for value in walk(written_early)}
        operands, loads = [], dict[str, dict[str, list[Value]]]()
        for load in (value for value in fusion.values if value.op == "load"):
            loads.setdefault(load.detail.tensor, {}).setdefault(load.detail.operand, []).append(load)
        for layout in self.layouts:
            name, dtype, own, strides, alignment = layout
            spread = tuple(stride if extent > 1 else 0 for extent, stride in zip(own, strides, strict=True))
            if name in fusion.inputs or name in fusion.outputs:
                roles: dict[str, Any] = {"late": name in late, "early": name in early}
                roles["summed"] = name in fusion.summed
                roles["in_place"] = name in fusion.outputs and name in fusion.inputs
                operands.append(Operand(name, dtype, spread, alignment, name in fusion.outputs, **roles))
            for read, alike in loads.get(name, {}).items():
                operands += table_operands(layout, alike, self.shape, read in late, name in fusion.inputs)
        for name in fusion.inputs:
            if name.startswith(INDEX):
                operands.append(replace(index_operand(self.shape, index_axes(name) or self.dims), name=name))
        return operands
