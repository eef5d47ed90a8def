"""The report lists every reduction, and asking for it changes nothing."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

from schedulers import fuser
from tests.conftest import DEVICE
from tests.schedulers.fuser.support import assert_all_taken, checked, decisions, randn, real

OTHERS = {
    "foreach_norm": lambda x, places: torch._foreach_norm([x, x * 2]),
    "topk": lambda x, places: x.topk(2),
    "sort": lambda x, places: x.sort(),
    "median": lambda x, places: x.median(1),
    "cumsum": lambda x, places: x.cumsum(1),
    "logcumsumexp": lambda x, places: x.logcumsumexp(1),
    "index_add": lambda x, places: x.index_add(0, places, x),
    "scatter_add": lambda x, places: x.scatter_add(0, places[:, None].expand_as(x), x),
    "scatter_reduce": lambda x, places: x.scatter_reduce(0, places[:, None].expand_as(x), x, "amax"),
    "embedding_bag": lambda x, places: F.embedding_bag(places[None], x),
}


def test_reductions_that_the_kernels_lack_are_listed_as_left():
    def function(x, places):
        return [call(x + number, places) for number, call in enumerate(OTHERS.values())]

    found = decisions(function, randn(4, 20, grad=False), torch.tensor([0, 1, 1, 3], device=DEVICE))
    assert {decision.op for decision in found} == set(OTHERS)
    lacking = [decision for decision in found if decision.op in ("cumsum", "index_add")]
    assert {(d.taken, d.shape, d.reason) for d in lacking} == {
        (False, (4, 20), "our kernels have no such reduction")
    }


def two_layers(x, weight):
    return F.layer_norm(x @ weight, (6,)) @ weight


def test_the_graph_may_be_retained_after_a_report():
    x, weight = randn(4, 6), randn(6, 6)
    with fuser.report() as report:
        y = torch.compile(two_layers, **real())(x, weight)
    (before,) = report.decisions
    assert before.backward_params
    expected = torch.autograd.grad(two_layers(x, weight).square().sum(), x)
    for _ in range(2):
        found = torch.autograd.grad(y.square().sum(), x, retain_graph=True)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert report.decisions == [before]


def test_a_retained_graph_never_gets_a_cached_backward_that_overwrites_what_it_saved():
    def loss_of(hidden, weight, targets):
        return F.cross_entropy(hidden @ weight.T, targets)

    inputs = randn(14, 8), randn(37, 8), torch.arange(14, device=DEVICE)
    expected = torch.autograd.grad(loss_of(*inputs), inputs[0])
    with fresh_cache():
        with fuser.report():
            loss = torch.compile(loss_of, **real())(*inputs)
        for _ in range(2):
            found = torch.autograd.grad(loss, inputs[0], retain_graph=True)
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_the_decisions_travel_with_cache_artifacts():
    with fresh_cache():
        first = checked(lambda x: x.softmax(1), randn(4, 7), **real())
        artifacts, _ = torch.compiler.save_cache_artifacts()
    torch.compiler.reset()
    counters.clear()
    with fresh_cache():
        torch.compiler.load_cache_artifacts(artifacts)
        second = checked(lambda x: x.softmax(1), randn(4, 7), **real())
    assert counters["inductor"]["fxgraph_cache_miss"] == 0
    assert_all_taken(second)
    assert second == first


@pytest.mark.parametrize(
    ("option", "value"),
    [("numerics", "strict"), ("eager_numerics.division_rounding", True)],
)
def test_all_is_left_under_a_promise_of_inductors(option, value):
    if option not in torch._inductor.list_options():
        pytest.skip("this release of torch has no such option")
    found = decisions(lambda x: F.group_norm(x, 2), randn(2, 4, 6), options={option: value})
    assert found
    assert all(not decision.taken and decision.reason.endswith(option) for decision in found)


def test_caches_may_be_turned_off():
    with torch.compiler.config.patch(force_disable_caches=True):
        assert_all_taken(checked(lambda x: x.softmax(1), randn(4, 9, grad=False), **real()))
