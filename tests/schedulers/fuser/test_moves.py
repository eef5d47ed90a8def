"""Regions take in the ops that move elements."""

import math
import os
from random import Random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import schedulers
from schedulers.fuser.lower.region_op import OPS
from schedulers.planning.plans import plan_for
from schedulers.runtime.evaluating import evaluate
from tests.conftest import DEVICE
from tests.schedulers.fuser.support import (
    assert_all_taken,
    assert_near,
    checked,
    fast,
    images,
    randn,
    real,
    trained,
)
from tests.schedulers.test_random_params import quick_params


def left_in(graphs):
    """The names of the ops that Inductor still has."""
    calls = (
        n for graph in graphs for n in graph.graph.nodes if n.op == "call_function" and n.target not in OPS
    )
    return {getattr(node.target, "overloadpacket", node.target).__name__ for node in calls}


def places(*shape, below):
    return torch.randint(below, shape, device=DEVICE)


def capped_loss(x, targets):
    x = (x / 3).tanh() * 3
    return F.cross_entropy(x[:, :-1].contiguous().view(-1, x.shape[-1]), targets[:, 1:].reshape(-1))


def chosen_tokens(x, targets):
    return (x[:, 1:-1] / 0.7).log_softmax(-1).gather(-1, targets[:, 2:, None])


def chosen_less_total(x, targets):
    return x[:, :-1].gather(-1, targets[:, 1:, None])[..., 0] - x[:, :-1].logsumexp(-1)


@pytest.mark.parametrize(
    ("loss", "dynamic"),
    [(capped_loss, False), (capped_loss, True), (chosen_tokens, False), (chosen_less_total, False)],
)
def test_shifted_logits_are_read_in_place_and_their_gradient_is_written_whole(loss, dynamic):
    graphs = []
    checked(loss, randn(3, 6, 37), places(3, 6, below=37), **fast(graphs), dynamic=dynamic)
    assert not left_in(graphs) & {"scatter_add", "tanh"}
    assert loss is chosen_less_total or not left_in(graphs) & {"slice_scatter", "exp"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_indexing_each_row_by_its_target_is_a_gather(dynamic):
    def loss(x, targets):
        batch, place = (torch.arange(n, device=DEVICE) for n in targets.shape)
        return x.log_softmax(-1)[batch[:, None], place, targets]

    graphs = []
    checked(loss, randn(3, 6, 37), places(3, 6, below=37) - 20, **fast(graphs), dynamic=dynamic)
    assert not left_in(graphs) & {"index", "index_put", "scatter_add", "exp"}


def test_a_fusion_rolls_a_tensor_along_two_axes():
    x = randn(5, 12, grad=False)
    planned = schedulers.plan(
        schedulers.Fusion("f", y=schedulers.tensor("x").roll(1, 0).roll(-4, 1).softmax()), {"x": x}, 1
    )
    torch.testing.assert_close(planned.run(x=x)["y"], x.roll((1, -4), (0, 1)).softmax(1))


@pytest.mark.parametrize(("window", "loads", "elements"), [((3, 1, 1), 9, 2), ((2, 2, 0), 4, 1.25)])
def test_the_cost_model_sees_a_windows_loads_and_each_byte_once(window, loads, elements):
    x = torch.empty(4, 16, 8, 8).to(memory_format=torch.channels_last)
    (plan,) = schedulers.capture(lambda x: F.avg_pool2d(x, *window).softmax(1), x, force=True)
    assert plan.problem.loaded_itemsizes == (4,) * loads
    assert plan.problem.moved_bytes == elements * x.nbytes
    assert plan.problem.max_vectorize_factor() == 4


PRODUCERS = {
    "cat": lambda x, ids: torch.cat([x, x[:, :3] * 2, -x], 1),
    "constant_pad_nd": lambda x, ids: F.pad(x + 1, (2, -1, 1, 2), value=0.5),
    "slice_scatter": lambda x, ids: x.slice_scatter(x[:, :2] * 3, 1, 1, 5, 2),
    "index": lambda x, ids: (x * 2)[ids[:, :1] % 2, :, ids[:1] - 5],
    "embedding": lambda x, ids: F.embedding(ids, x[0]) * 2,
    "gather": lambda x, ids: x[0].gather(0, ids) * 2,
    "roll": lambda x, ids: x.flatten(1).sin().view_as(x).roll((1, -3), (1, 2)),
    "avg_pool2d": lambda x, ids: F.avg_pool2d(x * 2, 3, 2, 1, ceil_mode=True, count_include_pad=False),
}


@pytest.mark.parametrize("op", PRODUCERS)
def test_a_move_before_a_reduction_joins_its_region(op):
    def function(x, ids):
        moved = PRODUCERS[op](x, ids)
        return moved.softmax(-1) if op != "cat" else moved.var(0)

    graphs = []
    checked(function, randn(2, 6, 8, grad=False), places(3, 4, below=6), **fast(graphs))
    assert not left_in(graphs) & {op, "index", "sin"}


@pytest.mark.skipif(DEVICE == "cuda", reason="a failed assertion ends the process's use of a GPU")
@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, ids: F.embedding(ids, x).sum(-1), (-1, 6, 2**32)),
        (lambda x, ids: F.pad(x[ids], (0, 0, 1, 1)).sum(-1), (-7, 6)),
        (lambda x, ids: (torch.zeros_like(x).scatter_add(1, ids[:, None], x[:, :1]) * x).sum(-1), (-1, 8)),
    ],
)
def test_an_index_out_of_range_raises(function, bad):
    x, ids, graphs = randn(6, 8, grad=False), places(6, below=6), []
    compiled = torch.compile(function, **fast(graphs))
    torch.testing.assert_close(compiled(x, ids), function(x, ids))
    assert not left_in(graphs) & {"embedding", "index", "scatter_add", "gather"}
    for ids[2] in bad:
        with pytest.raises(Exception, match="out of bounds"):
            compiled(x, ids)


