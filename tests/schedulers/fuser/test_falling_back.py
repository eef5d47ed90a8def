"""A region runs whatever becomes of its kernel, and at whatever sizes."""

import pytest
import torch
import torch.nn.functional as F

from schedulers import fuser
from schedulers.runtime.compiler import Unrunnable
from schedulers.runtime.launch import Launcher
from tests.schedulers.fuser.support import assert_all_taken, assert_same_step, checked, fast, randn, real


def norm(x, weight):
    return F.layer_norm(x, weight.shape, weight)


def refuse(monkeypatch, test):
    load = Launcher.__init__

    def refusing(self, program, device):
        if test(program):
            raise Unrunnable("it needs too much")
        load(self, program, device)

    monkeypatch.setattr(Launcher, "__init__", refusing)


def test_the_report_has_the_schedule_that_ran(monkeypatch):
    refuse(monkeypatch, lambda program: program.code.register_limit < 255)
    (decision,) = checked(norm, randn(4, 64, grad=False), randn(64, grad=False))
    assert (decision.taken, decision.params.register_limit) == (True, 255)
    assert decision.reason == "it fell back to a simpler schedule at 4×64: it needs too much"


def test_inductor_runs_a_region_that_has_no_schedule(monkeypatch, caplog):
    refuse(monkeypatch, lambda program: True)
    found = checked(norm, randn(5, 24), randn(24), **real())
    assert found
    assert all(not d.taken and d.reason.endswith("it needs too much") for d in found)
    assert "Inductor runs fused_layer_norm at 5×24" in caplog.text


def test_a_new_size_falls_back_in_the_middle_of_a_run(monkeypatch):
    def averaged(x, average):
        average.lerp_(x.mean(0), 0.25)
        return x - x.amax(0)

    compiled = torch.compile(averaged, dynamic=True, **fast())
    with fuser.report() as report:
        assert_same_step(compiled, averaged, randn(6, 8, grad=False), randn(8, grad=False))
        assert_all_taken(report.decisions)
        refuse(monkeypatch, lambda program: True)
        for _ in range(2):
            assert_same_step(compiled, averaged, randn(11, 8, grad=False), randn(8, grad=False))
    assert all("no kernel of ours runs at 11×8" in decision.reason for decision in report.decisions)


@pytest.mark.parametrize(
    "function",
    [norm, lambda x, weight: (x * weight).mean(0), lambda x, weight: (x + weight).softmax(-1).sum()],
    ids=["rows", "columns", "all"],
)
def test_a_batch_may_be_empty_or_of_one(function):
    with torch.fx.experimental._config.patch(backed_size_oblivious=True), fuser.report() as report:
        compiled = torch.compile(function, **real() if function is norm else fast())

        def with_any_rows(x, weight):
            torch._dynamo.maybe_mark_dynamic(x, 0)
            return compiled(x, weight)

        for rows in (5, 0, 1):
            assert_same_step(with_any_rows, function, randn(rows, 8), randn(8))
    assert report.decisions[0].taken
