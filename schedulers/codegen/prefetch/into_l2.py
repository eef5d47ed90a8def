"""For accesses too narrow for an asynchronous copy: the rows of a later entrance are fetched into L2."""

from collections.abc import Sequence

from heuristics import Operand
from schedulers.codegen.addressing.tiles import Addressing
from schedulers.codegen.prefetch.prefetch import Prefetch


class IntoL2(Prefetch):
    def __init__(self, addressing: Addressing, steps: int, ahead: int) -> None:
        """A row takes so many `steps`, and is asked for `ahead` entrances before its own."""
        super().__init__(addressing)
        self._steps, self._ahead = steps, ahead

    def enter(self, loaded: Sequence[Operand]) -> None:
        """With one address for each lane, spread along its row."""
        addressing, code, at = self.addressing, self.code, self.code.names
        operands = [operand for operand in loaded if operand in addressing.problem.full_size]
        with code.scope("_later"):
            code.let(entered=f"tile + {self._ahead} * groups")
            addressing.locate_results(at.entered)
            code.let(position=f"tl.minimum(lane * {self._steps}, end - 1)[None, :]")
            code.let(mask=f"({at.position} >= 0) & {at.in_range}[:, None] & ({at.entered} < tiles)")
            tile = addressing.offsets(addressing.shape, operands)
            for operand in operands:
                if not operand.table:
                    code.do(f"prefetch({tile.address(operand)}, {tile.mask})")
