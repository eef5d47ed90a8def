"""Pointwise nodes as source, either once for each result or once for each element of a tile."""

from collections.abc import Callable, Iterable

from heuristics import Operand
from schedulers.codegen.indexing import Indexing
from schedulers.codegen.state import StageState, literal
from schedulers.codegen.writer import Writer
from schedulers.ir.fusion import Fusion
from schedulers.ir.value import POINTWISE, Value, varying, walk


class Expressions:
    def __init__(self, fusion: Fusion, indexing: Indexing, write: Writer) -> None:
        problem = indexing.problem
        self.indexing, self.write = indexing, write
        self.acc = f"tl.{problem.accumulator_dtype}"
        self.operands = {operand.name: operand for operand in problem.operands}
        numbers = {value: number for number, value in enumerate(fusion.values)}
        self.states = [StageState(n, stage, numbers, self.acc) for n, stage in enumerate(fusion.stages)]
        parts = {node: list(parts.values()) for state in self.states for node, parts in state.parts.items()}
        self._names = {value: f"v{number}" for value, number in numbers.items()}
        self._names |= {
            v: parts[v.args[0]][v.detail] for v in numbers if v.op == "state" and v.args[0] in parts
        }
        # The values that vary along the reduction.
        self.tiled = varying(fusion.values, {operand.name for operand in problem.tiled})
        self._written: set[Value] = set()

    def forget(self) -> None:
        """For a scope with other results than those of the values written so far."""
        self._written.clear()

    def tiled_inputs(self, roots: Iterable[Value]) -> list[Operand]:
        needed = (v for v in walk(roots, through_reductions=False) if v in self.tiled and v.op == "input")
        return list(dict.fromkeys(self.operands[value.detail] for value in needed))

    def write_per_result(self, roots: Iterable[Value], stage: int) -> None:
        """What `roots` need that is known after `stage` stages, and constant along the reduction."""
        for value in walk(roots, through_reductions=False):
            known = value in self.tiled or value in self._written or value.op == "state"
            if value.stage <= stage and not known:
                self._written.add(value)
                self.write(f"{self.name(value)} = {self._per_result(value)}")

    def write_tiled(self, roots: Iterable[Value], loaded: Callable[[Operand], str]) -> None:
        """`loaded` gives the source for an input's tile."""
        for value in walk(roots, through_reductions=False):
            if value in self.tiled:
                if value.op == "input":
                    operand = self.operands[value.detail]
                    source = f"{loaded(operand)}.to({self._dtype(operand)})"
                else:
                    source = POINTWISE[value.op].format(*map(self.in_tile, value.args), acc=self.acc)
                self.write(f"{self.name(value)} = {source}")

    def name(self, value: Value) -> str:
        return self._names[value]

    def in_tile(self, value: Value) -> str:
        return self.name(value) if value in self.tiled else self.indexing.per_result(self.name(value))

    def _dtype(self, operand: Operand) -> str:
        return self.acc.replace("float", "int") if operand.virtual else self.acc

    def _per_result(self, value: Value) -> str:
        if value.op == "input":
            operand = self.operands[value.detail]
            offset = f"({self.indexing.result_offset(operand)})"
            source = offset if operand.virtual else f"tl.load({operand.name}_ptr + {offset}, in_range)"
            return f"{source}.to({self._dtype(operand)})"
        if value.op in POINTWISE:
            return POINTWISE[value.op].format(*map(self.name, value.args), acc=self.acc)
        number = literal(value.detail) if value.op == "constant" else f"{value.detail}_value"
        return f"tl.full(({self.indexing.geometry.keep_tile},), {number}, {self.acc})"
