"""The type of each value, which follows from the types of a fusion's tensors."""

from collections.abc import Iterable, Mapping

from heuristics.problem.operand import FLOAT8_ITEMSIZE, INDEX, INTEGER_ITEMSIZE, ITEMSIZE
from schedulers.ir.fusion import Fusion
from schedulers.ir.graph import operand_of
from schedulers.ir.pointwise import POINTWISE, Kind
from schedulers.ir.value import Value, is_index

FLOATS = frozenset({*ITEMSIZE, *FLOAT8_ITEMSIZE})
# A comparison of floats. It is a bool in the kernel, but counts as 1.0 or 0.0 unless it meets an integer.
FLAG = "flag"
# A whole Python number. It takes the type of what it meets, and is a float among its like.
WHOLE = "whole"


class Types:
    """`stored[value]` holds a value exactly. `held(value)` is the type of its variable in the kernel."""

    def __init__(self, fusion: Fusion, tensors: Mapping[str, str]) -> None:
        """`tensors` has the type of each input, and of any outputs."""
        casts = [value.detail for value in fusion.values if value.op == "cast"]
        self.real = "float64" if "float64" in (*tensors.values(), *casts) else "float32"
        self.stored: dict[Value, str] = {}
        self.arguments: dict[Value, tuple[str, ...]] = {}
        """The types to which a value's arguments are converted."""
        for value in fusion.values:
            if name := operand_of(value):
                self.stored[value] = "int64" if name.startswith(INDEX) else tensors[name]
                self.arguments[value] = tuple(self._index(arg) for arg in value.args)
            else:
                self.stored[value], self.arguments[value] = self._infer(value)

    def held(self, value: Value) -> str:
        return self.widened(self.stored[value])

    def widened(self, dtype: str) -> str:
        if dtype in FLOATS or dtype == WHOLE:
            return self.real
        return "bool" if dtype in (FLAG, "bool") else "int64" if dtype == "int64" else "int32"

    def counts_as_float(self, value: Value) -> bool:
        return self.stored[value] in FLOATS or self.stored[value] in (FLAG, WHOLE)

    def _infer(self, value: Value) -> tuple[str, tuple[str, ...]]:
        given = [self.stored[arg] for arg in value.args]
        match value.op:
            case "constant":
                return WHOLE if isinstance(value.detail, int) else self.real, ()
            case "scalar":
                return self.real, ()
            case "integer":
                return "int64", ()
            case "cast":
                return value.detail, (self.widened(value.detail),)
            case "gather":
                return given[0], (self.widened(given[0]), self._index(value.args[1]))
            case "roll":
                return given[0], (self.widened(given[0]),)
            case "reduce":
                return self._reduction(value)
            case "state":
                return "int64" if is_index(value) else given[0], ()
        return self._pointwise(value)

    def _index(self, value: Value) -> str:
        if self.stored[value] not in (*INTEGER_ITEMSIZE, WHOLE):
            raise ValueError(
                f'an index or a seed must be an integer, not {self.held(value)}: cast it with .to("int64")'
            )
        return "int64"

    def _reduction(self, value: Value) -> tuple[str, tuple[str, ...]]:
        taken, rule = value.args[0], value.detail.reducer.on_integers
        if self.counts_as_float(taken) or rule == "as floats":
            return self.real, (self.real,)
        if rule == "as int64":
            return "int64", ("int64",)
        # State goes through memory between blocks, in words of 4 or 8 bytes.
        return self.stored[taken], ("int64" if self.stored[taken] == "int64" else "int32",)

    def _pointwise(self, value: Value) -> tuple[str, tuple[str, ...]]:
        kind, count = POINTWISE[value.op].kind, len(value.args)
        if kind is Kind.RANDOM:
            return "float32", tuple(map(self._index, value.args))
        if kind in (Kind.REAL, Kind.TEST):
            return self.real if kind is Kind.REAL else "bool", (self.real,) * count
        if kind is Kind.CHOICE:
            common = self._common(value.args[1:])
            return common, ("bool", *[self.widened(common)] * 2)
        common = self._common(value.args)
        if kind is Kind.BITS and common in FLOATS:
            common = "bool"
        if kind in (Kind.NUMBER, Kind.INTEGER) and common == "bool":
            common = "int64"
        if kind is Kind.INTEGER and common in FLOATS:
            raise ValueError(f"{value.op} takes integers: for floats, divide and use floor()")
        if kind is Kind.COMPARISON:
            taken = "int32" if common == "bool" else self.widened(common)  # Triton's bools are signed
            return FLAG if common in FLOATS else "bool", (taken,) * count
        if common == "bool" and value.op in ("maximum", "minimum"):
            return common, ("int32",) * count
        return common, (self.widened(common),) * count

    def _common(self, args: Iterable[Value]) -> str:
        """As torch promotes them, except that all floats are worked out in one type."""
        given = {arg: self.stored[arg] for arg in args}
        kinds = set(given.values())
        if not kinds.isdisjoint(FLOATS) or kinds <= {FLAG, WHOLE}:
            return self.real
        integers = kinds & INTEGER_ITEMSIZE.keys()
        if not integers:
            return "int64" if WHOLE in kinds else "bool"
        if any(dtype == WHOLE and not -(2**31) <= arg.detail < 2**31 for arg, dtype in given.items()):
            return "int64"
        if integers == {"int8", "uint8"}:
            return "int16"
        return max(integers, key=INTEGER_ITEMSIZE.__getitem__)
