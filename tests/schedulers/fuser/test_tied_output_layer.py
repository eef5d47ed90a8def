"""The two gradients of a weight that the embedding and the output layer share, with the logits whole."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from heuristics import Device
from schedulers import fuser
from tests.conftest import DEVICE
from tests.schedulers.fuser.support import assert_same_step, fast, randn, real

SMALL_L2 = replace(Device.named("h100"), l2_bytes=64)


def tied(weight, tokens):
    hidden = F.embedding(tokens, weight, padding_idx=2).sin()
    return F.linear(hidden, weight * 2)


def stages(function, *inputs, **how):
    with fuser.report() as report:
        assert_same_step(torch.compile(function, **how), function, *inputs, tolerance=1e-5, widen=True)
    return {change.stage for change in report.changes}


def repeating_tokens(count=6):
    return torch.arange(count, device=DEVICE) % 4


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_embeddings_rows_are_added_in_place_and_the_weights_copy_is_freed_first(dynamic):
    graphs = []
    found = stages(tied, randn(40, 8), repeating_tokens(), **fast(graphs, card=SMALL_L2), dynamic=dynamic)
    assert {"added_scatters", "product_order"} <= found
    backward = graphs[-1].graph
    products = backward.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    assert [int(node.meta["val"].shape[0]) for node in products] == [6, 40]
    assert all(node.meta["val"].dim() < 2 for node in backward.nodes if "full" in node.name)


def test_with_more_rows_than_the_weight_the_order_stays():
    assert "product_order" not in stages(tied, randn(40, 8), repeating_tokens(50), **fast(card=SMALL_L2))


def scattered(base, values, index, start=0.0, accumulate=True):
    zeros = torch.full(base.shape, start, dtype=values.dtype, device=DEVICE)
    return base + zeros.index_put((index,), values, accumulate)


@pytest.mark.parametrize("options", [{"start": 1.0}, {"accumulate": False}])
def test_other_scatters_stay(options):
    inputs = randn(5, 3, grad=False), randn(4, 3, grad=False), repeating_tokens(4)
    assert "added_scatters" not in stages(lambda *given: scattered(*given, **options), *inputs, **fast())


@pytest.mark.slow
def test_a_term_that_others_can_see_is_not_written_to():
    def twice(base, values, index):
        doubled = base * 2
        return scattered(base, values, index), scattered(doubled, values, index), doubled

    inputs = randn(5, 3, grad=False), randn(6, 3, grad=False), repeating_tokens()
    assert "added_scatters" in stages(twice, *inputs, **real())
