"""The running state of the reductions in one stage: its names, and how two states merge."""

from schedulers.codegen.numbers import literal
from schedulers.codegen.writer import Writer, as_tuple
from schedulers.ir.reducers import EXPONENTIALS
from schedulers.ir.types import Types
from schedulers.ir.value import Value


class StageState:
    """Between blocks, every part of the state goes in a slot: a float of `slot_bits` bits."""

    def __init__(
        self, kernel: str, index: int, reductions: dict[Value, int], types: Types, slot_bits: int
    ) -> None:
        """`reductions` have their numbers, which make their names."""
        self.index, self.reductions = index, list(reductions)
        self.parts = {
            node: {part: f"{part}{number}" for part in node.detail.reducer.state}
            for node, number in reductions.items()
        }
        self._slot_bits, self._dtypes, self.identities = slot_bits, {}, []
        for node, parts in self.parts.items():
            for (part, name), identity in zip(parts.items(), node.detail.reducer.identity, strict=True):
                is_index = part == node.detail.reducer.index
                self._dtypes[name] = f"int{slot_bits}" if is_index else types.arguments[node][0]
                self.identities.append(literal(identity, self._dtypes[name]))
        self.names = list(self._dtypes)
        self.counters = [
            self.parts[n][n.detail.reducer.counter] for n in reductions if n.detail.reducer.counter
        ]
        self.merge = f"{kernel}_merge{index}"

    @property
    def gains_by_vector(self) -> bool:
        reducers = [node.detail.reducer for node in self.reductions]
        return EXPONENTIALS in reducers and all(reducer.by_vector for reducer in reducers)

    def spelled(self, suffix: str = "") -> str:
        """The names as a tuple, with no brackets."""
        return as_tuple([name + suffix for name in self.names])

    def dtype(self, name: str) -> str:
        return f"tl.{self._dtypes[name]}"

    def as_slot(self, name: str) -> str:
        bits = self._slot_bits
        if self._dtypes[name].startswith("int"):
            return f"{name}.to(tl.int{bits}).to(tl.float{bits}, bitcast=True)"
        return name if self._dtypes[name] == f"float{bits}" else f"{name}.to(tl.float{bits})"

    def from_slot(self, name: str, source: str) -> str:
        if self._dtypes[name].startswith("int"):
            source = f"{source}.to(tl.int{self._slot_bits}, bitcast=True)"
        return (
            source
            if self._dtypes[name].endswith(str(self._slot_bits))
            else f"{source}.to({self.dtype(name)})"
        )

    def define_merge(self, write: Writer) -> None:
        write("", "", "@device_function")
        arguments = ", ".join(f"{name}_{side}" for side in "ab" for name in self.names)
        with write.block(f"def {self.merge}({arguments})"):
            for node, parts in self.parts.items():
                sides = {f"{part}_{side}": f"{name}_{side}" for part, name in parts.items() for side in "ab"}
                write(*(line.format(**parts, **sides) for line in node.detail.reducer.merge))
            write(f"return {self.spelled()}")

    def start(self, write: Writer, shape: tuple[int, ...], suffix: str) -> None:
        for name, identity in zip(self.names, self.identities, strict=True):
            write(f"{name}{suffix} = tl.full({shape}, {identity}, {self.dtype(name)})")

    def update(
        self, write: Writer, node: Value, arguments: list[str], seen: str, suffix: str, vector: int = 1
    ) -> None:
        """With a `vector`, each lane takes that many values."""
        parts = {part: name + suffix for part, name in self.parts[node].items()}
        acc = self.dtype(next(iter(self.parts[node].values())))
        given = {"value": arguments[0], "seen": seen, "acc": acc, "vector": vector}
        given["number"] = f"{arguments[-1]}.to(tl.int{self._slot_bits})"
        lines = node.detail.reducer.by_vector if vector > 1 else node.detail.reducer.update
        write(*(line.format(**parts, **given) for line in lines))

    def absorb(self, write: Writer, suffix: str, other: str) -> None:
        both = ", ".join(name + side for side in (suffix, other) for name in self.names)
        write(f"{self.spelled(suffix)} = {self.merge}({both})")

    def reduce(self, write: Writer, suffix: str, axis: int, into: str = "") -> None:
        write(f"{self.spelled(into)} = reduce_lanes(({self.spelled(suffix)}), {axis}, {self.merge})")

    def reduce_rows(self, write: Writer, suffix: str, lanes: int) -> None:
        """As `reduce` along axis 0, with `lanes` threads to a column. See `Indexing.column_lanes`."""
        write(*(f"{name}_upper, {name}_lower = halves({name}{suffix}, {lanes})" for name in self.names))
        self.absorb(write, "_upper", "_lower")
        self.reduce(write, "_upper", axis=0, into="_upper")
        self.reduce(write, "_upper", axis=1)
