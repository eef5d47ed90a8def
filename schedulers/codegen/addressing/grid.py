"""Which tiles a block takes."""

from contextlib import AbstractContextManager, nullcontext

from heuristics.model.geometry import Geometry
from schedulers.codegen.kernel_ir import Builder


class Grid:
    """A block is number `split` of the `splits` that share a reduction, in number `group` of `groups`.

    Each *entrance* of a block serves one output tile, number `tile` of `tiles`. Along the reduction, a
    block's first step is at the positions in `lane`, and each further step lies `span` beyond the last.
    """

    def __init__(self, code: Builder, geometry: Geometry, reentrant: bool, flipped: bool) -> None:
        """Only a `reentrant` block has a loop of entrances. `flipped` puts the splits on grid x."""
        self._code, self._length, self._flipped = code, geometry.reduce_tile, flipped
        self.reentrant, self.splits = reentrant, geometry.blocks // geometry.groups
        self.span = self.splits * geometry.reduce_tile
        self.group = "group" if reentrant else "tile"
        self.wide = False
        """Whether indices need 64 bits. The decoder sets it, once it knows how large the workspace is."""

    def index(self, source: str) -> str:
        """In the type of the kernel's indices."""
        return f"{source}.to(tl.int64)" if self.wide else source

    def locate_block(self, alone: bool, backwards: bool) -> None:
        """A block that is `alone` does all the work, whatever grid it was launched in.

        With `backwards`, the blocks that start first are those of the last groups.
        """
        self._locate(self.group, "groups", None if alone else int(self._flipped))
        if backwards:
            self._code.assign(self.group, f"groups - 1 - {self.group}")
        self._locate("split", "splits", None if self.splits == 1 else int(not self._flipped))
        length = self._length
        self._code.let(lane=f"split * {length} + tl.arange(0, {length})", span=f"splits * {length}")

    def entrances(self, stages: int) -> AbstractContextManager[None]:
        if not self.reentrant:
            return nullcontext()
        return self._code.loop("tile", "group", "tiles", "groups", stages)

    def _locate(self, number: str, count: str, axis: int | None) -> None:
        dtype = "tl.int64" if self.wide else "tl.int32"
        sources = f"tl.full((), 0, {dtype}), tl.full((), 1, {dtype})"
        if axis is not None:
            sources = f"{self.index(f'tl.program_id({axis})')}, {self.index(f'tl.num_programs({axis})')}"
        self._code.assign((number, count), sources)
