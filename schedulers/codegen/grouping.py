"""Results that are groups of neighbouring columns. A group may reach into the next tiles."""

from heuristics.arithmetic import ceil_pow2
from schedulers.codegen.indexing import Indexing, Size
from schedulers.codegen.state import StageState
from schedulers.codegen.writer import Writer


class Grouping:
    """A block merges its columns into the groups that its tile touches, which are `result` in the source.

    Blocks exchange those, and each then hands every group's final state back to its columns.
    """

    def __init__(self, indexing: Indexing) -> None:
        self.geometry = geometry = indexing.geometry
        size = geometry.problem.group_size
        self.members = min(ceil_pow2(size), geometry.keep_tile)
        self.sizes = {"group_size": Size(size), "reach": Size(geometry.reach)}
        # The number of this block's partial, among those of its result.
        self.part = f"split * reach + tile - result * group_size // {geometry.keep_tile}"

    def locate(self, write: Writer, first: str) -> None:
        """`first` is the tile's first column."""
        width = self.geometry.keep_tile
        write(
            f"result = {first} // group_size + tl.arange(0, {self.geometry.tile_results})",
            f"begins = result * group_size - {first}",
            f"present = (begins < {width}) & (result * group_size < columns)",
            f"member = tl.maximum(begins, 0)[:, None] + tl.arange(0, {self.members})[None, :]",
            f"is_member = present[:, None] & (member < tl.minimum(begins + group_size, {width})[:, None])",
            f"home = column // group_size - {first} // group_size",
        )

    def merge(self, write: Writer, state: StageState) -> None:
        for name, identity in zip(state.names, state.identities, strict=True):
            write(f"{name}_members = tl.where(is_member, pick({name}, member * is_member), {identity})")
        state.reduce(write, "_members", axis=1)

    def spread(self, write: Writer, state: StageState) -> None:
        write(*(f"{name} = pick({name}, home)" for name in state.names))

    def overlap(self, write: Writer, result: str) -> None:
        """The columns of `result` that went into its partial `part`: none, if no tile posts that one."""
        width = self.geometry.keep_tile
        write(
            f"ahead = part % reach * {width} - {result} * group_size % {width}",
            f"overlap = tl.minimum(ahead + {width}, group_size) - tl.maximum(ahead, 0)",
        )
