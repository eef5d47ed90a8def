"""The running state of the reductions in one stage: its names, and how two states merge."""

from collections.abc import Mapping

from schedulers.codegen.kernel_ir import Builder, Function, as_tuple
from schedulers.codegen.maths.dtypes import literal
from schedulers.ir.reducers import Template
from schedulers.ir.types import Types
from schedulers.ir.value import Value


class StageState:
    """A kernel has several copies of it, whose variables differ by a suffix. The final one has none.

    Between blocks, every part of the state goes in a slot: a float of `slot_bits` bits.
    """

    def __init__(
        self,
        code: Builder,
        kernel: str,
        index: int,
        reductions: dict[Value, int],
        types: Types,
        slot_bits: int,
    ) -> None:
        """`reductions` have their numbers, which make their names."""
        self._code, self.index, self.reductions = code, index, list(reductions)
        self._merge, self._slot_bits = f"{kernel}_merge{index}", slot_bits
        self.parts = {
            node: {part: f"{part}{number}" for part in node.detail.reducer.state}
            for node, number in reductions.items()
        }
        self._dtypes, self.identities = dict[str, str](), dict[str, str]()
        for node, parts in self.parts.items():
            for (part, name), identity in zip(parts.items(), node.detail.reducer.identity, strict=True):
                is_index = part == node.detail.reducer.index
                self._dtypes[name] = f"int{slot_bits}" if is_index else types.arguments[node][0]
                self.identities[name] = literal(identity, self._dtypes[name])
        self.names = list(self._dtypes)
        self.counters = [
            self.parts[n][n.detail.reducer.counter] for n in reductions if n.detail.reducer.counter
        ]

    @property
    def gains_by_vector(self) -> bool:
        reducers = [node.detail.reducer for node in self.reductions]
        return any(reducer.rescales for reducer in reducers) and all(
            reducer.by_vector for reducer in reducers
        )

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
        as_wide = self._dtypes[name].endswith(str(self._slot_bits))
        return source if as_wide else f"{source}.to({self.dtype(name)})"

    def merge_function(self) -> Function:
        code = Builder()
        for node, parts in self.parts.items():
            sides = {f"{part}_{side}": f"{name}_{side}" for part, name in parts.items() for side in "ab"}
            _fill_in(code, node.detail.reducer.merge, parts | sides)
        return Function(self._merge, [self._copy("_a") + self._copy("_b")], code.body, returns=self.names)

    def start(self, shape: tuple[int, ...], suffix: str) -> None:
        for name, identity in self.identities.items():
            self._code.assign(name + suffix, f"tl.full({shape}, {identity}, {self.dtype(name)})")

    def update(
        self, node: Value, arguments: list[str], mask: str, seen: str, suffix: str, vector: int
    ) -> None:
        """Each lane has `seen` values so far, and takes `vector` more."""
        reducer, parts = node.detail.reducer, self.parts[node]
        fields = {part: name + suffix for part, name in parts.items()}
        fields |= {"value": arguments[0], "number": f"{arguments[-1]}.to(tl.int{self._slot_bits})"}
        fields |= {f"value{number}": source for number, source in enumerate(arguments)}
        fields |= {
            "mask": mask,
            "seen": seen,
            "acc": self.dtype(parts[reducer.state[0]]),
            "vector": str(vector),
        }
        _fill_in(self._code, reducer.by_vector if vector > 1 else reducer.update, fields)

    def absorb(self, suffix: str, other: str) -> None:
        both = ", ".join(self._copy(suffix) + self._copy(other))
        self._code.assign(self._copy(suffix), f"{self._merge}({both})")

    def reduce(self, suffix: str, axis: int, into: str = "") -> None:
        state = as_tuple(self._copy(suffix))
        self._code.assign(self._copy(into), f"reduce_lanes(({state}), {axis}, {self._merge})")

    def reduce_rows(self, suffix: str, lanes: int) -> None:
        """As `reduce` along axis 0, with `lanes` threads to a column. See `Addressing.column_lanes`."""
        for name in self.names:
            self._code.assign((f"{name}_upper", f"{name}_lower"), f"halves({name}{suffix}, {lanes})")
        self.absorb("_upper", "_lower")
        self.reduce("_upper", axis=0, into="_upper")
        self.reduce("_upper", axis=1)

    def _copy(self, suffix: str) -> list[str]:
        return [name + suffix for name in self.names]


def _fill_in(code: Builder, template: Template, given: Mapping[str, str]) -> None:
    """A target that is not `given` is a temporary of the current scope."""
    fields = dict(given)
    for targets, source in template:
        if parts := [given[target] for target in targets.split(", ") if target in given]:
            code.assign(parts if len(parts) > 1 else parts[0], source.format_map(fields))
        else:
            code.let(**{targets: source.format_map(fields)})
            fields[targets] = code.names[targets]
