"""Pointwise nodes as source, either once for each result or once for each element of a tile."""

from collections.abc import Iterable, Mapping

from heuristics import Operand
from schedulers.codegen.grouping import BY_GROUP
from schedulers.codegen.indexing import Indexing
from schedulers.codegen.numbers import converted, literal, triton_type
from schedulers.codegen.state import StageState
from schedulers.codegen.writer import Writer
from schedulers.ir.fusion import Fusion
from schedulers.ir.graph import operand_of, walk
from schedulers.ir.liveness import Liveness
from schedulers.ir.pointwise import POINTWISE, Kind
from schedulers.ir.rounding import ROUNDED
from schedulers.ir.types import FLOATS, WHOLE, Types, widened
from schedulers.ir.value import OVERFLOWS, Value, is_index, overflows


def is_checked(value: Value) -> bool:
    """Whether the kernel must test its index or its divisor."""
    if value.op in ("floordiv", "mod"):
        return value.args[1].op != "constant" or not value.args[1].detail
    return value.op == "load" and value.detail.checked


class Expressions:
    """Each value is a variable, of the type that `types.held` gives."""

    def __init__(
        self, fusion: Fusion, types: Types, indexing: Indexing, write: Writer, by_group: bool = False
    ) -> None:
        """`by_group` gives a result one element for each group of a tile, and not for each of its columns."""
        problem, suffix = indexing.problem, BY_GROUP * by_group
        self._keep, self._in_range = f"keep{suffix}", f"in_range{suffix}"
        self._length = indexing.geometry.tile_results if by_group else indexing.geometry.keep_tile
        self.types, self.indexing, self.write = types, indexing, write
        self.operands = {operand.name: operand for operand in problem.operands}
        self.liveness = Liveness(fusion, types, problem.tiled, problem.full_size)
        self.tiled = self.liveness.tiled
        numbers = {value: number for number, value in enumerate(fusion.values)}
        bits = 8 * problem.accumulator_itemsize
        self.states = [
            StageState(fusion.name, n, {node: numbers[node] for node in stage}, types, bits)
            for n, stage in enumerate(fusion.stages)
        ]
        parts = {node: list(parts.values()) for state in self.states for node, parts in state.parts.items()}
        self._names = {value: f"v{number}{suffix}" for value, number in numbers.items()}
        for value in numbers:
            if value.op == "state" and (node := value.args[0]) in parts:
                given = f"int{bits}" if is_index(value) else types.arguments[node][0]
                self._names[value] = converted(parts[node][value.detail] + suffix, given, types.held(value))
        self._written: set[Value] = set()

    def forget(self) -> None:
        """For a scope with other results than those of the values written so far."""
        self._written.clear()

    def operand(self, value: Value) -> Operand | None:
        """The one that `value` reads."""
        return self.operands.get(operand_of(value) or "")

    def name(self, value: Value, dtype: str | None = None) -> str:
        """Its variable, or that as a `dtype` in which arithmetic is done."""
        if dtype and self.types.stored[value] == WHOLE:  # which a float might round
            return self._filled(literal(value.detail, dtype), dtype)
        return converted(self._names[value], self.types.held(value), dtype or self.types.held(value))

    def in_tile(self, value: Value, dtype: str | None = None) -> str:
        source = self.name(value, dtype)
        return source if value in self.tiled else self.indexing.per_result(source)

    def for_storing(self, value: Value, dtype: str, in_tile: bool) -> str:
        wide = widened(dtype)
        return self.narrowed(value, self.in_tile(value, wide) if in_tile else self.name(value, wide), dtype)

    def narrowed(self, value: Value, source: str, dtype: str) -> str:
        """`source` holds `value` as `widened(dtype)`. A float8 that is infinite already does not saturate."""
        if dtype == self.types.stored[value] == "float8_e5m2" and (value.op != "cast" or overflows(value)):
            return f"narrow_with_infinities({source})"
        return converted(source, widened(dtype), dtype)

    def write_per_result(self, roots: Iterable[Value], stage: int) -> None:
        """What `roots` need that is known after `stage` stages, and constant along the reduction."""
        for value in walk(roots, through_reductions=False):
            known = value in self.tiled or value in self._written or value.op == "state"
            if value.stage <= stage and not known:
                self._written.add(value)
                self.write(f"{self.name(value)} = {self._per_result(value)}")

    def write_tiled(self, roots: Iterable[Value], given: Mapping[Value, tuple[str, str]]) -> None:
        """`given` has the source and the type of the values that are in registers already.

        The offsets of all other operands, and `mask`, must be defined.
        """
        for value in self.liveness.needed(roots, given):
            operand, held = self.operand(value), self.types.held(value)
            if value in given:
                source = converted(*given[value], held)
            elif operand and operand.virtual:
                source = f"{self.indexing.spread(self.indexing.offset_name(operand))}.to(tl.int64)"
            elif operand:
                source = converted(self.gathered(value), operand.dtype, held)
            else:
                source = self._computed(value)
            self.write(f"{self.name(value)} = {source}")

    def gathered(self, load: Value) -> str:
        """The source that reads a table. An index that is out of range is reported, and never followed."""
        operand, in_tile = self.operands[load.detail.operand], load in self.tiled
        place = (self.in_tile if in_tile else self.name)(load.args[0], "int64")
        mask, offset = "mask" if in_tile else self._in_range, self._offset(operand)
        if operand in self.indexing.problem.tiled:
            offset = self.indexing.offset_name(operand)
        elif in_tile:
            offset = self.indexing.per_result(offset)
        if is_checked(load):
            inside = f"{self.name(load)}_inside"
            self.write(f"{inside} = ({place} >= 0) & ({place} < {operand.name}_extent)")
            self.write(f"check_indices({inside} | ~{mask})")
            mask = f"{mask} & {inside}"
        offset += f" + {place}" + self.indexing.table_factor(operand)
        offset = self.indexing.spread(offset) if in_tile else f"({offset})"
        return f"tl.load({operand.name}_ptr + {offset}, {mask})"

    def _per_result(self, value: Value) -> str:
        held = self.types.held(value)
        if operand := self.operand(value):
            offset = self._offset(operand)
            if operand.virtual:
                return f"{offset}.to(tl.int64)"
            load = f"tl.load({operand.name}_ptr + {offset}, {self._in_range})"
            return converted(self.gathered(value) if operand.table else load, operand.dtype, held)
        if value.args:
            return self._computed(value)
        return self._filled(
            literal(value.detail, held) if value.op == "constant" else f"{value.detail}_value", held
        )

    def _offset(self, operand: Operand) -> str:
        return f"({self.indexing.result_offset(operand, self._keep)})"

    def _filled(self, number: str, dtype: str) -> str:
        return f"tl.full(({self._length},), {number}, {triton_type(dtype)})"

    def _computed(self, value: Value) -> str:
        taken, stored, held = self.types.arguments[value], self.types.stored[value], self.types.held(value)
        name = self.in_tile if value in self.tiled else self.name
        arguments = [name(arg, dtype) for arg, dtype in zip(value.args, taken, strict=True)]
        if value.op == "cast":
            source = converted(converted(arguments[0], held, stored), stored, held)
            if overflows(value):
                too_large = f"tl.abs({arguments[0]}) > {OVERFLOWS[stored][0]!r}"
                return f"tl.where({too_large}, {arguments[0]} * {arguments[1]}, {source})"
            return source
        if is_checked(value):
            mask = "mask" if value in self.tiled else self._in_range
            self.write(f"check_divisors(({arguments[1]} != 0) | ~{mask})")
        function = POINTWISE[value.op]
        template = function.triton if taken[-1] in FLOATS else function.on_integers or function.triton
        source = template.format(*arguments)
        if value.detail == ROUNDED:
            return f"rounded({source})"
        if held == "bool" and function.kind in (Kind.ORDER, Kind.NUMBER):
            return converted(source, taken[-1], held)
        if stored in ("uint8", "int8", "int16"):  # these wrap around, as in torch
            return converted(converted(f"({source})", held, stored), stored, held)
        return source
