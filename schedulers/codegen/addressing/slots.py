"""Where tiles lie in shared memory, and the source that puts them there and reads them."""

from collections.abc import Sequence
from itertools import accumulate

from heuristics import Operand
from schedulers.codegen.addressing.tiles import Addressing, Tile


class Slots:
    """A slot holds one tile of each of some inputs. Slots go down from the top of shared memory."""

    def __init__(self, addressing: Addressing, operands: Sequence[Operand], count: str) -> None:
        """`count` is the size that counts the slots."""
        self._addressing, self._code = addressing, addressing.code
        self.operands, self._count = operands, count
        sizes = (addressing.geometry.tile_elements * operand.itemsize for operand in operands)
        self._depths = dict(zip(operands, accumulate(sizes), strict=True))

    def start_copies(self, output_tile: str) -> None:
        """Starts to fill the slots with an output tile's first steps."""
        addressing, code = self._addressing, self._code
        with code.scope("_copied"):
            addressing.locate_vector_results(addressing.grid.index(output_tile))
            with code.loop("copied", 0, self._count, 1):
                tile = addressing.locate_vectors("copied", self.operands)
                for operand in self.operands:
                    depth, size = self._depth(operand, "copied"), self._size(operand)
                    code.do(f"copy_tile({depth}, {tile.address(operand)}, {tile.mask}, {size})")
            code.do("close_copies()")

    def keep(self, operand: Operand, source: str, slot: str) -> None:
        """Stores a tile that was loaded, if there is such a slot."""
        depth = self._depth(operand, slot)
        self._code.do(f"keep_tile({depth}, {source}, {slot} < {self._count}, {self._size(operand)})")

    def read(self, operand: Operand, slot: str, tile: Tile) -> str:
        return f"read_tile({self._depth(operand, slot)}, {tile.address(operand)}, {self._size(operand)})"

    def _depth(self, operand: Operand, slot: str) -> str:
        return f"{slot} * {max(self._depths.values())} + {self._depths[operand]}"

    def _size(self, operand: Operand) -> int:
        return self._addressing.vector * operand.itemsize
