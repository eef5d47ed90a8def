"""A frame's rows, problem by problem: what plots, the report and replay all start from."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from heuristics import ReductionParams
from shmoo.results.comparison import ProblemResult, latest_failures, problem_result, rows_by_problem
from shmoo.results.frame import rows_of
from shmoo.results.row import Contender, Environment, Row
from shmoo.workload import Workload

Times = dict[ReductionParams, float]


@dataclass(frozen=True)
class Recorded:
    """The rows of one problem in one environment, oldest first."""

    rows: list[Row]
    label: str

    @property
    def environment(self) -> Environment:
        return self.rows[-1].environment

    @property
    def workload(self) -> Workload:
        return self.rows[-1].workload

    @property
    def name(self) -> str:
        return f"{self.workload} ({self.label})" if self.label else str(self.workload)

    @cached_property
    def result(self) -> ProblemResult | None:
        """As `compare` has it. None if no schedule has a time."""
        return problem_result(self.rows, {})

    @cached_property
    def failures(self) -> dict[Contender, Row]:
        return latest_failures(self.rows)

    @cached_property
    def pick(self) -> ReductionParams | None:
        """The latest one, even if it failed or has no time."""
        return next((row.params for row in reversed(self.rows) if row.is_pick), None)

    @cached_property
    def rounds(self) -> dict[int | None, Times]:
        """Times that compare with each other: each final, the latest first, and then the search as None."""
        found: dict[int | None, Times] = defaultdict(dict)
        for row in self.rows:
            if row.params and row.time and row.params not in self.failures:
                found[row.final][row.params] = row.time
        return dict(sorted(found.items(), key=lambda entry: -(entry[0] or 0)))

    @property
    def widest_round(self) -> Times:
        """The search, or else the latest final: a benchmark makes no search."""
        return self.rounds.get(None) or next(iter(self.rounds.values()), {})

    @property
    def contested(self) -> bool:
        """Whether several schedules were timed."""
        return len({params for times in self.rounds.values() for params in times}) > 1


def results_of(problems: Iterable[Recorded]) -> list[ProblemResult]:
    return [problem.result for problem in problems if problem.result]


def recorded(frame: pd.DataFrame) -> dict[Environment, list[Recorded]]:
    """Environments in the order of `compare`, and in each the family with the most problems first."""
    grouped = rows_by_problem(rows_of(frame))
    labels = dict(zip(frame["problem"], frame["label"].fillna(""), strict=True))
    found = {}
    for environment, groups in grouped.items():
        problems = [Recorded(rows, str(labels.get(key, ""))) for key, rows in groups.items()]
        counts = Counter(problem.workload.family for problem in problems)
        found[environment] = sorted(problems, key=lambda problem: -counts[problem.workload.family])
    return dict(sorted(found.items(), key=lambda entry: not results_of(entry[1])))
