"""One problem on one device: rounds of search, and then a final."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import islice

from heuristics import ReductionParams
from shmoo.measure.footprint import needed_bytes
from shmoo.pool import Outcome
from shmoo.results.flat_records import rerun_command
from shmoo.results.row import LIMIT, Contender, Row, peers_of, short_name
from shmoo.results.store import Store
from shmoo.terminal import log
from shmoo.tuning.measurer import Measurer
from shmoo.tuning.progress import Progress
from shmoo.tuning.resuming import Start
from shmoo.tuning.search import Exhaustive, Interpreted, Walk, ranked
from shmoo.tuning.stopping import Stop
from shmoo.workload import Workload

# Enough to keep a host's cores compiling, and few enough that a budget can be shared out.
ROUND_SIZE = 48
FINALISTS = 4

Entrants = Callable[[Measurer, Workload], Iterable[ReductionParams]]


class Skipped(Exception):
    """A problem that this device cannot run."""


@dataclass(frozen=True)
class Context:
    """What the jobs of a sweep share. With `entrants` there is no search: they go straight to the final."""

    store: Store
    stop: Stop
    progress: Progress
    entrants: Entrants | None = None


class Job:
    """Call `advance` whenever nothing in `waiting_for` is pending, until the job is `done`."""

    def __init__(self, context: Context, measurer: Measurer, workload: Workload, start: Start) -> None:
        """The job appends to the rows of `start`."""
        self.context, self.measurer, self.workload = context, measurer, workload
        self._revision, self.rows = start
        settings, problem = measurer.settings, workload.problem()
        self.search: Exhaustive
        if measurer.timed:
            needed, free = (
                needed_bytes(workload, measurer.device.l2_bytes, settings.l2),
                measurer.station.info["free_bytes"],
            )
            if needed > free:
                raise Skipped(
                    f"it needs {needed / 2**30:.1f} GiB, and the card has {free / 2**30:.1f} GiB free"
                )
            self.search = (Walk if settings.search == "walk" else Exhaustive)(problem, measurer.device)
        else:
            self.search = Interpreted(problem, measurer.device, exhaustive=settings.search == "exhaustive")
            if not any(self.search.wanted({})):
                raise Skipped("it is too large for the interpreter")
        peers = peers_of(workload, measurer.station.info.get("liger", False))
        self._peers: tuple[str, ...] = (*peers, LIMIT) if measurer.timed and settings.peers else ()
        self._round: Mapping[ReductionParams, Future[Outcome]] = {}
        self._finalists: list[Contender] = []
        self._peer_builds: list[Future[Outcome]] | None = None
        self.waiting_for: list[Future[Outcome]] = []
        self.done = self.cut_short = False

    def advance(self, hurried: bool) -> None:
        """Measure what was compiled, and start compiling what comes next. A hurried search ends early."""
        if self._finalists:
            self._final()
            self.done = not self.context.stop.requested
            return
        for params, built in self._round.items():
            if self._prepare():
                hopeless = None if params == self.search.pick else self.search.hopeless_us(self._times())
                self._record([self.measurer.measure(self.workload, params, built.result(), hopeless)])
        if not self.context.stop.requested:
            self._plan(hurried)

    def _plan(self, hurried: bool) -> None:
        times, measurer = self._times(), self.measurer
        wanted = dict.fromkeys(() if self.context.entrants else self.search.wanted(times))
        missing = list(islice((params for params in wanted if params not in times), ROUND_SIZE))
        if hurried and missing:
            self.cut_short = bool(times) or len(missing) > 1
            missing = [] if times else missing[:1]
        self._round = {
            params: measurer.build(self.workload, params, urgent=bool(times)) for params in missing
        }
        self._finalists = [] if missing else self._missing_final()
        self.done = not missing and not self._finalists
        if self._peers and self._peer_builds is None and not self.done:
            self._peer_builds = measurer.build_peers(self.workload)
        self.waiting_for = list(self._round.values())
        if self._finalists:
            schedules = (params for params in self._finalists if isinstance(params, ReductionParams))
            self._round = {params: measurer.build(self.workload, params, urgent=True) for params in schedules}
            self.waiting_for = [*self._round.values(), *(self._peer_builds or ())]

    def _times(self) -> dict[ReductionParams, float | None]:
        """From the search, so that a final does not change what a resumed search wants."""
        return {row.params: row.time for row in self.rows if row.params and row.final is None}

    def _missing_final(self) -> list[Contender]:
        """Those who should be timed interleaved, unless they have been."""
        pick, entrants = self.search.pick, self.context.entrants
        best = entrants(self.measurer, self.workload) if entrants else ranked(self._times())[:FINALISTS]
        latest = {row.contender: row.status for row in self.rows}
        entered: list[Contender] = [pick, *best, *self._peers]
        wanted = [c for c in dict.fromkeys(entered) if latest.get(c, "ok") == "ok"]
        finals = defaultdict(set)
        for row in self.rows:
            if row.final is not None:
                finals[row.final].add((row.contender, row.is_pick))
        held = any(
            final >= {(contender, contender == pick) for contender in wanted} for final in finals.values()
        )
        return wanted if self.measurer.timed and not held and set(wanted) - set(self._peers) else []

    def _final(self) -> None:
        right = [contender for contender in self._finalists if self._passes(contender)]
        if not right or not self._prepare():
            return
        result = self.measurer.final(self.workload, right)
        if not isinstance(result, Outcome):
            self._record(result, final=True)
            return
        cause = result.message.partition("\n")[0]
        log.warning("%s: the final failed (%s), so each finalist is timed alone", self.workload, cause)
        for contender in right:
            if self._prepare():
                self._record([self.measurer.measure(self.workload, contender, self._built(contender))])

    def _built(self, contender: Contender) -> Outcome | None:
        return None if isinstance(contender, str) else self._round[contender].result()

    def _passes(self, contender: Contender) -> bool:
        if not self._prepare():
            return False
        built = self._built(contender)
        if built is None or built.status == "ok":
            row = self.measurer.check(self.workload, contender)
        else:
            row = self.measurer.measure(self.workload, contender, built)
        if row.status != "ok":
            self._record([row])
        return row.status == "ok"

    def _prepare(self) -> bool:
        """Whether another measurement may start."""
        if self.context.stop.requested:
            return False
        if failure := self.measurer.prepare(self.workload):
            self._record([failure])
            raise Skipped(f"its inputs could not be made ({failure.status})")
        return not self.context.stop.requested

    def _record(self, rows: Sequence[Row], final: bool = False) -> None:
        store = self.context.store
        marked = [replace(r, is_pick=r.contender == self.search.pick, revision=self._revision) for r in rows]
        stored = store.add(marked, final)
        self.rows += stored
        self.context.progress.measured(self.rows, len(stored))
        for row in stored:
            if row.status != "ok":
                name, cause = short_name(row.contender), row.message.partition("\n")[0]
                again = rerun_command(row, store.path)
                log.warning("%s, %s: %s (%s). To rerun it: %s", self.workload, name, row.status, cause, again)
