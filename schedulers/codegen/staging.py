"""The source that takes a staged block's rows into shared memory, and its outputs out of there."""

from heuristics import Operand
from heuristics.model.resources import RUN_ALIGNMENT, run_batches, run_bytes
from schedulers.codegen.indexing import Indexing
from schedulers.codegen.writer import Writer


class Staging:
    """Each output has one buffer. Each input has `num_stages`, and entrances take them in turn.

    Names in the source: a block's rows are the elements from `run_start` to `run_end`, counted from the
    aligned `run_origin`. `turn` says which of an input's buffers has them.
    """

    def __init__(self, indexing: Indexing, write: Writer) -> None:
        self.indexing, self.write, self.geometry = indexing, write, indexing.geometry
        staged = indexing.problem.in_runs
        self.inputs, self.outputs = [o for o in staged if o.is_read], [o for o in staged if o.output]
        self._stages = indexing.params.num_stages

    def begin_block(self) -> None:
        if self._stages > 1:
            self.write("turn = tl.full((), 0, tl.int32)")
        for turn in range(self._stages - 1):
            self._start(f"group + {turn} * groups", str(turn))

    def begin_tile(self) -> None:
        ahead = self._stages - 1
        if ahead:  # the wait's barrier also shows that the last entrance is done with its buffers
            self.write(f"await_copies({ahead - 1})")
            self._start(f"tile + {ahead} * groups", f"(turn + {ahead}) % {self._stages}")
        else:
            if self.indexing.params.reentrant:
                self.write("tl.debug_barrier()  # the last entrance is done with the buffers")
            self._start("tile", "0")
            self.write("await_copies()")
        self.write(
            *self._run_lines(),
            f"run_rows = run_start + tl.arange(0, {self.geometry.keep_tile}) * end.to(tl.int32)",
            "run_lanes = run_rows[:, None] + lane[None, :].to(tl.int32)",
        )

    def end_tile(self) -> None:
        if self.outputs:
            self.write("tl.debug_barrier()  # a vector holds what several threads wrote")
        for operand in self.outputs:
            self.write(
                f"store_run({self._output_depth(operand)}, {operand.name}_ptr + run_origin, run_start, "
                f"run_end, {self._batches(operand)})"
            )
        if self._stages > 1:
            self.write(f"turn = (turn + 1) % {self._stages}")

    def read(self, operand: Operand, step: str) -> str:
        depth = self._input_depth(operand, "turn" if self._stages > 1 else "0")
        return f"read_elements({depth}, {self._tile(operand, step)})"

    def keep(self, operand: Operand, step: str, tile: str) -> None:
        """Follows the step's `mask_lines`."""
        depth = self._output_depth(operand)
        self.write(f"write_elements({depth}, {self._tile(operand, step)}, {tile}, mask)")

    def _tile(self, operand: Operand, step: str) -> str:
        return f"{operand.name}_ptr, run_lanes + {step} * {self.geometry.reduce_tile}"

    def _start(self, tile: str, turn: str) -> None:
        write = self.write
        with write.own_names("_copied"):
            write(f"entered = ({tile}){'.to(tl.int64)' * self.indexing.wide}")
            with write.block("if entered < tiles" if self._stages > 1 else None):
                write(self.indexing.result_lines("entered")[0], *self._run_lines())
                for operand in self.inputs:
                    write(
                        f"copy_run({self._input_depth(operand, turn)}, {operand.name}_ptr + run_origin, "
                        f"run_end, {self._batches(operand)})"
                    )
            write("close_copies()")  # even with no copy, since a wait counts these

    def _run_lines(self) -> list[str]:
        rows = f"tl.minimum(column_end - first_column, {self.geometry.keep_tile})"
        return [
            f"run_origin = first_column * end // {RUN_ALIGNMENT} * {RUN_ALIGNMENT}",
            "run_start = (first_column * end - run_origin).to(tl.int32)",
            f"run_end = run_start + ({rows} * end).to(tl.int32)",
        ]

    def _batches(self, operand: Operand) -> str:
        return f"{self.geometry.threads}, {run_batches(self.geometry, operand)}"

    def _bytes(self, operands: list[Operand]) -> int:
        return sum(run_bytes(self.geometry, operand) for operand in operands)

    def _output_depth(self, operand: Operand) -> int:
        return self._bytes(self.outputs[: self.outputs.index(operand) + 1])

    def _input_depth(self, operand: Operand, turn: str) -> str:
        within = self._bytes(self.inputs[: self.inputs.index(operand) + 1])
        return f"{turn} * {self._bytes(self.inputs)} + {self._bytes(self.outputs) + within}"
