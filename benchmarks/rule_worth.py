"""What each rule and regime of the heuristics is worth, on problems that nobody chose.

python benchmarks/rule_worth.py find trials.json --card h100    # no GPU: which picks each rule changes
python benchmarks/rule_worth.py time trials.json rules.sqlite   # on that card: both picks, in one final
python benchmarks/rule_worth.py show trials.json rules.sqlite   # no GPU: what each rule is worth

`rule_switches.py` says what a rule is. A *trial* is one problem with the pick that it gets without one rule.
Rules are switched off one at a time, so two that back each other up both seem worthless.
"""

import argparse
import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import rule_switches
from rule_switches import KINDS

import shmoo
from heuristics import Device, ReductionParams, check
from heuristics.model.legality import RULES
from shmoo.cli.options import device_named
from shmoo.results.recorded import recorded
from shmoo.settings import Settings
from shmoo.sizes.dice import Dice
from shmoo.sizes.plans import chosen_plans
from shmoo.terminal import table_text
from shmoo.tuning.measurer import Measurer
from shmoo.tuning.outcome import SweepResult
from shmoo.tuning.session import Session
from shmoo.workload import DIRECTIONS, Workload, workloads

LONGEST_NAME = 90


@dataclass
class Finding:
    """For one rule. The counts are of problems."""

    kind: str
    name: str
    place: str
    applies: int = 0
    changes: int = 0
    breaks: int = 0
    """With no pick at all without the rule."""
    trials: list[tuple[int, dict]] = field(default_factory=list)
    """A problem's number, and its params without the rule."""


@dataclass
class Study:
    card: str
    problems: int
    findings: list[Finding]
    picks: dict[int, tuple[Workload, ReductionParams]]
    """Of the problems that have a trial, by their numbers."""

    def save(self, path: Path) -> None:
        picks = [(number, workload, pick.to_dict()) for number, (workload, pick) in self.picks.items()]
        findings = list(map(asdict, self.findings))
        path.write_text(json.dumps(vars(self) | {"findings": findings, "picks": picks}))

    @staticmethod
    def load(path: Path) -> "Study":
        try:
            data = json.loads(path.read_bytes())
            picks = {number: (Workload(*w), ReductionParams.from_dict(p)) for number, w, p in data["picks"]}
            findings = [Finding(**each) for each in data["findings"]]
            return Study(data["card"], data["problems"], findings, picks)
        except (ValueError, LookupError, TypeError):
            raise ValueError(f"{path} is not a file of trials that `find` wrote") from None

    def schedules(self) -> dict[Workload, set[ReductionParams]]:
        """All that must be timed."""
        found = {workload: {pick} for workload, pick in self.picks.values()}
        for number, params in (trial for finding in self.findings for trial in finding.trials):
            found[self.picks[number][0]].add(ReductionParams.from_dict(params))
        return found


def find(problems: Sequence[Workload], device: Device, most_trials: int) -> Study:
    """A rule's trials are the first problems that it changes, so `problems` must be in a random order."""
    with rule_switches.switches() as switches:
        findings = [Finding(*rule) for rule in switches.rules]
        usual = [
            (problem, switches.decide(problem, device).params, set(switches.answers))
            for problem in map(Workload.problem, problems)
        ]
        counts = Counter(answer for _, _, answers in usual for answer in answers)
        for rule, finding in enumerate(findings):
            off = finding.kind == "question" and counts[rule, True] > counts[rule, False]
            for number, (problem, pick, answers) in enumerate(usual):
                if (rule, not off) not in answers:
                    continue
                finding.applies += 1
                try:
                    other = switches.decide_without(rule, off, problem, device).params
                except Exception:  # later steps may rely on the rule, and then fail in any way
                    finding.breaks += 1
                    continue
                if other != pick:
                    finding.changes += 1
                    if len(finding.trials) < most_trials:
                        finding.trials.append((number, other.to_dict()))
    tried = sorted({number for finding in findings for number, _ in finding.trials})
    return Study(device.name, len(problems), findings, {n: (problems[n], usual[n][1]) for n in tried})


def drawn_problems(suite: str, plans: Path | None) -> list[Workload]:
    """In an order that has nothing to do with their kind or size."""
    chosen = shmoo.shapes(suite=suite) if plans is None else chosen_plans(plans, suite)
    dice = Dice(suite)
    return sorted(workloads(chosen, DIRECTIONS, None), key=lambda workload: dice.share(workload.key))


