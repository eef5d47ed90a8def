"""Results that are groups of neighbouring columns. A group may reach into the next tiles."""

from heuristics.arithmetic import ceil_pow2
from schedulers.codegen.indexing import Indexing, Size
from schedulers.codegen.state import StageState
from schedulers.codegen.writer import Writer

# Ends the name of a variable that has one element for each of a tile's groups, and not for each column.
BY_GROUP = "_by_group"
# To merge groups, a thread gathers the states of some columns. Its registers hold this many at once.
MOST_GATHERED = 16
# A thread that has more takes them in rounds of this many. Larger rounds would still spill registers.
GATHERED_IN_A_ROUND = 2


class Grouping:
    """A block merges its columns into the groups that its tile touches.

    Blocks exchange those partial states, and each then hands every group's final state back to its columns.

    In the generated source, `result` has the numbers of those groups, and `begins` their first columns,
    counted from the tile's. `present` masks the padding among them. `home` is each column's place in
    `result`, and `reach` is the most tiles that one group touches.
    """

    def __init__(self, indexing: Indexing) -> None:
        self.geometry = geometry = indexing.geometry
        size = geometry.problem.group_size
        # The columns of one group that are gathered at once.
        self.members = min(ceil_pow2(size), geometry.keep_tile)
        self._in_rounds = self.members * geometry.tile_results > MOST_GATHERED * geometry.threads
        if self._in_rounds:
            self.members = max(1, GATHERED_IN_A_ROUND * geometry.threads // geometry.tile_results)
        # A group's outputs, such as a running mean, are usually worked out in each of its columns. In a tile
        # wider than its block, a thread would need registers for several. So there the groups' own states are
        # kept, and the outputs come from those. With one pass there are no groups to merge.
        self.keeps_states = geometry.columns_per_thread > 1 and geometry.problem.passes > 1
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
        )
        if not self._in_rounds:
            self._locate_members(write, "")
        write(f"home = column // group_size - {first} // group_size")
        if self.keeps_states:  # the tile that has a group's first column stores the group's outputs
            write(
                f"keep{BY_GROUP} = result * group_size",
                f"in_range{BY_GROUP} = (begins >= 0) & (begins < {width}) & (keep{BY_GROUP} < column_end)",
            )

    def _locate_members(self, write: Writer, skipped: str) -> None:
        width = self.geometry.keep_tile
        write(
            f"member = tl.maximum(begins, 0)[:, None] + {skipped}tl.arange(0, {self.members})[None, :]",
            f"is_member = present[:, None] & (member < tl.minimum(begins + group_size, {width})[:, None])",
        )

    def merge(self, write: Writer, state: StageState) -> None:
        """From a state for each column to one for each group."""
        if self._in_rounds:
            state.start(write, (self.geometry.tile_results, self.members), "_members")
            longest = f"tl.minimum(group_size, {self.geometry.keep_tile})"
            with write.block(f"for skipped in loop(0, {longest}, {self.members}, num_stages=1)"):
                self._locate_members(write, "skipped + ")
                self._gather(write, state, "_round")
                state.absorb(write, "_members", "_round")
        else:
            self._gather(write, state, "_members")
        state.reduce(write, "_members", axis=1)

    def _gather(self, write: Writer, state: StageState, suffix: str) -> None:
        for name, identity in zip(state.names, state.identities, strict=True):
            write(f"{name}{suffix} = tl.where(is_member, pick({name}, member * is_member), {identity})")

    def spread(self, write: Writer, state: StageState) -> None:
        """From a state for each group back to one for each column."""
        if self.keeps_states:
            write(*(f"{name}{BY_GROUP} = {name}" for name in state.names))
        write(*(f"{name} = pick({name}, home)" for name in state.names))

    def overlap(self, write: Writer, result: str) -> None:
        """How many columns of `result` went into its partial `part`: 0 or less, if no tile posts it."""
        width = self.geometry.keep_tile
        write(
            f"ahead = part % reach * {width} - {result} * group_size % {width}",
            f"overlap = tl.minimum(ahead + {width}, group_size) - tl.maximum(ahead, 0)",
        )
