"""The tiles that a block has in shared memory: where each lies, and the source that copies and reads it."""

from collections.abc import Sequence
from itertools import accumulate

from heuristics import Operand
from schedulers.codegen.indexing import Indexing
from schedulers.codegen.writer import Writer


class Copies:
    """A slot holds one tile of each full-size input. Slots go down from the top of shared memory."""

    def __init__(self, indexing: Indexing, write: Writer, operands: Sequence[Operand]) -> None:
        self.indexing, self.write, self.operands = indexing, write, operands
        sizes = (indexing.geometry.tile_elements * operand.itemsize for operand in self.operands)
        self._depths = dict(zip(self.operands, accumulate(sizes), strict=True))

    def start(self, tile: str) -> None:
        """Starts to fill the slots with an output tile's first steps. The argument `shared` counts them."""
        indexing, write = self.indexing, self.write
        with write.own_names("_copied"):
            write(*indexing.vector_lines(f"{tile}.to(tl.int64)" if indexing.wide else tile))
            with write.block("for copied in loop(0, shared, 1, num_stages=1)"):
                write(*indexing.mask_lines("(copied)", "end"))
                write(*indexing.offset_lines(list(self.operands), vectors=False))
                for operand in self.operands:
                    address = f"{operand.name}_ptr + {indexing.spread_over_vectors(operand)}"
                    write(
                        f"copy_tile({self._depth(operand, 'copied')}, {address}, mask, {self._size(operand)})"
                    )
            write("close_copies()")

    def keep(self, operand: Operand, tile: str, slot: str) -> None:
        """Stores a tile that was loaded, if there is such a slot."""
        if operand in self.operands:
            self.write(
                f"keep_tile({self._depth(operand, slot)}, {tile}, {slot} < shared, {self._size(operand)})"
            )

    def read(self, operand: Operand, slot: str, address: str) -> str:
        return f"read_tile({self._depth(operand, slot)}, {address}, {self._size(operand)})"

    def _depth(self, operand: Operand, slot: str) -> str:
        return f"{slot} * {max(self._depths.values())} + {self._depths[operand]}"

    def _size(self, operand: Operand) -> int:
        return self.indexing.params.vectorize_factor * operand.itemsize
