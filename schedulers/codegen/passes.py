"""One pass over a block's data: a loop over the streamed tiles, and the tiles held in registers."""

from collections.abc import Callable

from heuristics import Operand
from schedulers.codegen.expressions import Expressions
from schedulers.codegen.state import StageState
from schedulers.fusion import Value

LAST_USE = ', eviction_policy="evict_first"'


class Passes:
    def __init__(self, expressions: Expressions, all_roots: list[Value]) -> None:
        self.expressions = expressions
        self.indexing, self.write = expressions.indexing, expressions.write
        self.params = self.indexing.params
        self.held_inputs = expressions.tiled_inputs(all_roots)
        self._first_held = "" if self.params.persistent else "streamed + "

    def stream_into(self, state: StageState) -> None:
        state.start(self.write, self.indexing.shape, "_lanes")
        if self.params.persistent:
            return
        roots = [node.args[0] for node in state.reductions]
        with self.write.block(self._loop):
            self._stream(roots, "(step + u)", lambda step: self._update(state, step), [], policy="")

    def load_held(self) -> None:
        if self.params.held_tiles and self.held_inputs:
            step = f"({self._first_held}u)"
            self._load(self.held_inputs, "held", self.params.held_tiles, step, "end", LAST_USE)

    def finish(self, state: StageState) -> None:
        """Takes in the held tiles, and merges the block's lanes."""
        roots = [node.args[0] for node in state.reductions]
        self._use_held(roots, lambda step: self._update(state, step), [], again=state.index > 0)
        if state.counters:
            self.write(*self.indexing.mask_lines("full_steps", "end"))
        for counter in state.counters:
            self.write(f"{counter}_lanes = (full_steps + mask.to(tl.int32)).to({state.acc})")
        state.reduce(self.write, "_lanes", self.indexing.reduce_axis)

    def epilogue(self, outputs: dict[str, Value]) -> None:
        """Registers first; then the streamed part backwards, while its tail is still in L2."""
        roots, stored = list(outputs.values()), [self.expressions.operands[name] for name in outputs]
        # An output must not push out of L2 what is about to be read again.
        policy = "" if self.params.persistent else LAST_USE

        def store(step: str) -> None:
            for operand, value in zip(stored, roots, strict=True):
                narrowed = f"narrow({self.expressions.in_tile(value)}, tl.{operand.dtype})"
                self.write(f"tl.store({self._address(operand)}, {narrowed}, mask{policy})")

        self._use_held(roots, store, stored, again=True)
        if not self.params.persistent:
            unroll = self.params.unroll_factor
            self.write(f"top = (streamed + {unroll - 1}) // {unroll} * {unroll} - 1")
            with self.write.block(self._loop):
                self._stream(roots, "(top - step - u)", store, stored, LAST_USE)

    @property
    def _loop(self) -> str:
        return (
            f"for step in loop(0, streamed, {self.params.unroll_factor}, num_stages={self.params.num_stages})"
        )

    def _update(self, state: StageState, step: str) -> None:
        # Steps are taken in order and only the last can be masked, so the step is the count so far.
        for node in state.reductions:
            state.update(self.write, node, self.expressions.in_tile(node.args[0]), seen=step)

    def _stream(
        self,
        roots: list[Value],
        step: str,
        consume: Callable[[str], None],
        stored: list[Operand],
        policy: str,
    ) -> None:
        count = self.params.unroll_factor
        self._load(self.expressions.tiled_inputs(roots), "tiles", count, step, "streamed_end", policy)
        with self.write.block(f"for u in tl.static_range({count})"):
            self._locate(step, "streamed_end", stored)
            self.expressions.write_tiled(roots, lambda name: f"{name}_tiles[u]")
            consume(step)

    def _use_held(
        self, roots: list[Value], consume: Callable[[str], None], stored: list[Operand], again: bool
    ) -> None:
        def held(name: str) -> str:
            packed = self.expressions.operands[name].itemsize == 2 and self.params.vectorize_factor > 1
            return f"opaque({name}_held[u])" if again and packed else f"{name}_held[u]"

        if self.params.held_tiles:
            step = f"({self._first_held}u)"
            with self.write.block(f"for u in tl.static_range({self.params.held_tiles})"):
                self._locate(step, "end", stored)
                self.expressions.write_tiled(roots, held)
                consume(step)

    def _load(self, names: list[str], kind: str, count: int, step: str, end: str, policy: str) -> None:
        """All loads are issued before the first is used."""
        if not names:
            return
        operands = [self.expressions.operands[name] for name in names]
        self.write(*(f"{name}_{kind} = ()" for name in names))
        with self.write.block(f"for u in tl.static_range({count})"):
            self._locate(step, end, operands)
            for operand in operands:
                # A broadcast input is read again by other tiles.
                hint = policy if operand in self.indexing.problem.full_size else ""
                tiles = f"{operand.name}_{kind}"
                self.write(f"{tiles} = {tiles} + (tl.load({self._address(operand)}, mask{hint}),)")

    def _locate(self, step: str, end: str, operands: list[Operand]) -> None:
        self.write(*self.indexing.mask_lines(step, end), *self.indexing.offset_lines(operands))

    def _address(self, operand: Operand) -> str:
        offset = self.indexing.offset_name(operand)
        return f"{operand.name}_ptr + tl.broadcast_to({offset}, {self.indexing.shape})"
