"""Top-k through the backend, with what comes before and after it, and its gradient."""

from math import inf, nan

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from shmoo.backend_bench.regions.language import layers
from tests.conftest import DEVICE
from tests.schedulers.fuser.support import (
    assert_all_taken,
    assert_same_step,
    checked,
    decisions,
    fast,
    randn,
    real,
)


def softmax_after(x):
    values, places = x.topk(4)
    return torch.zeros_like(x).scatter(-1, places, values.softmax(-1)), places


def in_groups(x):
    scores = x.sigmoid()
    best = scores.view(-1, 4, 6).topk(2, -1)[0].sum(-1).topk(2, -1, sorted=True)[1]
    allowed = torch.zeros_like(scores[:, :4]).scatter(1, best, 1).repeat_interleave(6, 1)
    return scores.gather(1, (scores * allowed).topk(3)[1])


def at_least_the_third(x):
    scores = (x * 1.3).tanh()
    return scores.where(scores >= scores.topk(3)[0][:, -1:], 0)


ROUTERS = {
    "softmax": layers.softmax_router,
    "sigmoid": lambda x: layers.sigmoid_router(x, x.detach()[0] * 0.1),
    "softmax_after": softmax_after,
    "in_groups": in_groups,
    "threshold": at_least_the_third,
    "columns": lambda x: x.exp().topk(2, 0),
    "checkpointed": lambda x: checkpoint(layers.softmax_router, x, use_reentrant=False),
}


@pytest.mark.parametrize("name", ROUTERS)
def test_a_router(name):
    torch.manual_seed(0)
    found = checked(ROUTERS[name], randn(6, 24), widen=True)
    assert_all_taken([decision for decision in found if decision.op == "topk"])


def test_a_softmax_router_is_one_kernel_each_way():
    plans = []
    checked(layers.softmax_router, randn(6, 24), **fast(on_plan=plans.append))
    assert len(plans) == 2


def test_ties_and_nans_give_distinct_places_that_hold_the_values():
    x = torch.tensor([[1, 1, 1, 1, 1], [-inf, 2, -inf, -inf, -inf], [0, nan, inf, nan, 3]], device=DEVICE)
    values, places = torch.compile(lambda x: x.topk(3), **fast())(x.bfloat16())
    torch.testing.assert_close(values, x.bfloat16().topk(3).values, equal_nan=True)
    assert places.tolist() == [[0, 1, 2], [1, 0, 2], [1, 3, 2]]


def test_changing_sizes():
    compiled = torch.compile(softmax_after, dynamic=True, **fast())
    for shape in ((6, 24), (5, 9)):
        assert_same_step(compiled, softmax_after, randn(*shape))


def test_other_kinds_are_left_to_torch():
    found = decisions(lambda x: (x.topk(2, largest=False), x.topk(17), x.long().topk(2)), randn(6, 24))
    assert [decision.taken for decision in found] == [False] * 3


def test_what_is_made_of_the_results_keeps_its_strides():
    def function(x, weights):
        weighted = weights * x.topk(2)[0]
        return weighted, weighted.sum(-1)

    x, weights = randn(4, 3, 12), randn(2, 3, 4).permute(2, 1, 0).detach()
    torch.testing.assert_close(
        torch.compile(function, **fast())(x, weights), function(x, weights), check_stride=True
    )


@pytest.mark.slow
def test_the_reductions_of_one_result_share_no_memory():
    def function(x):
        values = x.topk(1)[0]
        return values, values.sum(-1, keepdim=True), values.amax(-1)

    results = torch.compile(function, **real())(randn(4, 12, grad=False))
    assert len({result.data_ptr() for result in results}) == len(results)
