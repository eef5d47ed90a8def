"""Rewritten timm blocks train as the originals do."""

from contextlib import suppress

import pytest
import torch
from timm.layers import BatchNormAct2d, LayerNorm2d
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch.utils.checkpoint import checkpoint

from schedulers import fuser
from schedulers.ops import operator
from schedulers.torch_internals import compiling_backward_at_once
from tests.schedulers.fuser.support import (
    Stop,
    assert_same_step,
    bottleneck,
    checked,
    decisions,
    followed,
    images,
    inverted_residual,
    rewriting,
    stop,
    summary,
    twins,
)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False)


def test_a_resnet_block():
    found = checked(followed(bottleneck()))
    assert summary(found) == [("0.bn1", "relu"), ("0.bn2", "relu"), ("0.bn3", "add", "relu")]


def test_an_efficientnet_block():
    found = checked(followed(inverted_residual()))
    assert summary(found) == [("0.bn1", "silu"), ("0.bn2", "silu"), ("0.bn3", "add")]
    assert ["never stored" in decision.reason for decision in found] == [False, True, False]


def test_a_contiguous_model():
    model = followed(nn.BatchNorm2d(2), nn.ReLU(inplace=True), channels=2)
    found = checked(
        model, images(layout=torch.contiguous_format)[:, :2].clone(), layout=torch.contiguous_format
    )
    assert summary(found) == [("0", "relu")]
    assert found[0].params.fastest_dim


@pytest.mark.parametrize(("layer", "name"), [(nn.Hardswish, "hardswish"), (nn.ReLU6, "relu6")])
def test_clamped_activations_beyond_both_kinks(layer, name):
    model, eager = twins(followed(BatchNormAct2d(8, act_layer=layer)))
    for twin in (model, eager):
        nn.init.constant_(twin[0].weight, 4)
    assert summary(decisions(model, images())) == [("0", name)]
    assert_same_step(torch.compile(model, backend=rewriting()), eager, images())


def test_two_norms_that_are_added_are_both_applied_by_inductor():
    found = decisions(twins(followed(bottleneck(downsample=True)))[0], images())
    assert summary(found)[2:] == [("0.bn3",), ("0.downsample.1",)]


def test_the_other_norms_when_forced():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.group, self.layer, self.rms = nn.GroupNorm(2, 8), LayerNorm2d(8), nn.RMSNorm(8)
            self.conv = nn.Conv2d(8, 8, 3, padding=1)

        def forward(self, x):
            y = self.layer(self.conv(nn.functional.silu(self.group(x) + x)))
            return self.rms(y.permute(0, 2, 3, 1))

    assert summary(checked(Block())) == [("group", "add", "silu"), ("layer",), ("rms",)]


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_smaller_last_batch_and_dynamic_shapes(dynamic):
    model = followed(BatchNormAct2d(8, act_layer=nn.Hardswish))
    found = checked(model, images(5), images(3), images(2), dynamic=dynamic)
    assert [(d.taken, d.shape[0]) for d in found] == [(True, 5), (True, 3)][: 1 if dynamic else 2]


def test_a_cumulative_average_and_then_eval_mode():
    model, eager = twins(BatchNormAct2d(8, momentum=None))
    compiled = torch.compile(model, backend=rewriting())
    with fuser.report() as report:
        for _ in range(3):
            assert_same_step(compiled, eager, images())
        assert_same_step(compiled.eval(), eager.eval(), images())
    assert (report.decisions[0].taken, report.decisions[-1].taken) == (True, False)
    assert model.num_batches_tracked == 3


def test_a_checkpointed_block_updates_its_statistics_once_a_call():
    block = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1))
    model, eager = twins(Checkpointed(block))
    partitioned = aot_autograd(
        fw_compiler=lambda module, _: module, partition_fn=min_cut_rematerialization_partition
    )
    compiled = torch.compile(model, backend=rewriting(partitioned), fullgraph=True)
    first, second = images(), images()
    for run in (compiled, eager[0]):  # eager checkpointing would itself update them twice
        (run(first) * run(second)).sum().backward()
    found, expected = ([*m.buffers(), *(p.grad for p in m.parameters())] for m in (model, eager))
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("cooperative", [True, False])
def test_the_kernels_run_with_the_reported_params(cooperative, monkeypatch):
    ran, use = [], operator.Scheduled._use
    monkeypatch.setattr(operator.Scheduled, "_use", lambda self, p: ran.append(p) or use(self, p))
    monkeypatch.setattr(operator.Scheduled, "run", lambda *_: None)
    monkeypatch.setattr(operator.PreparedCalls, "find", lambda *_: None)
    monkeypatch.setattr(operator.PreparedCalls, "get", lambda self, tensors, options, prepare: prepare())
    model, x = twins(nn.BatchNorm2d(8))[0], images(64, size=32)
    (decision,) = decisions(model, x, cooperative=cooperative)
    torch.compile(model, backend=rewriting(cooperative=cooperative))(x).backward(x)
    assert ran == [decision.params, decision.backward_params]
    assert [params.cooperative for params in ran] == [cooperative] * 2


def test_backward_keeps_no_more_memory_than_with_inductor_alone():
    blocks = (nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), bottleneck(downsample=True), inverted_residual())
    model, x, kept = twins(followed(nn.Conv2d(8, 8, 1), *blocks))[0], images(64, size=32), []

    def measure(module, _):
        saved = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
        kept.append(sum({id(t.untyped_storage()): t.nbytes for t in saved}.values()))
        return stop

    partitioned = aot_autograd(
        fw_compiler=lambda *_: stop,
        bw_compiler=measure,
        partition_fn=min_cut_rematerialization_partition,
        decompositions=select_decomp_table(),
    )
    for backend in (partitioned, rewriting(partitioned)):
        with compiling_backward_at_once(), suppress(Stop):
            torch.compile(model, backend=backend, fullgraph=True)(x)
    stock, fused = kept
    assert fused <= 1.01 * stock