def print_findings(study: Study) -> None:
    kinds = Counter(finding.kind for finding in study.findings)
    print(
        f"heuristics/pick has {len(rule_switches.regimes())} regimes, {kinds['question']} questions, "
        f"{kinds['branch']} branches and {len(rule_switches.constants())} constants. "
        f"There are {len(RULES)} legality rules.\nOf {study.problems:,} problems on {study.card}:"
    )
    rows = [
        (f.kind, f.place, *map(str, (f.applies, f.changes, f.breaks)), f.name[:LONGEST_NAME])
        for f in sorted(study.findings, key=lambda f: (KINDS.index(f.kind), f.changes + f.breaks, f.applies))
    ]
    print(table_text(rows, ("", "", "applies to", "changes", "is needed by", "rule"), words=(0, 1, 5)))
    idle = Counter(f.kind for f in study.findings if not f.changes and not f.breaks)
    print("These change no pick:", ", ".join(f"{idle[k]} of {kinds[k]} of the kind {k}" for k in KINDS))
    schedules = study.schedules()
    print(f"To time: {sum(map(len, schedules.values()))} schedules of {len(schedules)} problems.")


def time_trials(study: Study, db: Path, budget: float | None, shown: bool = True) -> SweepResult:
    """With no search and no peers. The same call resumes."""
    schedules = study.schedules()

    def entrants(measurer: Measurer, workload: Workload) -> Iterator[ReductionParams]:
        for params in schedules[workload]:
            with suppress(ValueError):  # it was picked for another card, and this one cannot run it
                check(workload.problem(), measurer.device, params)
                yield params

    settings, refusal = Settings(peers=False, budget=budget), "timing needs a GPU, and none is visible"
    return Session(
        list(schedules), db, settings, shown=shown, entrants=entrants, refusal_with_no_gpu=refusal
    ).run()


def slowdowns(study: Study, db: Path) -> Iterator[tuple[str, list[list[float]]]]:
    """For each card, and in it for each rule: its trials' times over their picks', from the same round."""
    for environment, problems in recorded(shmoo.load(db)).items():
        rounds = defaultdict(list, {p.workload.key: list(p.rounds.values()) for p in problems})

        def ratios(finding: Finding, rounds: dict = rounds) -> Iterator[float]:
            for number, params in finding.trials:
                (workload, pick), other = study.picks[number], ReductionParams.from_dict(params)
                if both := [times for times in rounds[workload.key] if pick in times and other in times]:
                    yield both[0][other] / both[0][pick]

        yield str(environment), [list(ratios(finding)) for finding in study.findings]


def worth(finding: Finding, ratios: Sequence[float], problems: int) -> float:
    """The share by which the geometric mean of all problems' times would grow without the rule."""
    return statistics.geometric_mean(ratios) ** (finding.changes / problems) - 1


def print_worth(study: Study, db: Path) -> None:
    for where, measured in slowdowns(study, db):
        pairs = list(zip(study.findings, measured, strict=True))
        timed = sorted(((worth(f, r, study.problems), f, r) for f, r in pairs if r), key=lambda row: row[0])
        rows = [
            (
                *(f.kind, f.place, str(f.changes), f"{len(ratios)}/{len(f.trials)}"),
                *(f"{of(ratios):.3f}" for of in (statistics.geometric_mean, min, max)),
                *(f"{share:+.3%}", f.name[:LONGEST_NAME]),
            )
            for share, f, ratios in timed
        ]
        headers = ("", "", "changes", "timed", "geometric mean", "least", "most", "worth", "rule")
        print(
            f"{where}, with picks for {study.card}. Times are without the rule, over those with it.\n"
            f"Worth is an estimate: the timed trials' mean, spread over all {study.problems:,} problems.",
            table_text(rows, headers, words=(0, 1, 8)),
            f"{sum(bool(f.trials) and not ratios for f, ratios in pairs)} rules have only untimed trials.",
            sep="\n",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    steps = parser.add_subparsers(dest="step", required=True)
    finding, timing, showing = map(steps.add_parser, ("find", "time", "show"))
    for step in (finding, timing, showing):
        step.add_argument("trials", type=Path)
    for step in (timing, showing):
        step.add_argument("db", type=Path)
    finding.add_argument("--suite", default="random:0:3000")
    finding.add_argument("--plans", type=Path, help="the zoo's, to draw a third of the problems from")
    finding.add_argument("--card", default="h100", help="a name, a profile's file, or live")
    finding.add_argument("--each", type=int, default=6, help="the most trials of one rule")
    timing.add_argument("--budget", type=float, help="seconds; run it again to go on")
    given = parser.parse_args()
    try:
        if given.step == "find":
            if given.trials.exists():
                Study.load(given.trials)  # only an earlier file of trials is replaced
            study = find(drawn_problems(given.suite, given.plans), device_named(given.card), given.each)
            study.save(given.trials)
            print_findings(study)
            return
        study = Study.load(given.trials)
        if given.step == "time":
            result = time_trials(study, given.db, given.budget)
            print(
                f"{len(result.unfinished)} problems are unfinished, and {len(result.skipped)} were skipped."
            )
        print_worth(study, given.db)
    except (ValueError, OSError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
