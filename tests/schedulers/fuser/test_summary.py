"""The report as it prints."""

from xml.etree import ElementTree

import pytest
import torch
from torch import nn

from heuristics import ReductionParams
from schedulers import fuser
from schedulers.fuser import Change, Decision, Report
from schedulers.fuser.partition import candidates
from tests.schedulers.fuser.support import decisions, randn

PARAMS = ReductionParams(fastest_dim=True)


def taken(layer, gain, shape=(4, 6)):
    times = {"predicted_us": 100, "predicted_inductor_us": 100 + gain}
    return Decision(layer, "layer_norm", shape, True, ("add",), params=PARAMS, **times)


def left(layer, shape):
    return Decision(layer, "sum", shape, False, reason=f"the reason of {layer}")


def test_it_leads_with_the_gain_and_the_largest_left_and_groups_layers():
    blocks = [taken(f"h.{number}.mlp.1", 400) for number in range(3)]
    others = [taken("h.3.mlp.1", 5, (4, 7)), left("small", (2, 2)), left("large", (900, 900))]
    lines = str(Report([*others, *blocks], [Change("relu", "a"), Change("relu", "b")])).splitlines()
    assert lines[0].startswith("Predicted gain: 1.21 ms")
    assert lines[0].endswith("4 reductions taken, 2 left.")
    rows = [" ".join(line.split()) for line in lines if line.startswith(" ") and "layer " not in line]
    assert rows == [
        "large 1 sum 900×900",
        "the reason of large",
        "small 1 sum 2×2",
        "the reason of small",
        "h.*.mlp.1 3 layer_norm 4×6 1.20 ms",
        "with add",
        "h.3.mlp.1 1 layer_norm 4×7 5.0 µs",
        "with add",
    ]
    assert "stage relu: 2 places" in lines


def test_schedules_and_further_rows_are_behind_flags():
    report = Report([taken("norm", gain, (4, gain)) for gain in range(1, 13)])
    assert "(10 of 12 rows)" in str(report)
    assert str(PARAMS) not in str(report)
    assert str(report.table(schedules=True, rows=None)).count(f"forward: {PARAMS}") == 12
    with pytest.raises(ValueError, match="rows must be at least 1"):
        report.table(rows=0)


def test_names_stay_text():
    name = "<img src=x>[red]$a$\x1b[2J\n"
    report = Report([taken(name, 1), left(name, (2,))])
    shown = "<img src=x>[red]$a$\\x1b[2J\\n"
    assert all(shown in text and "\x1b" not in text for text in (str(report), str(report.decisions[1])))
    page = ElementTree.fromstring(report._repr_html_().replace("<br>", "<br/>"))
    assert [cell.text for cell in page.iter("td")].count(shown) == 2


def test_each_regions_predicted_times_count_once(monkeypatch):
    cost_of = candidates.cost_of

    def fixed(*arguments):
        cost = cost_of(*arguments)
        return cost._replace(us=3.0, theirs=cost.theirs._replace(us=10.0))

    def two_calls(x):
        return x.amax(1), x.sum(1)

    monkeypatch.setattr(candidates, "cost_of", fixed)
    with fuser.report() as report:
        (norm,) = decisions(nn.Softmax(1), randn(4, 6))
        assert len(decisions(two_calls, randn(4, 6, grad=False))) == 2
    assert (norm.predicted_us, norm.predicted_inductor_us) == (6, 20)  # forward and backward
    assert str(report).startswith("Predicted gain: 21.0 µs")


def test_an_empty_report_says_why():
    with fuser.report() as report:
        torch.zeros(3).sum()
    assert "compiles once" in str(report)
