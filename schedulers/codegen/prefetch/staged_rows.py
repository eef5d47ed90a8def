"""A block's rows go into shared memory as one run, and its outputs come out of there the same way."""

from collections.abc import Sequence

from heuristics import Operand
from heuristics.model.resources import RUN_ALIGNMENT, run_batches, run_bytes
from schedulers.codegen.addressing.tiles import Addressing, Tile
from schedulers.codegen.prefetch.prefetch import Prefetch


class StagedRows(Prefetch):
    """Each output has one buffer. Each input has several, and entrances take them in turn.

    Names in the source: a block's rows are the elements from `run_start` to `run_end`, counted from the
    aligned `run_origin`. `turn` says which of an input's buffers has them.
    """

    uses_shared_memory = True

    def __init__(self, addressing: Addressing, buffers: int) -> None:
        super().__init__(addressing)
        self.in_runs, self._buffers, self._ahead = addressing.problem.in_runs, buffers, buffers - 1
        self.inputs = [operand for operand in self.in_runs if operand.is_read]
        self._outputs = [operand for operand in self.in_runs if operand.output]

    def begin_block(self) -> None:
        if self._ahead:
            self.code.let(turn="tl.full((), 0, tl.int32)")
        for turn in range(self._ahead):
            self._start_copies(f"group + {turn} * groups", str(turn))

    def begin_tile(self) -> None:
        code, ahead = self.code, self._ahead
        if ahead:  # the wait's barrier also shows that the last entrance is done with its buffers
            code.do(f"await_copies({ahead - 1})")
            self._start_copies(f"tile + {ahead} * groups", f"(turn + {ahead}) % {self._buffers}")
        else:
            if self.addressing.grid.reentrant:
                code.barrier("the last entrance is done with the buffers")
            self._start_copies("tile", "0")
            code.do("await_copies()")
        self._locate_run()
        code.let(run_rows=f"run_start + tl.arange(0, {self.geometry.keep_tile}) * end.to(tl.int32)")
        code.let(run_lanes="run_rows[:, None] + lane[None, :].to(tl.int32)")

    def read(self, operand: Operand, step: str, tile: Tile) -> str | None:
        if operand not in self.inputs:
            return None
        depth = self._input_depth(operand, "turn" if self._ahead else "0")
        return f"read_elements({depth}, {self._elements(operand, step)})"

    def write(self, operand: Operand, step: str, source: str, tile: Tile) -> bool:
        if operand not in self._outputs:
            return False
        depth = self._output_depth(operand)
        self.code.do(f"write_elements({depth}, {self._elements(operand, step)}, {source}, {tile.mask})")
        return True

    def end_tile(self) -> None:
        if self._outputs:
            self.code.barrier("a vector holds what several threads wrote")
        for operand in self._outputs:
            run = f"{operand.name}_ptr + run_origin, run_start, run_end"
            self.code.do(f"store_run({self._output_depth(operand)}, {run}, {self._batches(operand)})")
        if self._ahead:
            self.code.let(turn=f"(turn + 1) % {self._buffers}")

    def _elements(self, operand: Operand, step: str) -> str:
        return f"{operand.name}_ptr, run_lanes + {step} * {self.geometry.reduce_tile}"

    def _start_copies(self, output_tile: str, turn: str) -> None:
        code, at = self.code, self.code.names
        with code.scope("_copied"):
            code.let(entered=self.addressing.grid.index(f"({output_tile})"))
            with code.when(f"{at.entered} < tiles" if self._ahead else None):
                self.addressing.bound_columns(at.entered)
                self._locate_run()
                for operand in self.inputs:
                    run = f"{operand.name}_ptr + {at.run_origin}, {at.run_end}"
                    code.do(f"copy_run({self._input_depth(operand, turn)}, {run}, {self._batches(operand)})")
            code.do("close_copies()")  # even with no copy, since a wait counts these

    def _locate_run(self) -> None:
        code, at = self.code, self.code.names
        rows = f"tl.minimum({at.column_end} - {at.first_column}, {self.geometry.keep_tile})"
        code.let(run_origin=f"{at.first_column} * end // {RUN_ALIGNMENT} * {RUN_ALIGNMENT}")
        code.let(run_start=f"({at.first_column} * end - {at.run_origin}).to(tl.int32)")
        code.let(run_end=f"{at.run_start} + ({rows} * end).to(tl.int32)")

    def _batches(self, operand: Operand) -> str:
        return f"{self.geometry.threads}, {run_batches(self.geometry, operand)}"

    def _bytes(self, operands: Sequence[Operand]) -> int:
        return sum(run_bytes(self.geometry, operand) for operand in operands)

    def _output_depth(self, operand: Operand) -> int:
        return self._bytes(self._outputs[: self._outputs.index(operand) + 1])

    def _input_depth(self, operand: Operand, turn: str) -> str:
        within = self._bytes(self.inputs[: self.inputs.index(operand) + 1])
        return f"{turn} * {self._bytes(self.inputs)} + {self._bytes(self._outputs) + within}"
