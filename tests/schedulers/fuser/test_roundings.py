"""A value that meets its own reduction again has the same bits both times, whoever works it out."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.conftest import DEVICE
from tests.schedulers.fuser.support import assert_all_taken, checked, fast, randn, real, step


def shifted_and_padded(x):
    t = x.sigmoid()
    return F.pad((t - t.amin(-1, keepdim=True)).sqrt(), (1, 1))


def scaled_on_both_sides(x):
    t = x.sigmoid()
    return F.pad((2 * t.amax(-1, keepdim=True) - 2 * t).sqrt(), (1, 1))


def shifted_before_another_use(x):
    t = x.sigmoid()
    early = t.flip(-1).cumsum(0)
    return (t.amax(-1, keepdim=True) - t).flip(0).sqrt(), early


def shifted_in_pieces(x):
    t = x.sigmoid()
    return [(piece - t.amin(-1, keepdim=True)).flip(0).sqrt() for piece in t.split([100, 200], 1)]


def rank_of_the_first(x):
    t = x.sigmoid()
    return (t > t[:, :1]).sum(-1), (t >= t.gather(1, torch.ones_like(t[:, :1], dtype=torch.long))).sum(-1)


def peaks_of_an_image(x):
    t = x.sigmoid()[None]
    return (t == F.max_pool2d(t, 3, 1, 1)).sum(-1)


def certain_log_probabilities(x):
    return F.pad((-(x.sigmoid().pow(40) * 3000).log_softmax(-1)).sqrt() >= 0, (1, 1))


@pytest.mark.parametrize(
    "function",
    [
        shifted_and_padded,
        scaled_on_both_sides,
        shifted_before_another_use,
        shifted_in_pieces,
        rank_of_the_first,
        peaks_of_an_image,
        certain_log_probabilities,
    ],
)
def test_within_a_graph(function):
    assert any(d.taken for d in checked(function, randn(64, 300, grad=False), tolerance=2e-3))


def largest_of_each_segment(x):
    t = F.silu(F.layer_norm(x, x.shape[1:]))
    segments = (torch.arange(len(x), device=x.device) // 4)[:, None].expand_as(t)
    return t.new_zeros(len(x) // 4, t.shape[1]).scatter_reduce(0, segments, t, "amax", include_self=False)


def largest_of_each_column(x):
    return F.silu(F.layer_norm(x, x.shape[1:])).amax(0)


def largest_beyond_a_checkpoint(x):
    return checkpoint(lambda x: F.silu(F.layer_norm(x, x.shape[1:])), x, use_reentrant=False).amax(0)


def distance_to_the_least(x):
    t = x.sigmoid()
    return (t - t.amin(-1, keepdim=True).detach() > 0) * x


@pytest.mark.parametrize(
    "function",
    [largest_of_each_segment, largest_of_each_column, largest_beyond_a_checkpoint, distance_to_the_least],
)
def test_across_autograd(function):
    assert any(d.taken for d in checked(function, randn(16, 40)))


def large_halves():
    return [(randn(8, 200, grad=False) + 30).bfloat16().requires_grad_() for _ in range(2)]


def loss_of_a_sum(a, b):
    return F.cross_entropy((a + b).float(), torch.arange(len(a), device=DEVICE), reduction="sum")


def test_a_saved_value_is_reduced_as_it_is_saved():
    inputs = large_halves()
    found, expected = step(torch.compile(loss_of_a_sum, **fast()), *inputs), step(loss_of_a_sum, *inputs)
    torch.testing.assert_close(found, expected, rtol=0.01, atol=1e-4)


def loss_beside_its_logits(a, b):
    logits = a + b[0]
    return F.cross_entropy(
        logits.float(), torch.arange(len(a), device=DEVICE), reduction="sum"
    ), logits.detach()


def loss_with_a_further_class(a, b):
    logits = F.pad(a * 1.7 + b[0], (0, 1)).float()
    return F.cross_entropy(logits, torch.arange(len(a), device=DEVICE), reduction="sum"), None


@pytest.mark.parametrize("function", [loss_beside_its_logits, loss_with_a_further_class])
def test_the_probabilities_in_backward_add_up_to_one(function):
    a, b = large_halves()
    loss, _ = torch.compile(function, **real())(a, b)
    loss.backward()
    assert a.grad.float().sum(1).abs().max() < 0.02


def test_a_softmaxs_input_is_still_not_saved():
    graphs = []
    found = checked(lambda x: (30 * (x / 30).tanh()).logsumexp(-1), randn(8, 200), **fast(graphs))
    assert_all_taken(found)
    saved = graphs[0].graph.output_node().all_input_nodes
    assert [node.op for node in saved if node.meta["val"].numel() == 8 * 200] == ["placeholder"]
