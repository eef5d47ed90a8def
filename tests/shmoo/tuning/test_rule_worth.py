"""benchmarks/rule_worth.py, from finding a rule's trials to timing them on a made-up card."""

import importlib
from pathlib import Path

import pytest

from heuristics import Device, ReductionParams, check, schedule
from heuristics.pick import regimes
from shmoo import Size
from shmoo.workload import DIRECTIONS, workloads

H100 = Device.named("h100")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    return importlib.import_module("rule_worth")


def test_switches_change_nothing_until_one_is_off_and_leave_no_trace(script):
    problems = [workload.problem() for workload in script.drawn_problems("random:4:100", None)]
    usual, code = [schedule(problem, H100) for problem in problems], regimes.classify.__code__
    with script.rule_switches.switches() as switches:
        assert [switches.decide(problem, H100).params for problem in problems] == usual
        number = next(n for n, rule in enumerate(switches.rules) if rule[:2] == ("regime", "short columns"))
        short = Size(200, 4096, op="sum", dims=(0,)).problem("sum", "float16")
        assert switches.decide_without(number, False, short, H100).regime.name == "plain columns"
        assert switches.decide(short, H100).regime.name == "short columns"
    assert regimes.classify.__code__ is code
    assert [schedule(problem, H100) for problem in problems] == usual


def test_exactly_the_trials_are_timed_and_each_rule_gets_a_worth(script, fake, tmp_path, capsys):
    problems = workloads([Size(64, 72, 14, 14), Size(4, 98_304, op="sum", dims=(1,))], DIRECTIONS[:1], None)
    script.find(problems, H100, most_trials=1).save(tmp_path / "trials.json")
    study = script.Study.load(tmp_path / "trials.json")
    changing = [finding for finding in study.findings if finding.changes]
    assert 5 < len(changing) < len(study.findings) / 2
    for (number, params), *others in (finding.trials for finding in changing):
        (workload, pick), other = study.picks[number], ReductionParams.from_dict(params)
        check(workload.problem(), H100, other)
        assert other != pick
        assert not others

    assert not script.time_trials(study, fake.db, None, shown=False).unfinished
    times = {(row.workload, row.params): row.time for row in fake.rows()}
    assert set(times) == {(w, params) for w, each in study.schedules().items() for params in each}
    assert script.time_trials(study, fake.db, None, shown=False).new_rows == 0
    ((_, measured),) = script.slowdowns(study, fake.db)
    assert [len(ratios) for ratios in measured] == [len(finding.trials) for finding in study.findings]
    assert measured[study.findings.index(changing[-1])] == [times[workload, other] / times[workload, pick]]
    assert script.worth(script.Finding("", "", "", changes=50), [2, 8], 100) == pytest.approx(1)
    script.print_findings(study)
    script.print_worth(study, fake.db)
    assert capsys.readouterr().out.count("columns on chip") == 2
