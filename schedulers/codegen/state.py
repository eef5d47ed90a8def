"""The running state of the reductions in one stage: its names, and how two states merge."""

from schedulers.codegen.writer import Writer, as_tuple
from schedulers.ir.value import Value


class StageState:
    def __init__(self, index: int, reductions: list[Value], numbers: dict[Value, int], acc: str) -> None:
        self.index, self.reductions, self.acc = index, reductions, acc
        self.parts = {
            node: {part: f"{part}{numbers[node]}" for part in node.detail.reducer.state}
            for node in reductions
        }
        self.names = [name for parts in self.parts.values() for name in parts.values()]
        self.roots = [argument for node in reductions for argument in node.args]
        self.indices = [self.parts[n][n.detail.reducer.index] for n in reductions if n.detail.reducer.index]
        identities = (identity for node in reductions for identity in node.detail.reducer.identity)
        last_index = str(2 ** (int(acc[-2:]) - 1) - 1)
        self.identities = [
            last_index if name in self.indices else literal(identity)
            for name, identity in zip(self.names, identities, strict=True)
        ]
        self.counters = [
            self.parts[n][n.detail.reducer.counter] for n in reductions if n.detail.reducer.counter
        ]
        self.merge = f"merge{index}"

    def spelled(self, suffix: str = "") -> str:
        """The names as a tuple, with no brackets."""
        return as_tuple([name + suffix for name in self.names])

    def dtype(self, name: str) -> str:
        """An index is as wide as a value, so that both fit the same slots."""
        return self.acc.replace("float", "int") if name in self.indices else self.acc

    def as_float(self, name: str) -> str:
        return f"{name}.to({self.acc}, bitcast=True)" if name in self.indices else name

    def from_float(self, name: str, source: str) -> str:
        return f"{source}.to({self.dtype(name)}, bitcast=True)" if name in self.indices else source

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

    def update(self, write: Writer, node: Value, arguments: list[str], seen: str) -> None:
        parts = {part: f"{name}_lanes" for part, name in self.parts[node].items()}
        given = {"value": arguments[0], "number": arguments[-1], "seen": seen, "acc": self.acc}
        write(*(line.format(**parts, **given) for line in node.detail.reducer.update))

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


def literal(number: float) -> str:
    text = repr(number)
    return text if text[-1].isdigit() else f'float("{text}")'
