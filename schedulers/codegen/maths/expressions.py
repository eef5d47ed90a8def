"""Pointwise nodes as source, either once for each result or once for each element of a tile."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from heuristics import Operand
from heuristics.model.resources import REGISTER_BYTES
from schedulers.codegen.addressing.promises import promised_in_table
from schedulers.codegen.addressing.tiles import Addressing, Tile
from schedulers.codegen.maths.dtypes import converted, literal, triton_type
from schedulers.codegen.maths.state import StageState
from schedulers.ir.fusion import Fusion
from schedulers.ir.graph import operand_of, walk
from schedulers.ir.liveness import Liveness
from schedulers.ir.places import ALWAYS, unguarded
from schedulers.ir.pointwise import POINTWISE, Kind
from schedulers.ir.rounding import ROUNDED
from schedulers.ir.types import FLOATS, WHOLE, Types, widened
from schedulers.ir.value import OVERFLOWS, Value, is_index, overflows


class Typed(NamedTuple):
    source: str
    dtype: str


def is_checked(value: Value) -> bool:
    """Whether the kernel must test its index or its divisor."""
    if value.op in ("floordiv", "mod"):
        return value.args[1].op != "constant" or not value.args[1].detail
    return value.op == "bounded" or (value.op == "load" and value.detail.checked)


class Expressions:
    """Each value is a variable, of the type that `types.held` gives."""

    def __init__(
        self, fusion: Fusion, types: Types, addressing: Addressing, length: int, suffix: str = ""
    ) -> None:
        """A value for each result has `length` elements. `suffix` ends its name, and its mask's."""
        problem, self._length = addressing.problem, length
        self.keep, self.in_range = f"keep{suffix}", f"in_range{suffix}"
        self.fusion, self.types, self.addressing, self.code = fusion, types, addressing, addressing.code
        self.operands = {operand.name: operand for operand in problem.operands}
        self.liveness = Liveness(fusion, types, problem.tiled, problem.full_size)
        self.tiled = self.liveness.tiled
        numbers = {value: number for number, value in enumerate(fusion.values)}
        self.variables = {value: f"v{number}{suffix}" for value, number in numbers.items()}
        bits = 8 * problem.accumulator_itemsize
        self.states = [
            StageState(self.code, fusion.name, n, {node: numbers[node] for node in stage}, types, bits)
            for n, stage in enumerate(fusion.stages)
        ]
        parts = {node: list(parts.values()) for state in self.states for node, parts in state.parts.items()}
        self._final: dict[Value, str] = {}
        for value in numbers:
            if value.op == "state" and (node := value.args[0]) in parts:
                given = f"int{bits}" if is_index(value) else types.arguments[node][0]
                self._final[value] = converted(parts[node][value.detail] + suffix, given, types.held(value))
        self._written: set[Value] = set()
        self._worked_out: set[Value] = set()
        """Those of the latest tile whose arguments are in variables too."""
        self._loaded: str | None = None
        """A large input's part of that tile."""

    def forget(self) -> None:
        """For when `keep` has other results than those of the values written so far."""
        self._written.clear()

    @contextmanager
    def anew(self) -> Iterator[None]:
        """For a scope that works out its own copy of each value."""
        outer, self._written = self._written, set()
        yield
        self._written = outer

    def operand(self, value: Value) -> Operand | None:
        """The one that `value` reads."""
        return self.operands.get(operand_of(value) or "")

    def name(self, value: Value, dtype: str | None = None) -> str:
        """Its variable, or that as a `dtype` in which arithmetic is done."""
        if dtype and self.types.stored[value] == WHOLE:  # which a float might round
            return self._filled(literal(value.detail, dtype), dtype)
        source = self._final.get(value) or self.code.names[self.variables[value]]
        return converted(source, self.types.held(value), dtype or self.types.held(value))

    def in_tile(self, value: Value, dtype: str | None = None) -> str:
        source = self.name(value, dtype)
        return source if value in self.tiled else self.addressing.per_result(source)

    def for_storing(self, value: Value, dtype: str, tile: Tile | None = None) -> str:
        """As a `dtype`. A value for each result is spread over the `tile`, if there is one."""
        is_rounding = (
            value.op == "cast" and value.detail == dtype and dtype in FLOATS and not overflows(value)
        )
        if is_rounding and value in self._worked_out and dtype != "float8_e5m2":
            value = value.args[0]  # the store rounds it
        if tile and value not in self.tiled:
            each = self.in_tile(value, widened(dtype))
            source = f"tl.where({tile.mask}, {each}, {each})"
        else:
            source = self.name(value, widened(dtype))
        return self._narrowed(value, source, dtype)

    def _narrowed(self, value: Value, source: str, dtype: str) -> str:
        if dtype == self.types.stored[value] == "float8_e5m2" and (value.op != "cast" or overflows(value)):
            return f"narrow_with_infinities({source})"  # one that is infinite already does not saturate
        return converted(source, widened(dtype), dtype)

    def work_out_per_result(self, roots: Iterable[Value], stage: int) -> None:
        """What `roots` need that is known after `stage` stages, and constant along the reduction."""
        for value in walk(roots, through_reductions=False):
            known = value in self.tiled or value in self._written or value.op == "state"
            if value.stage <= stage and not known:
                self._written.add(value)
                self.code.let(**{self.variables[value]: self._per_result(value)})

    def work_out_tiled(self, roots: Iterable[Value], tile: Tile, given: Mapping[Value, Typed]) -> None:
        """`given` are in registers already. The `tile` has the offsets of all other operands."""
        needed = self.liveness.needed(roots, given)
        self._worked_out = set(needed).difference(given)
        large = self.addressing.problem.full_size
        self._loaded = next(
            (converted(*given[v], "float32") for v in needed if v in given and self.operand(v) in large), None
        )
        for value in needed:
            operand, held = self.operand(value), self.types.held(value)
            if value in given:
                source = converted(*given[value], held)
            elif operand and operand.virtual:
                source = f"{tile.spread(tile.offsets[operand])}.to(tl.int64)"
            elif operand:
                source = converted(self.gathered(value, tile), operand.dtype, held)
            else:
                source = self._computed(value, tile)
            self.code.let(**{self.variables[value]: source})

    def gathered(self, load: Value, tile: Tile | None) -> str:
        """The source that reads a table. An index that is out of range is reported, and never followed."""
        operand, strides = self.operands[load.detail.operand], self.addressing.strides
        name, (indices, guards) = (
            self.in_tile if tile else self.name,
            zip(*map(unguarded, load.args), strict=True),
        )
        places = [name(index, "int32" if self.types.held(index) == "int32" else "int64") for index in indices]
        mask, offset = tile.mask if tile else self.in_range, self._offset(operand)
        if tile:
            offset = tile.offsets.get(operand) or self.addressing.per_result(offset)
        for guard in (guard for guard in dict.fromkeys(guards) if guard is not ALWAYS):
            mask = f"({mask} & {name(guard)})"
        if is_checked(load):
            inside = f"{self.variables[load]}_inside"
            tests = (f"({p} >= 0) & ({p} < {strides.table_extent(operand, n)})" for n, p in enumerate(places))
            self.code.let(**{inside: " & ".join(tests)})
            self.code.do(f"check_indices({self.code.names[inside]} | ~{mask})")
            mask = f"{mask} & {self.code.names[inside]}"
        offset += f" + {strides.in_table(operand, places)}"
        offset = tile.spread(offset) if tile else f"({offset})"
        if tile and tile.shape == self.addressing.shape:
            offset = promised_in_table(offset, self.addressing.geometry, operand)
        return f"tl.load({operand.name}_ptr + {offset}, {mask})"

    def _per_result(self, value: Value) -> str:
        held = self.types.held(value)
        if operand := self.operand(value):
            offset = self._offset(operand)
            if operand.virtual:
                return f"{offset}.to(tl.int64)"
            load = f"tl.load({operand.name}_ptr + {offset}, {self.in_range})"
            return converted(self.gathered(value, None) if operand.table else load, operand.dtype, held)
        if value.args:
            return self._computed(value, None)
        number = literal(value.detail, held) if value.op == "constant" else f"{value.detail}_value"
        return self._filled(number, held)

    def _offset(self, operand: Operand) -> str:
        return f"({self.addressing.strides.of_result(operand, self.keep)})"

    def _filled(self, number: str, dtype: str) -> str:
        return f"tl.full(({self._length},), {number}, {triton_type(dtype)})"

    def _in_32_bits(self, values: Sequence[Value], sources: list[str]) -> list[str]:
        """If they are an element's place and one number for its row, such as a target."""
        is_place = [operand is not None and operand.virtual for operand in map(self.operand, values)]
        if sorted(is_place) != [False, True] or values[is_place.index(False)] in self.tiled:
            return sources
        place, number = (sources[is_place.index(wanted)] for wanted in (True, False))
        place, number = f"{place}.to(tl.int32)", f"tl.where(({number} >> 31) == 0, {number}, -1).to(tl.int32)"
        if not self.addressing.inner:
            return [place, number]
        # The difference is then the same for a whole vector, and each element compares it with a constant.
        within = f"(tl.arange(0, {place}.shape[1]) % {self.addressing.vector})[None, :]"
        return [f"{number} - ({place} - {within})", within]

    def _are_packed_bytes(self, values: Sequence[Value], tile: Tile) -> bool:
        """Whether all are int8, and one is loaded four to a register."""
        in_words = self.addressing.vector >= REGISTER_BYTES and tile.shape == self.addressing.shape
        loaded = any(value in self.tiled and self.operand(value) for value in values)
        return in_words and loaded and all(self.types.stored[value] == "int8" for value in values)

    def _is_row_variable(self, value: Value) -> bool:
        return value not in self.tiled and value.op != "constant"

    def _computed(self, value: Value, tile: Tile | None) -> str:
        taken, stored, held = self.types.arguments[value], self.types.stored[value], self.types.held(value)
        name = self.in_tile if tile else self.name
        arguments = [name(arg, dtype) for arg, dtype in zip(value.args, taken, strict=True)]
        if value.op == "cast":
            source = converted(converted(arguments[0], held, stored), stored, held)
            if stored == "bfloat16" and tile and self.addressing.vector > 1:
                # In pairs. The GPU rounds one number alone at a quarter of the rate.
                return f"widen(narrow({arguments[0]}, tl.bfloat16))"
            if overflows(value):
                too_large = f"tl.abs({arguments[0]}) > {OVERFLOWS[stored][0]!r}"
                return f"tl.where({too_large}, {arguments[0]} * {arguments[1]}, {source})"
            return source
        if value.op in ("eq", "ne") and tile and taken[0] == "int64" and not self.addressing.grid.wide:
            arguments = self._in_32_bits(value.args, arguments)
        if value.op == "eq" and tile and self._are_packed_bytes(value.args, tile):
            return "same_bytes({}, {})".format(*arguments)
        if value.op == "random" and tile and self._loaded:
            arguments[1] = f"laid_out_like({arguments[1]}, {self._loaded})"
        if value.op == "view":
            given = self.types.stored[value.args[0]]
            bits = self._narrowed(value.args[0], arguments[0], given)
            return converted(f"{bits}.to({triton_type(stored)}, bitcast=True)", stored, held)
        if is_checked(value):
            test = (
                "check_indices(({0} >= 0) & ({0} < {1})"
                if value.op == "bounded"
                else "check_divisors(({1} != 0)"
            )
            self.code.do(f"{test.format(*arguments)} | ~{tile.mask if tile else self.in_range})")
        function = POINTWISE[value.op]
        template = function.triton if taken[-1] in FLOATS else function.on_integers or function.triton
        source = template.format(*arguments)
        if value.op == "div" and tile and held == "float32" and self._is_row_variable(value.args[1]):
            source = "divided({}, {})".format(*arguments)
        if value.detail == ROUNDED:
            return f"rounded({source})"
        if held == "bool" and function.kind in (Kind.ORDER, Kind.NUMBER):
            return converted(source, taken[-1], held)
        if stored in ("uint8", "int8", "int16"):  # these wrap around, as in torch
            return converted(converted(f"({source})", held, stored), stored, held)
        return source