def test_a_batch_norm_counts_its_batches_in_its_own_kernel():
    graphs = []
    layers = [
        layer for _ in range(2) for layer in (nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1, bias=False))
    ]
    trained(nn.Sequential(*layers), images(), images(), **fast(graphs))
    assert not left_in(graphs[:1]) & {"copy_", "add"}


@pytest.mark.parametrize("window", [(3, 2, 1), (2, 3, 1, 1, False, True)])
def test_max_pooling_runs_with_the_norm_beside_it(window):
    graphs = []
    layers = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(*window)
    trained(nn.Sequential(*layers), images(size=7), **fast(graphs))
    assert not left_in(graphs) & {"max_pool", "max_pool_backward"}


class PoolMixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.GroupNorm(2, 8), nn.GroupNorm(1, 8)

    def forward(self, x):
        normed = self.first(x)
        return self.second(x + F.avg_pool2d(normed, 3, 1, 1, count_include_pad=False) - normed)


def test_average_pooling_runs_with_the_norms_beside_it():
    graphs = []
    trained(PoolMixer(), images(size=5), **fast(graphs))
    assert not left_in(graphs) & {"avg_pool2d", "avg_pool2d_backward"}


def test_ties_nans_and_infinities_win_a_window_as_in_torch():
    def function(x):
        return F.max_pool2d(F.group_norm(x, 8) + 0, 3, 2, 1), F.max_pool2d(x * 2, (3, 2), 2, 1).softmax(1)

    x, graphs = torch.randint(-2, 3, (2, 8, 7, 6), device=DEVICE).float(), []
    x[0, 0], x[1, 1, 2:4, 3] = -math.inf, math.nan
    checked(function, x, **fast(graphs))
    assert not [name for name in left_in(graphs) if "pool" in name]


@pytest.mark.slow
@pytest.mark.parametrize("exclude", [[], ["regions"]])
def test_a_stem_takes_the_same_step_through_inductor(exclude):
    layers = nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8), nn.LeakyReLU(), nn.MaxPool2d(3, 2, 1)
    x, how = images(layout=torch.contiguous_format, size=9), real(**{"schedulers.exclude": exclude})
    trained(nn.Sequential(*layers), x, layout=torch.contiguous_format, **how)


def rolled_and_joined(x):
    joined = torch.cat([x.roll(2, 1), F.pad(x, (1, -1))], 1)
    return F.batch_norm(joined, None, None, training=True), F.pad(x, (0, 0, 2, 1)).softmax(-1)


@pytest.mark.parametrize(
    "model",
    [
        lambda: nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        PoolMixer,
        lambda: rolled_and_joined,
    ],
    ids=["stem", "mixer", "joined"],
)
def test_moves_give_the_same_under_any_schedule(model):
    random, plans = (
        Random(os.environ.get("PROPERTY_SEED", 0)),
        schedulers.capture(model(), images(size=6).cpu(), force=True),
    )
    assert any(operand.table for plan in plans for operand in plan.problem.operands)
    for plan in plans:
        fusion, subject = plan.fusion, plan.subject
        inputs = {
            t.name: (torch.rand(t.span, device=DEVICE) * 8 + 0.5)
            .to(getattr(torch, t.dtype))
            .as_strided(t.shape, t.strides)
            for t in plan.layouts
            if t.name in fusion.inputs
        }
        expected = evaluate(fusion, subject.axis_sets, inputs, {}, torch.float64, subject.shape)
        for _ in range(int(os.environ.get("PROPERTY_EXAMPLES", 24)) // 8):
            params = quick_params(random, plan.problem, plan.device)
            given = {
                name: tensor.clone() if name in fusion.outputs else tensor for name, tensor in inputs.items()
            }
            found = plan_for(subject, plan.device, params, {}).run(**given)
            assert_near(
                list(found.values()), [expected[n].expand_as(t).to(t.dtype) for n, t in found.items()]
            )


@pytest.mark.parametrize(
    "pool", [nn.AvgPool2d(5, 1, 2), nn.MaxPool2d(2, 1, dilation=2)], ids=["large", "dilated"]
)
def test_other_windows_stay_with_inductor(pool):
    graphs = []
    found = checked(lambda x: pool(F.group_norm(x, 2)).softmax(-1), images(size=5).detach(), **fast(graphs))
    assert_all_taken(found)
    assert [name for name in left_in(graphs) if "pool" in name]
