"""Results that are groups of neighbouring columns. A group may reach into the next tiles."""

from heuristics.arithmetic import ceil_pow2
from schedulers.codegen.addressing.columns import Columns
from schedulers.codegen.addressing.tiles import Addressing
from schedulers.codegen.maths.state import StageState
from schedulers.codegen.signature import Size

# Ends the name of a variable that has one element for each of a tile's groups, and not for each column.
BY_GROUP = "_by_group"
# To merge groups, a thread gathers the states of some columns. Its registers hold this many at once.
MOST_GATHERED = 16
# A thread that has more takes them in rounds of this many. Larger rounds would still spill registers.
GATHERED_IN_A_ROUND = 2


class GroupedColumns(Columns):
    """A block merges its columns into the groups that its tile touches.

    Blocks exchange those partial states, and each then hands every group's final state back to its columns.

    In the generated source, `result` has the numbers of those groups, and `begins` their first columns,
    counted from the tile's. `present` masks the padding among them. `home` is each column's place in
    `result`, and `reach` is the most tiles that one group touches.
    """

    results, valid = "result", "present"

    def __init__(self, addressing: Addressing) -> None:
        super().__init__(addressing)
        geometry, self._width = self.geometry, self.geometry.keep_tile
        self.part = f"split * reach + tile - result * group_size // {self._width}"
        # The columns of one group that are gathered at once.
        self._members = min(ceil_pow2(geometry.problem.group_size), self._width)
        self._in_rounds = self._members * geometry.tile_results > MOST_GATHERED * geometry.threads
        if self._in_rounds:
            self._members = max(1, GATHERED_IN_A_ROUND * geometry.threads // geometry.tile_results)
        # A group's outputs, such as a running mean, are usually worked out in each of its columns. In a tile
        # wider than its block, a thread would need registers for several. So there the groups' own states are
        # kept, and the outputs come from those. With one pass there are no groups to merge.
        self.keeps_group_states = geometry.columns_per_thread > 1 and geometry.problem.passes > 1

    def sizes(self) -> dict[str, Size]:
        return {"group_size": Size(self.geometry.problem.group_size), "reach": Size(self.geometry.reach)}

    def locate(self) -> None:
        code, width = self.code, self._width
        code.let(result=f"first_column // group_size + tl.arange(0, {self.geometry.tile_results})")
        code.let(begins="result * group_size - first_column")
        code.let(present=f"(begins < {width}) & (result * group_size < columns)")
        if not self._in_rounds:
            self._locate_members("")
        code.let(home="column // group_size - first_column // group_size")
        if self.keeps_group_states:  # the tile that has a group's first column stores the group's outputs
            with code.scope(BY_GROUP):
                code.let(keep="result * group_size")
                code.let(in_range=f"(begins >= 0) & (begins < {width}) & ({code.names.keep} < column_end)")

    def to_partials(self, state: StageState) -> None:
        if self._in_rounds:
            state.start((self.geometry.tile_results, self._members), "_members")
            with self.code.loop("skipped", 0, f"tl.minimum(group_size, {self._width})", self._members):
                self._locate_members("skipped + ")
                self._gather(state, "_round")
                state.absorb("_members", "_round")
        else:
            self._gather(state, "_members")
        state.reduce("_members", axis=1)

    def to_columns(self, state: StageState) -> None:
        for name in state.names if self.keeps_group_states else ():
            self.code.assign(name + BY_GROUP, name)
        for name in state.names:
            self.code.assign(name, f"pick({name}, home)")

    @property
    def partial_lanes(self) -> int:
        return max(self._members, self.geometry.threads // self.geometry.tile_results)

    def exists(self, result: str) -> str:
        """`overlap` is how many columns of `result` went into its partial `part`: 0 or less, if none."""
        width = self._width
        self.code.let(ahead=f"part % reach * {width} - {result} * group_size % {width}")
        self.code.let(overlap=f"tl.minimum(ahead + {width}, group_size) - tl.maximum(ahead, 0)")
        return "(overlap > 0)"

    def rows_in_last_step(self) -> str:
        return f"last_step_size - part // reach * {self.geometry.reduce_tile}"

    def elements(self, rows: str) -> str:
        return f"{rows} * overlap"

    def is_one_a_group(self, output: str) -> bool:
        # `whole` is the problem before grouping, in which a group's columns still lie along a reduced axis.
        return all(operand.name != output for operand in self.geometry.whole.tiled)

    def _locate_members(self, skipped: str) -> None:
        first, end = "tl.maximum(begins, 0)", f"tl.minimum(begins + group_size, {self._width})"
        self.code.let(member=f"{first}[:, None] + {skipped}tl.arange(0, {self._members})[None, :]")
        self.code.let(is_member=f"present[:, None] & (member < {end}[:, None])")

    def _gather(self, state: StageState, suffix: str) -> None:
        for name, identity in state.identities.items():
            picked = f"pick({name}, member * is_member)"
            self.code.assign(name + suffix, f"tl.where(is_member, {picked}, {identity})")
