"""`enable` puts our stages into compiles that know nothing of them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import fresh_cache

import schedulers
from schedulers import fuser
from tests.conftest import DEVICE
from tests.schedulers.fuser.support import assert_all_taken, assert_near, checked, randn, real
from tests.schedulers.fuser.test_composition import _process_group  # noqa: F401

PRE_GRAD, POST_GRAD = "pre_grad_custom_pass", "post_grad_custom_post_pass"
STOCK = {"backend": "inductor"}


@pytest.fixture(autouse=True)
def _enabled():
    schedulers.enable(force=True)
    yield
    schedulers.disable()


def softmax(x):
    """All of it is one region, so Inductor has no C++ to compile."""
    return x.softmax(1)


class Counting(CustomGraphPass):
    def __init__(self):
        self.graphs = []

    def __call__(self, graph):
        self.graphs.append(str(graph))

    def uuid(self):
        return "counting"

    def __deepcopy__(self, memo):
        return self


def test_a_warm_cache_keeps_each_setting_apart_and_gives_the_report():
    found, hits = [], []
    with fresh_cache():
        for cooperative in (True, True, False):
            torch.compiler.reset()
            counters.clear()
            schedulers.enable(force=True, cooperative=cooperative)
            found.append(checked(softmax, randn(4, 6), **STOCK))
            hits.append(counters["aot_autograd"]["autograd_cache_hit"])
    assert hits == [0, 1, 0]
    assert_all_taken(found[0])
    assert found[0][0].backward_params
    assert found[1] == found[0]


def test_disable_gives_stock_back_with_the_caches_that_it_had():
    def hits():
        torch.compiler.reset()
        counters.clear()
        with fuser.report() as report:
            torch.compile(torch.mm)(x, x)
        return counters["inductor"]["fxgraph_cache_hit"], report.decisions

    x = randn(4, 4, grad=False)
    with fresh_cache():
        hits()
        schedulers.disable()
        assert [hits(), hits()] == [(0, []), (1, [])]
    assert config.pre_grad_custom_pass is None


@pytest.mark.parametrize("when", ["before", "after", "in options"])
def test_the_users_passes_are_kept_and_see_torchs_ops(when):
    own = {PRE_GRAD: Counting(), POST_GRAD: Counting()}
    if when == "before":
        schedulers.disable()
    with fresh_cache(), config.patch({} if when == "in options" else own):
        if when == "before":
            schedulers.enable(force=True)
        options = own if when == "in options" else None
        assert_all_taken(checked(softmax, randn(4, 6, grad=False), **STOCK, options=options))
        schedulers.disable()
        assert config.pre_grad_custom_pass is (None if options else own[PRE_GRAD])
    assert config.pre_grad_custom_pass is None
    for each in own.values():
        (graph,) = each.graphs
        assert "schedulers" not in graph


def test_another_thread_gets_it_too():
    with ThreadPoolExecutor(1) as elsewhere:
        assert_all_taken(elsewhere.submit(checked, softmax, randn(4, 7, grad=False), **STOCK).result())


def test_a_backward_that_is_compiled_after_disable_follows_its_forward():
    x = randn(4, 9)
    y = torch.compile(softmax)(x)
    schedulers.disable()
    with fuser.report() as report:
        found = torch.autograd.grad(y, x, x.detach())
    assert_near(found, torch.autograd.grad(softmax(x), x, x.detach()))
    assert [bool(decision.backward_params) for decision in report.decisions] == [True]


@pytest.mark.usefixtures("_process_group")
def test_each_graph_of_distributed_data_parallel_keeps_its_own_backward():
    class Chain(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = layer(x)
            return x

    layers = [each for _ in range(3) for each in (nn.Linear(600, 600, bias=False), nn.Softmax(1))]
    parallel = nn.parallel.DistributedDataParallel(Chain(*layers).to(DEVICE), bucket_cap_mb=1)
    y = torch.compile(parallel)(x := randn(2, 600))
    with fuser.report() as report:
        y.backward(x.detach())
    assert [(d.layer, bool(d.backward_params)) for d in report.decisions] == [(n, True) for n in "531"]


def test_the_backends_own_options_come_first_and_the_stages_run_once():
    schedulers.enable(force=True, exclude=["regions"])
    (decision,) = checked(softmax, randn(4, 5, grad=False), **real())
    assert decision.taken


def test_a_module_that_compiles_itself():
    class Block(nn.Module):
        def forward(self, x):
            return softmax(x)

    block = Block()
    block.compile()
    with fuser.report() as report:
        block(randn(4, 3, grad=False))
    assert_all_taken(report.decisions)


def test_a_bad_keyword_is_named_at_once():
    with pytest.raises(TypeError, match="no option fast: the backend's own are cooperative, "):
        schedulers.enable(fast=True)
