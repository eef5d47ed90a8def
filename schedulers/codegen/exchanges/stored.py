"""Exchanges in which blocks store their partials in a workspace. They differ in how a reader waits."""

from heuristics.arithmetic import cdiv, ceil_pow2, clamp
from heuristics.device import LINE_BYTES, MAX_ACCESS_BYTES
from schedulers.codegen.addressing.columns import Columns
from schedulers.codegen.exchanges.exchange import Exchange
from schedulers.codegen.maths.state import StageState
from schedulers.codegen.signature import Size

# A cache line for each flag, so that blocks which poll one do not slow arrivals at another.
FLAG_SPACING = LINE_BYTES // 4
# Registers for partials in flight: they share the thread with the held tiles.
GATHER_REGISTERS = 24


class Launches(Exchange):
    """Each phase is a launch of its own, which finds what the last one stored.

    The workspace is [state part, result, partial]. A result's partials are contiguous: neighbouring lanes
    read and merge them with no trip through shared memory.
    """

    def __init__(self, columns: Columns) -> None:
        super().__init__(columns)
        geometry, problem = self.geometry, self.problem
        lanes = min(max(1, geometry.threads // geometry.tile_results), ceil_pow2(geometry.partials))
        each = ceil_pow2(cdiv(geometry.partials, lanes))
        results = cdiv(geometry.tile_results, geometry.threads)  # in one thread
        room = GATHER_REGISTERS * 4 // (problem.accumulator_itemsize * problem.state_size * results)
        vector = clamp(min(each, MAX_ACCESS_BYTES // problem.accumulator_itemsize // results), 1, each)
        self._chunk, self._unroll = lanes * vector, clamp(room // vector, 1, each // vector)
        pitch = cdiv(geometry.partials, vector) * vector
        self.sizes = {
            "partials": Size(geometry.partials),
            "pitch": Size(pitch, vector),
            "plane": Size(pitch * geometry.results, vector),
        }
        self.workspace_dtype = problem.accumulator_dtype
        self.workspace_elements = pitch * geometry.results * sum(problem.accumulators)

    def spare_flag(self) -> int:
        self.flag_words += FLAG_SPACING
        return self.flag_words - FLAG_SPACING

    def publish(self, state: StageState) -> None:
        columns = self.columns
        self.code.let(slot=f"{columns.results} * pitch + {columns.part}")
        for name, plane in self._planes(state).items():
            self.code.do(f"tl.store({plane} + slot, {state.as_slot(name)}, {columns.valid})")

    def gather(self, state: StageState) -> None:
        step = self._chunk * self._unroll
        if self.geometry.partials > step:
            state.start((self.geometry.tile_results, self._chunk), "_all")
            with self.code.loop("first", 0, "partials", step):
                self._absorb(state, range(self._unroll), "first + ")
        else:
            self._load(state, 0, "", "_all")
            self._absorb(state, range(1, self._unroll), "")
        state.reduce("_all", axis=1)
        if self.geometry.tile_results == 1 and self.problem.passes > 1:
            # Through a scalar, or Triton moves every tile of the epilogue into the partials' layout.
            for name in state.names:
                self.code.assign(name, f"tl.full((1,), tl.sum({name}), {state.dtype(name)})")

    def _planes(self, state: StageState) -> dict[str, str]:
        numbered = enumerate(state.names, sum(self.problem.accumulators[: state.index]))
        return {name: f"workspace + {n} * plane" if n else "workspace" for n, name in numbered}

    def _absorb(self, state: StageState, chunks: range, start: str) -> None:
        for chunk in chunks:
            self._load(state, chunk, start, "_next")
            state.absorb("_all", "_next")

    def _load(self, state: StageState, chunk: int, start: str, suffix: str) -> None:
        code, results, valid = self.code, f"{self.columns.results}[:, None]", f"{self.columns.valid}[:, None]"
        code.let(part=f"{start}tl.arange({chunk * self._chunk}, {(chunk + 1) * self._chunk})[None, :]")
        # The mask covers whole vectors, so the padding that it lets through is replaced afterwards.
        code.let(slots=f"{results} * pitch + part", wanted=f"{valid} & (part < pitch)")
        exists = self.columns.exists(results)
        posted = f"(part < partials) & {exists}" if exists else "part < partials"
        for name, plane in self._planes(state).items():
            load = state.from_slot(name, f'tl.load({plane} + slots, wanted, cache_modifier=".cg")')
            code.assign(name + suffix, f"tl.where({posted}, {load}, {state.identities[name]})")


class NoExchange(Launches):
    """A block has all of its results, so there is one launch and nothing to store."""

    waits, skips_l2 = 0, True

    def __init__(self, columns: Columns) -> None:
        super().__init__(columns)
        self.workspace_elements = 0

    def publish(self, state: StageState) -> None:
        pass

    def gather(self, state: StageState) -> None:
        pass


class _Counted(Launches):
    """After storing, blocks count themselves in at a flag. Each team has one for each stage."""

    def __init__(self, columns: Columns) -> None:
        super().__init__(columns)
        self._team_words = len(self.problem.accumulators) * FLAG_SPACING
        self.flag_words = columns.team.teams * self._team_words

    def _arrival(self, state: StageState) -> str:
        team = self.columns.team
        first = f"flags + {team.number} * {self._team_words}" if team.number else "flags"
        return f"{first} + {state.index * FLAG_SPACING}, {team.members}, {team.is_leader}"


class LastArriver(_Counted):
    """For a plain reduction. The last block merges all the partials, so nobody waits."""

    waits = 0

    def elect(self, state: StageState) -> str:
        return f"arrives_last({self._arrival(state)})"


class Barrier(_Counted):
    """Each block waits until all have arrived, and then merges their partials."""

    cooperative = True

    def wait(self, state: StageState) -> None:
        with self.phases.across(state.index):
            self.code.do(f"grid_barrier({self._arrival(state)})")
