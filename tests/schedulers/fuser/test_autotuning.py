"""max-autotune, with a stand-in for the timer: a kernel's time is whatever the test says."""

from types import SimpleNamespace

import pytest
import torch
from torch._inductor.select_algorithm import get_algorithm_selector_cache

from schedulers import fuser
from schedulers.fuser.autotuning import contest, verdicts
from schedulers.fuser.lower import region_op
from schedulers.fuser.lower.last_resort import ByInductor
from schedulers.fuser.lower.site import Site
from schedulers.runtime.dispatch import Scheduled
from tests.schedulers.fuser.support import assert_same_step, fast, randn, real

DEFAULT_US = 10.0


def averaged(x, average):
    average.lerp_(x.mean(0), 0.25)
    return x - x.amax(0)


def inputs():
    return randn(6, 8, grad=False), randn(8, grad=False)


class Stopwatch:
    """The first call of a heat is the default's."""

    def __init__(self):
        self.heats, self.ran, self.rival_us = [], [], lambda kernel, is_final: 5.0

    def __call__(self, calls, turns):
        kernels = [call.func.__self__ for call in calls]
        self.heats.append(kernels)
        for call in calls:
            call()
        self.ran.clear()
        return [DEFAULT_US, *(self.rival_us(kernel, turns > 1) for kernel in kernels[1:])]


@pytest.fixture
def stopwatch(monkeypatch, tmp_path):
    watch, run = Stopwatch(), Scheduled.run
    monkeypatch.setattr(contest, "can_time", lambda device: True)
    monkeypatch.setattr(contest, "time_us", watch)
    monkeypatch.setattr(contest, "is_capturing", lambda: False)
    monkeypatch.setattr(contest, "RIVALS", 2)
    monkeypatch.setattr(verdicts, "_known", {})
    monkeypatch.setattr(verdicts.compiling, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(
        Scheduled, "run", lambda self, *given: watch.ran.append(self.params) or run(self, *given)
    )
    return watch


@pytest.fixture
def step(monkeypatch):
    """Each call has new sites, as a new process would, and skips Inductor's code."""
    compiled = torch.compile(averaged, **fast())

    def run(mode="max-autotune-no-cudagraphs", static=True):
        monkeypatch.setattr(region_op, "_site", lambda text, dtypes: Site(text, static, mode))
        assert_same_step(compiled, averaged, *inputs())

    return run


def test_the_winner_runs_and_a_second_process_times_nothing(stopwatch, step, tmp_path):
    with fuser.report() as report:
        step()
    (default, winner), heats = stopwatch.heats[-1], len(stopwatch.heats)
    assert stopwatch.ran == [winner.params] != [default.params]
    assert (report.decisions[-1].params, "5.0 µs" in report.decisions[-1].reason) == (winner.params, True)
    verdicts._known.clear()
    step()
    assert (stopwatch.ran[-1], len(stopwatch.heats)) == (winner.params, heats)
    verdicts._known.clear()
    for file in tmp_path.glob("schedulers/tuned/*"):
        file.write_text("[")
    step()
    assert len(stopwatch.heats) == 2 * heats


@pytest.mark.parametrize(
    "rival_us",
    [lambda kernel, is_final: 9.9, lambda kernel, is_final: 11 if is_final else 5],
    ids=["a tie", "luck"],
)
def test_the_default_stays_unless_it_is_clearly_beaten_twice(stopwatch, step, rival_us):
    stopwatch.rival_us = rival_us
    step()
    assert stopwatch.ran == [stopwatch.heats[-1][0].params]


def test_a_candidate_that_writes_nothing_is_never_timed(stopwatch, step, monkeypatch):
    def idle(*given):
        kernel = Scheduled(*given)
        kernel.run = lambda tensors, numbers: None
        return kernel

    monkeypatch.setattr(contest, "Scheduled", idle)
    step()
    assert {len(heat) for heat in stopwatch.heats} == {1}


def test_with_too_little_memory_the_default_runs_and_nothing_is_remembered(stopwatch, step, monkeypatch):
    def full(*given):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(contest, "Copies", full)
    step()
    assert (stopwatch.heats, verdicts._known) == ([], {})


def test_nothing_is_timed_for_changing_sizes_or_in_a_capture(stopwatch, step, monkeypatch):
    step(static=False)
    monkeypatch.setattr(contest, "is_capturing", lambda: True)
    step()
    assert stopwatch.heats == []


def test_inductors_kernels_run_where_they_win(stopwatch, step):
    stopwatch.rival_us = lambda kernel, is_final: 1 if isinstance(kernel, ByInductor) else 20
    with fuser.report() as report:
        step("max-autotune")
    assert (stopwatch.ran, report.decisions[-1].taken) == ([], False)


@pytest.mark.parametrize("tunes", [False, True])
def test_inductors_option_decides_whether_anything_is_timed(stopwatch, tunes):
    def centred(x):
        return x - x.amax(0)

    assert_same_step(torch.compile(centred, **real(max_autotune=tunes)), centred, inputs()[0])
    assert bool(stopwatch.heats) == tunes


def offered(*names):
    """Those of a matrix product's routines that Inductor would time."""
    choices = [SimpleNamespace(name=name) for name in names]
    for narrowed in get_algorithm_selector_cache().preprocessing_fns:
        choices = narrowed(choices)
    return [choice.name for choice in choices]


def test_only_our_compiles_leave_out_the_product_that_copies_its_bias():
    all_three, seen = ("bias_addmm", "addmm", "triton_mm_1"), []

    def look(graph):
        seen.append((offered(*all_three), offered("addmm", "triton_mm_1")))

    options = {"post_grad_custom_pre_pass": look, "fx_graph_cache": False}
    torch.compile(torch.neg, backend=fuser.backend, options=options)(torch.ones(2))
    assert seen == [(["bias_addmm", "triton_mm_1"], ["addmm", "triton_mm_1"])]
    assert offered(*all_three) == list(all_three)
