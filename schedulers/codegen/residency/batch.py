"""Tiles that are loaded together and then used one by one: the code that every residence is made of."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from heuristics import Operand
from schedulers.codegen.addressing.tiles import Steps, Tile
from schedulers.codegen.maths.expressions import Typed
from schedulers.codegen.passes import Passes
from schedulers.ir.value import Value

LAST_USE = ', eviction_policy="evict_first"'
USED_AGAIN = ', eviction_policy="evict_last"'
HALVES = ("float16", "bfloat16")


class Fetch(NamedTuple):
    """A value that is loaded ahead of its use."""

    value: Value
    operand: Operand
    ahead: int
    """The tiles that are loaded before the first is used. The rest follow as registers come free."""


class Batch:
    """Each input's tiles are a tuple in the source, which lives in registers. `u` numbers the tile in use.

    These come from global memory. A subclass changes that with `locate`, `read`, `write` and `policy`.
    """

    def __init__(self, passes: Passes, name: str, steps: Steps, eviction: str = LAST_USE) -> None:
        """`eviction` is the policy for inputs of which no other tile reads the same elements."""
        self.passes, self.code, self.addressing = passes, passes.code, passes.addressing
        self.expressions = passes.expressions
        self.name, self.steps, self._eviction = name, steps, eviction

    def locate(self, number: str, operands: Sequence[Operand]) -> Tile:
        return self.addressing.locate(self.steps, number, operands)

    def read(self, fetch: Fetch, number: str, tile: Tile) -> str:
        return self.addressing.load(fetch.operand, tile, self.policy(fetch))

    def write(self, number: int, operand: Operand, source: str, tile: Tile) -> None:
        # An output must not push out of L2 what is about to be read again.
        policy = LAST_USE if 0 < number == self.passes.last and self.passes.traffic.reads_twice else ""
        self.code.do(f"tl.store({tile.address(operand)}, {source}, {tile.mask}{policy})")

    def policy(self, fetch: Fetch) -> str:
        return "" if self.is_broadcast(fetch.operand) else self._eviction

    def is_broadcast(self, operand: Operand) -> bool:
        """Whether other tiles read the same elements."""
        return operand not in self.addressing.problem.full_size or self.addressing.is_coarse(operand)

    def fetch(self, value: Value, operand: Operand | None = None, at_once: bool = False) -> Fetch:
        """From the operand that `value` reads, unless another is given."""
        operand, length = operand or self.passes.operands([value])[0], self.steps.length
        ahead = length if at_once else self.passes.traffic.in_flight(length)
        return Fetch(value, operand, min(length, self.passes.traffic.late_tiles) if operand.late else ahead)

    def loop(self, number: int, fetches: list[Fetch], count: str, stages: int = 1) -> None:
        """Takes `count` steps through pass `number`, a batch at a time. `step` is the first of each."""
        with self.code.loop("step", 0, count, self.steps.length, stages):
            self.load_first(fetches)
            self.start_loads(fetches)
            self.use(number, fetches)

    def start_loads(self, fetches: Sequence[Fetch]) -> None:
        if fetches and self.steps.length > 1 and self.passes.traffic.starts_together:
            self.code.do("start_loads(tiles < 0)")

    def use(self, number: int, fetches: list[Fetch]) -> None:
        """Takes the batch through pass `number`, after `load_first`."""
        with self.code.unrolled("u", self.steps.length):
            self.load_ahead(fetches)
            self.consume(number, self.work_out(number, {f.value: self.unpacked(f) for f in fetches}))

    def load_first(self, fetches: Sequence[Fetch]) -> None:
        for count in sorted({fetch.ahead for fetch in fetches if fetch.ahead}, reverse=True):
            together = [fetch for fetch in fetches if fetch.ahead == count]
            self.start_tuples(fetch.value for fetch in together)
            with self.code.unrolled("u", count):
                self._load("u", together)

    def load_ahead(self, fetches: Sequence[Fetch]) -> None:
        """The compiler moves no load above a store. So loads run ahead, into finished tiles' registers."""
        code, length = self.code, self.steps.length
        for count in sorted({fetch.ahead for fetch in fetches if fetch.ahead < length}):
            together = [fetch for fetch in fetches if fetch.ahead == count]
            # In the last pass a finished tile frees all its registers, so loads can gain on it.
            late = all(fetch.operand.late for fetch in together)
            freed = sum(self.addressing.problem.kept_itemsizes) if late else 0
            pace = 2 if sum(fetch.operand.itemsize for fetch in together) <= freed else 1
            bounds = f"{count} + {pace} * u", f"{count + pace} + {pace} * u"
            with code.unrolled("n", *bounds), code.when(f"n < {length}"):
                self._load("n", together)

    def work_out(self, number: int, given: Mapping[Value, Typed]) -> Tile:
        """Locates tile `u`, and works out what pass `number` needs of it."""
        passes, roots = self.passes, self.passes.roots[number]
        inline = passes.operands(v for v in passes.liveness.needed(roots, given) if v not in given)
        tile = self.locate("u", [*passes.outputs(number), *inline])
        self.expressions.work_out_tiled(roots, tile, given)
        return tile

    def consume(self, number: int, tile: Tile) -> None:
        """All that the pass does with tile `u` that has an effect."""
        for operand, value in self.passes.outputs(number).items():
            self.write(number, operand, self.expressions.for_storing(value, operand.dtype, tile), tile)
        self.accumulate(number, tile)

    def accumulate(self, number: int, tile: Tile) -> None:
        self.passes.accumulate(number, self.steps, tile)

    def tuple_of(self, value: Value) -> str:
        name = value.detail if value.op == "input" else f"_{self.expressions.variables[value]}"
        return f"{name}_{self.name}"

    def start_tuples(self, values: Iterable[Value]) -> None:
        for value in values:
            self.code.assign(self.tuple_of(value), "()")

    def unpacked(self, fetch: Fetch) -> Typed:
        """Tile `u` of a fetch, at the tile's full size."""
        source, dtype, addressing = f"{self.tuple_of(fetch.value)}[u]", fetch.operand.dtype, self.addressing
        if not addressing.is_coarse(fetch.operand):
            return self.widened(source, dtype)
        if addressing.inner:
            return Typed(f"repeat({source}, {addressing.vector})", dtype)
        return Typed(f"tl.broadcast_to({source}[:, None], {addressing.shape})", dtype)

    def is_packed(self, dtype: str) -> bool:
        """Whether a register holds two elements of a tile."""
        return dtype in HALVES and self.addressing.vector > 1

    def widened(self, source: str, dtype: str) -> Typed:
        # Triton turns a transposed tile while it is still narrow only if it can see the conversion.
        by_pairs = dtype == "bfloat16" and self.is_packed(dtype) and not self.addressing.problem.transposed
        return Typed(f"widen({source})", "float32") if by_pairs else Typed(source, dtype)

    def _load(self, number: str, fetches: list[Fetch]) -> None:
        coarse = [fetch for fetch in fetches if self.addressing.is_coarse(fetch.operand)]
        if fine := [fetch for fetch in fetches if fetch not in coarse]:
            indices = [index for fetch in fine if fetch.operand.table for index in fetch.value.args]
            virtual = self.passes.operands(self.passes.liveness.needed(indices))
            tile = self.locate(number, [*(fetch.operand for fetch in fine), *virtual])
            self.expressions.work_out_tiled(indices, tile, {})
            self._append(number, fine, tile)
        if coarse:
            tile = self.addressing.locate_coarse(self.steps, number, [fetch.operand for fetch in coarse])
            self._append(number, coarse, tile)

    def _append(self, number: str, fetches: list[Fetch], tile: Tile) -> None:
        # Triton tends to do the arithmetic in the layout of the last load, so transposed tiles load first.
        for fetch in sorted(fetches, key=lambda f: f.operand not in self.addressing.problem.transposed):
            value, operand, _ = fetch
            load = self.expressions.gathered(value, tile) if operand.table else self.read(fetch, number, tile)
            self.code.append(self.tuple_of(value), load)
