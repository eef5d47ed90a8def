"""The heuristic against the best schedule, the peers and the limit."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from heuristics import ReductionParams
from shmoo.results.row import LIMIT, PEERS, Contender, Environment, Row
from shmoo.sizes.size import Size
from shmoo.workload import DIRECTIONS, Workload

MB = 10**6
# Bounded by latency, by L2, by what stays on chip, and by DRAM.
SIZE_CLASSES = (
    ("under 2 MB", 2 * MB),
    ("2-17 MB", 17 * MB),
    ("17-60 MB", 60 * MB),
    ("over 60 MB", float("inf")),
)
# A pick is behind a peer only beyond both of these. Two sweeps can differ by nearly as much.
BEHIND_SHARE, BEHIND_US = 0.05, 0.3


@dataclass(frozen=True)
class ProblemResult:
    """Times are in µs, and None where nothing was timed."""

    workload: Workload
    sizes: list[Size]
    pick: ReductionParams | None
    best: ReductionParams
    heuristic_us: float | None
    best_us: float
    peers_us: dict[str, float]
    limit_us: float | None
    interleaved: bool
    unrivalled: bool
    """Only the pick was timed, as in a search that ran out of time, or a benchmark with no other schedule."""

    @property
    def regret(self) -> float | None:
        return None if self.unrivalled else ratio(self.heuristic_us, self.best_us)

    @property
    def best_peer(self) -> str | None:
        return min(self.peers_us, key=self.peers_us.__getitem__, default=None)

    @property
    def is_behind_a_peer(self) -> bool:
        return any(
            (self.heuristic_us or 0) > us + max(BEHIND_SHARE * us, BEHIND_US) for us in self.peers_us.values()
        )

    @property
    def differences(self) -> dict[str, tuple[Any, Any]]:
        """Fields, with the heuristic's value and the best schedule's."""
        pick = vars(self.pick) if self.pick else {}
        return {
            name: (value, best) for name, value in pick.items() if value != (best := getattr(self.best, name))
        }

    def ratios(self) -> dict[str, float | None]:
        peer_us = min(self.peers_us.values(), default=None)
        return {
            "regret": self.regret,
            "heuristic_speedup": ratio(peer_us, self.heuristic_us),
            "best_speedup": ratio(peer_us, self.best_us),
            "heuristic_over_limit": ratio(self.heuristic_us, self.limit_us),
            "best_over_limit": ratio(self.best_us, self.limit_us),
            "peer_over_limit": ratio(peer_us, self.limit_us),
        }

    def to_dict(self) -> dict[str, Any]:
        return {
            "problem": self.workload.key,
            "family": self.workload.family,
            "direction": self.workload.direction,
            "sizes": [
                dict(zip("NCHW", size.shape, strict=True)) | {"label": size.label} for size in self.sizes
            ],
            **{name: getattr(self, name) for name in ("heuristic_us", "best_us", "peers_us", "limit_us")},
            "best_peer": self.best_peer,
            **self.ratios(),
            "interleaved": self.interleaved,
            "differences": self.differences,
            "pick": self.pick and self.pick.to_dict(),
            "best": self.best.to_dict(),
        }


@dataclass(frozen=True)
class Comparison:
    """For one environment. `statuses` counts the latest row of each contender on each problem."""

    environment: Environment
    problems: list[ProblemResult]
    statuses: dict[str, int]
    failed_peers: int

    @property
    def tally(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self.statuses.items())
        return counts + f" ({self.failed_peers} of the failures: a peer's)" * bool(self.failed_peers)

    def select(self, direction: str, size_class: str | None = None) -> list[ProblemResult]:
        return [
            result
            for result in self.problems
            if result.workload.direction == direction and size_class in (None, _size_class(result.workload))
        ]

    def by_family(self) -> dict[str, "Comparison"]:
        """Such as "plain reductions", the largest first. The statuses stay those of the whole."""
        names = dict(Counter(result.workload.family for result in self.problems).most_common())
        return {
            n: replace(self, problems=[r for r in self.problems if r.workload.family == n]) for n in names
        }

    def _directions(self) -> dict[str, Any]:
        return {direction: summary(self.select(direction)) for direction in DIRECTIONS}

    @property
    def geomean_regret(self) -> float | None:
        return summary(self.problems)["geomean_regret"]

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.environment._asdict(),
            **summary(self.problems),
            "statuses": self.statuses,
            "failed_peers": self.failed_peers,
            **self._directions(),
            "by_family": {name: family._directions() for name, family in self.by_family().items()},
            "by_problem": [result.to_dict() for result in self.problems],
        }


def summary(results: Sequence[ProblemResult]) -> dict[str, float | None]:
    """Geometric means and extremes, each over the problems that have the figure."""
    columns: dict[str, list[float]] = defaultdict(list)
    for result in results:
        for name, value in result.ratios().items():
            columns[name] += [] if value is None else [value]
    names = ("regret", "heuristic_speedup", "best_speedup", "heuristic_over_limit", "best_over_limit")
    means = {
        f"geomean_{name}": statistics.geometric_mean(columns[name]) if columns[name] else None
        for name in (*names, "peer_over_limit")
    }
    return {
        "problems": len(results),
        **means,
        "max_regret": max(columns["regret"], default=None),
        "min_heuristic_speedup": min(columns["heuristic_speedup"], default=None),
    }


def comparisons(rows: Iterable[Row], sizes: Iterable[Size]) -> list[Comparison]:
    """One for each environment: those with times first, and among them the latest first."""
    named = sizes_by_problem(sizes)
    found = []
    for environment, problems in rows_by_problem(rows).items():
        results = filter(None, (problem_result(group, named) for group in problems.values()))
        latest = {(key, row.contender): row.status for key, group in problems.items() for row in group}
        ordered = sorted(results, key=lambda r: (r.workload.op, r.workload.tensor_bytes, r.workload.c))
        failed_peers = sum(status != "ok" and who in PEERS for (_, who), status in latest.items())
        found.append(Comparison(environment, ordered, dict(Counter(latest.values())), failed_peers))
    return sorted(found, key=lambda comparison: not comparison.problems)


def rows_by_problem(rows: Iterable[Row]) -> dict[Environment, dict[str, list[Row]]]:
    """The latest environment first."""
    grouped: dict[Environment, dict[str, list[Row]]] = {}
    key = cache(lambda workload: workload.key)  # slow to spell, and a problem has many rows
    for row in rows:
        grouped[row.environment] = problems = grouped.pop(row.environment, {})
        problems.setdefault(key(row.workload), []).append(row)
    return dict(reversed(grouped.items()))


def sizes_by_problem(sizes: Iterable[Size]) -> dict[str, list[Size]]:
    named = defaultdict(list)
    for size in sizes:
        named[size.key].append(size)
    return named


def latest_failures(rows: Iterable[Row]) -> dict[Contender, Row]:
    """A contender whose latest row is a failure cannot win with an earlier time."""
    latest = {row.contender: row for row in rows}
    return {contender: row for contender, row in latest.items() if row.status != "ok"}


def problem_result(rows: list[Row], named: dict[str, list[Size]]) -> ProblemResult | None:
    """From the latest final if there is one: the minimum of a whole search is partly luck."""
    failed = latest_failures(rows)
    timed = [row for row in rows if row.time and row.contender not in failed]
    final = max((row.final for row in timed if row.final and row.params), default=None)
    counted = [row for row in timed if row.final == final]
    times = {row.contender: row.time for row in counted if row.time}
    schedules = {params: time for params, time in times.items() if isinstance(params, ReductionParams)}
    if not schedules:
        return None
    pick = next((row.params for row in reversed(counted) if row.is_pick), None)
    best = min(schedules, key=schedules.__getitem__)
    workload = counted[-1].workload
    return ProblemResult(
        workload=workload,
        sizes=named.get(workload.size_key, [workload.size] if workload.size else []),
        pick=pick,
        best=best,
        heuristic_us=schedules[pick] if pick else None,
        best_us=schedules[best],
        peers_us={name: times[name] for name in PEERS if name in times},
        limit_us=times.get(LIMIT),
        interleaved=final is not None,
        unrivalled={row.params for row in timed} - {None} == {pick},
    )


def _size_class(workload: Workload) -> str:
    return next(name for name, bound in SIZE_CLASSES if workload.tensor_bytes < bound)


def ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a is not None and b else None
