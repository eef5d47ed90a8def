"""The type of each value, which follows from the types of a fusion's tensors."""

from collections.abc import Mapping, Sequence

from heuristics.problem.operand import ANY_ITEMSIZE, FLOAT8_ITEMSIZE, INDEX, INTEGER_ITEMSIZE, ITEMSIZE
from schedulers.ir.fusion import Fusion
from schedulers.ir.graph import operand_of, rebuilt, walk
from schedulers.ir.pointwise import POINTWISE, Kind
from schedulers.ir.value import Value, is_index

FLOATS = frozenset({*ITEMSIZE, *FLOAT8_ITEMSIZE})
# A whole Python number. It takes the type of what it meets.
WHOLE = "whole"


def widened(dtype: str) -> str:
    """The type in which arithmetic is done on one that is stored so."""
    if dtype in ("float64", "int64", "bool"):
        return dtype
    return "float32" if dtype in FLOATS else "int32"


def promoted(value: Value) -> tuple[Value, ...]:
    """The arguments that bear on a value's type: not a condition, an index or a seed."""
    if value.op in ("cast", "gather", "reduce"):
        return value.args[:1]
    return value.args[1:] if value.op == "where" else () if value.op in ("load", "random") else value.args


class Types:
    """`stored[value]` holds a value exactly. `held(value)` is the type of its variable in the kernel."""

    def __init__(self, fusion: Fusion | None, tensors: Mapping[str, str]) -> None:
        """`tensors` has the type of each input, and of any outputs."""
        values = fusion.values if fusion else []
        casts = [value.detail for value in values if value.op in ("cast", "view")]
        self.real = "float64" if "float64" in (*tensors.values(), *casts) else "float32"
        """The widest float. Scalars and constants have it, until they meet a tensor's value."""
        self.stored: dict[Value, str] = {}
        self.arguments: dict[Value, tuple[str, ...]] = {}
        """The types to which a value's arguments are converted."""
        self.numbers: set[Value] = set()
        """What is made of scalars and constants alone. As in torch, these widen no float that they meet."""
        self._tensors = tensors
        for value in values:
            self._add(value)

    def of(self, value: Value) -> str:
        """As `stored`, also for a value that a rewrite has made since."""
        for each in walk([value], leaves=self.stored):
            if each not in self.stored:
                self._add(each)
        return self.stored[value]

    def held(self, value: Value) -> str:
        dtype = self.stored.get(value) or self.of(value)
        return self.real if dtype == WHOLE else widened(dtype)

    def counts_as_float(self, value: Value) -> bool:
        return self.held(value) in FLOATS

    def _add(self, value: Value) -> None:
        if name := operand_of(value):
            name = value.detail.tensor if value.op == "load" and name not in self._tensors else name
            self.stored[value] = "int64" if name.startswith(INDEX) else self._tensors[name]
            self.arguments[value] = tuple(self._index(arg) for arg in value.args)
            return
        self.stored[value], self.arguments[value] = self._infer(value)
        has_own_type = value.op in ("random", "view") or (value.op == "cast" and value.detail != "int64")
        if not has_own_type and self.numbers.issuperset(promoted(value)):
            self.numbers.add(value)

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
                return value.detail, (widened(value.detail),) * len(given)
            case "view":
                sizes = {ANY_ITEMSIZE.get(given[0]), ANY_ITEMSIZE[value.detail]}
                if len(sizes) > 1 or "bool" in (given[0], value.detail):
                    raise ValueError(f"the bits of {given[0]} cannot be viewed as {value.detail}")
                return value.detail, (widened(given[0]),)
            case "gather":
                return given[0], (self.held(value.args[0]), self._index(value.args[1]))
            case "roll":
                return given[0], (self.held(value.args[0]),)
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
        if value.detail.axis_set and rule != "as int64" and not self.counts_as_float(taken):
            raise ValueError(f"a maximum over a second set of axes takes floats, not {self.stored[taken]}")
        if value.detail.reducer.inputs > 1:
            return self.held(taken), tuple(map(self.held, value.args))
        if self.counts_as_float(taken) or rule == "as floats":
            return self._float([taken]), (self._float([taken]),)
        if rule == "as int64":
            return "int64", ("int64",)
        # State goes through memory between blocks, in words of 4 or 8 bytes.
        return self.stored[taken], ("int64" if self.stored[taken] == "int64" else "int32",)

    def _pointwise(self, value: Value) -> tuple[str, tuple[str, ...]]:
        kind, count = POINTWISE[value.op].kind, len(value.args)
        if kind is Kind.RANDOM:
            return "float32", tuple(map(self._index, value.args))
        if kind is Kind.KEY:
            if self.held(value.args[0]) != "float32":
                raise ValueError(f"topk takes floats of up to 32 bits, not {self.stored[value.args[0]]}")
            return "int64", ("float32", "int64")
        if kind is Kind.KEYED:
            return "float32", ("int64",)
        if kind in (Kind.REAL, Kind.TEST):
            real = self._float(value.args)
            return real if kind is Kind.REAL else "bool", (real,) * count
        common = self._common(promoted(value))
        if kind is Kind.CHOICE:
            common = "int64" if all(self.stored[arg] == WHOLE for arg in promoted(value)) else common
            return common, ("bool", *[widened(common)] * 2)
        if kind is Kind.BITS and common in FLOATS:
            common = "bool"
        if common == "bool" and value.op == "add":
            raise ValueError(
                "+ of two bools or comparisons is their logical or in torch, and not a count: "
                'write a | b for that, or a.to("int64") + b to count them'
            )
        if common == "bool" and value.op in ("maximum", "minimum", "mul"):
            return common, ("int32",) * count
        if kind in (Kind.NUMBER, Kind.INTEGER) and common == "bool":
            common = "int64"
        if kind is Kind.INTEGER and common in FLOATS:
            raise ValueError(f"{value.op} takes integers: for floats, divide and use floor()")
        if kind is Kind.COMPARISON:  # Triton's bools are signed
            return "bool", ("int32" if common == "bool" else widened(common),) * count
        return common, (widened(common),) * count

    def _float(self, args: Sequence[Value]) -> str:
        """The type in which they are worked out as floats."""
        if self.numbers.issuperset(args):
            return self.real
        wide = any(self.stored[arg] == "float64" and arg not in self.numbers for arg in args)
        return "float64" if wide else "float32"

    def _common(self, args: Sequence[Value]) -> str:
        """As torch promotes them, except that no float is narrower than fp32."""
        given = {arg: self.stored[arg] for arg in args}
        kinds = set(given.values())
        if not kinds.isdisjoint(FLOATS) or kinds == {WHOLE}:
            return self._float(args)
        integers = kinds & INTEGER_ITEMSIZE.keys()
        if not integers:
            return "int64" if WHOLE in kinds else "bool"
        if any(dtype == WHOLE and not -(2**31) <= arg.detail < 2**31 for arg, dtype in given.items()):
            return "int64"
        if integers == {"int8", "uint8"}:
            return "int16"
        return max(integers, key=INTEGER_ITEMSIZE.__getitem__)


def in_float64(outputs: Mapping[str, Value], types: Types) -> dict[str, Value]:
    """With all arithmetic on floats done in fp64."""

    def change(value: Value) -> Value | None:
        if value.op in ("cast", "view", "key", "gather", "roll", "state"):
            return None
        types.of(value)
        narrow = [
            arg
            for arg, taken in zip(value.args, types.arguments[value], strict=False)
            if taken in FLOATS and arg not in types.numbers and "float32" in (taken, types.held(arg))
        ]
        args = tuple(arg.to("float64") if arg in narrow else arg for arg in value.args)
        return Value(value.op, args, value.detail)

    return rebuilt(outputs, change)
