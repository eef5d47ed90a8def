"""A residual sum that Inductor's norm works out from a region's result."""

import pytest

from schedulers import fuser
from schedulers.fuser import aten
from schedulers.fuser.partition import policy
from tests.schedulers.fuser.support import checked, fast, randn, real


@pytest.fixture(autouse=True)
def leave_maxima(monkeypatch):
    unable = policy.unable

    def but_for_maxima(seed, settings):
        return "it is a maximum" if aten.op_of(seed) is aten.aten.amax else unable(seed, settings)

    monkeypatch.setattr(policy, "unable", but_for_maxima)


def layers(x, gate, weight, returned):
    first = x + gate * (x @ weight)
    term = (first * first.square().mean(-1, True).rsqrt()) @ weight
    second = first + gate * term
    branch = gate * ((second.square().amax(-1, True) * x) @ weight)
    return {"sum": (second + branch,), "term": (second + branch, term), "branch": (branch,)}[returned]


def is_stored(returned, **how):
    inputs = randn(6, 16, grad=False), randn(16, grad=False), randn(16, 16, grad=False)
    with fuser.report() as report:
        checked(lambda *given: layers(*given, returned), *inputs, **how)
    return "residuals" in {change.stage for change in report.changes}


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_is_stored_if_a_later_layer_would_need_its_terms(dynamic):
    assert is_stored("sum", **fast(), dynamic=dynamic)


@pytest.mark.parametrize("returned", ["term", "branch"])
def test_it_is_left_if_that_would_free_nothing(returned):
    assert not is_stored(returned)


def test_inductor_computes_the_same_from_the_stored_sum():
    assert is_stored("sum", **real())
