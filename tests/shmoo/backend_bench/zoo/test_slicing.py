"""From a library's model to a slice with values."""

from collections import UserDict
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from shmoo.backend_bench.worker import compiling, sharing, timing
from shmoo.backend_bench.zoo import accuracy, blocks, cutting, gpu_tasks, libraries, nested_tensors, stepping
from shmoo.backend_bench.zoo.drawing import draw
from shmoo.backend_bench.zoo.fake_weights import Sketch, Weightless
from shmoo.backend_bench.zoo.slice_module import BuiltSlice, Slice

PLAIN = {"precision": "autocast", "mode": "training", "shapes": "static", "layout": "contiguous", "batch": 2}


def drawn(name, **fixed):
    pytest.importorskip(name.partition("/")[0])
    return draw(name, 0, PLAIN | fixed)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, skips, *, times):
        return {"x": self.second(self.first(x.relu_())) * times + sum(skips)}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Linear(4, 4), nn.ModuleList([Block(), Block()])

    def forward(self, x):
        x, skips = self.stem(x), [x]
        for times, block in enumerate(self.blocks, 2):
            x = block(x, skips, times=times)["x"]
            skips.append(x + 0)
        return x


def test_a_slice_calls_its_blocks_as_the_model_does():
    model, x = Network(), torch.randn(2, 4)
    root, failure = Sketch(model, draw("timm/own", 0, PLAIN)).run({"x": x}, ())
    (calls,) = blocks.neighbours(root, is_whole=failure is None)
    assert [call.path for call in calls] == ["blocks.0", "blocks.1"]
    stem = model.stem(x)
    between = model.blocks[0](stem.clone(), [x], times=2)["x"]
    (found,) = Slice(calls)(stem, x, 2, between, 3)
    torch.testing.assert_close(found, model(x))


def test_tensors_that_a_slice_could_not_move_are_noticed():
    tensor = torch.ones(1)
    assert nested_tensors.tensors_in([UserDict(keys=(tensor,))]) == [tensor]
    assert nested_tensors.hides_tensors(SimpleNamespace(layers=[SimpleNamespace(keys=tensor)]))
    assert not nested_tensors.hides_tensors(SimpleNamespace(width=4))


def test_only_large_weights_have_no_values():
    with Weightless():
        model = nn.Sequential(nn.Linear(4096, 1 << 20), nn.LayerNorm(64))
    assert model[0].weight.is_meta
    assert model[1].weight.eq(1).all()


def test_tables_of_indices_keep_their_values_beside_weights_that_have_none():
    with Weightless():
        weight = nn.Linear(4096, 4096).weight
        table = torch.empty(1 << 20, dtype=torch.long).copy_(torch.arange(1 << 20, device=weight.device))
    assert table.equal(torch.arange(1 << 20))


@pytest.mark.parametrize(
    ("library", "family"), [("timm", "focalnet"), ("transformers", "t5"), ("diffusers", "AutoencoderKL")]
)
def test_the_families_come_from_the_library(library, family):
    pytest.importorskip(library)
    names = libraries.families(library)
    assert f"{library}/{family}" in names
    assert len(set(names)) == len(names) > 20


@pytest.mark.parametrize(
    ("name", "fixed", "kinds"),
    [
        ("timm/swin_transformer", {"model": "swin_tiny_patch4_window7_224"}, ["SwinTransformerBlock"] * 2),
        ("timm/densenet", {"model": "densenet121"}, ["DenseLayer"] * 2),
        ("timm/vgg", {"model": "vgg11_bn", "block": "features.22"}, ["Conv2d", "BatchNorm2d", "ReLU"] * 2),
        ("transformers/t5", {"length": 8, "padded": True, "precision": "bf16"}, ["T5Block"]),
        ("diffusers/UNet2DModel", {"batch": 1, "block": "down_blocks.0.resnets.0"}, ["ResnetBlock2D"] * 2),
    ],
)
def test_a_slice_has_whole_blocks_and_runs(name, fixed, kinds):
    cut = cutting.cut(drawn(name, **fixed))
    assert list(cut.described()["blocks"].values())[: len(kinds)] == kinds
    built = BuiltSlice(cut, "cpu", exact=True)
    output = built.call(built.module, built.inputs[0])[0]
    assert output.requires_grad
    assert 0.01 < output.std() < 100


def test_inputs_have_the_layout_and_the_types_that_a_gpu_would_give():
    fixed = {"model": "resnet18", "layout": "channels-last", "shapes": "dynamic", "batch": 8}
    (first,), (second,) = BuiltSlice(cutting.cut(drawn("timm/resnet", **fixed)), "cpu").inputs
    assert (len(first), len(second), first.dtype, first.stride(1)) == (8, 6, torch.bfloat16, 1)
    (hidden, *_) = BuiltSlice(cutting.cut(drawn("transformers/bert", length=8)), "cpu").inputs[0]
    assert hidden.dtype == torch.float32


def test_a_large_layer_is_cut_down_to_fit():
    cut = cutting.cut(drawn("transformers/qwen3_moe", batch=128, length=512, padded=False))
    assert cut.weights <= cutting.MOST_WEIGHTS
    assert cut.notes == ["it has fewer experts, to fit in memory"]
    assert 1 <= cut.sizes[0][0] < 128


def test_a_wrong_model_or_block_is_named():
    with pytest.raises(ValueError, match=r"no model resnet0: choose one of .*resnet18"):
        cutting.cut(drawn("timm/resnet", model="resnet0"))
    with pytest.raises(ValueError, match=r"no slice starts at head: choose one of layer1\.0"):
        cutting.cut(drawn("timm/resnet", model="resnet18", block="head"))


@pytest.mark.parametrize("spoiled", [None, "layer4.0.bn1.weight"])
def test_the_check_finds_one_small_gradient_that_is_wrong(spoiled, monkeypatch, tmp_path):
    """Eager torch stands in for both compilers."""

    def compiled(module, side, force, on_plan):
        def run(*inputs):
            weight = module.blocks[1].bn1.weight
            wrong = {"blocks.1.bn1.weight": 1.5 * weight - 0.5 * weight.detach()}
            return torch.func.functional_call(module, wrong if spoiled and side == "fused" else {}, inputs)

        return run

    monkeypatch.setattr(compiling, "compiled", compiled)
    monkeypatch.setattr(sharing, "join", sharing.GpuLock)
    monkeypatch.setattr(gpu_tasks, "forget_varying_sizes", lambda: None)
    monkeypatch.setattr(gpu_tasks, "cut_of", lambda draw: cutting.cut(chosen))
    monkeypatch.setattr(gpu_tasks, "_empty_caches", lambda folder: None)
    chosen = drawn("timm/resnet", model="resnet10t", block="layer3.0", shapes="dynamic")
    gpu_tasks.begin(asdict(chosen), "cpu", False, str(tmp_path / "lock"))
    for side in ("fused", "stock"):
        assert gpu_tasks.build(side)["compile_seconds"] > 0
    errors = gpu_tasks.check()["errors"]
    gpu_tasks.end()
    groups = ["outputs", "input gradients", "parameter gradients", "running statistics"]
    groups.append("inputs after the step")
    assert list(errors["stock"]) == groups + [f"{group} at the second size" for group in groups]
    assert 0 < errors["stock"]["outputs"]["output 0"] < 0.02
    worst = accuracy.worst(errors["fused"], errors["stock"])
    if spoiled:
        assert (worst.tensor, worst.ratio > accuracy.MOST_ERROR_RATIO) == (spoiled, True)
    else:
        assert worst.ratio == 1


def test_a_step_that_writes_over_its_input_is_found_and_does_not_spoil_the_next():
    cut = cutting.cut(drawn("timm/resnet", model="resnet10t", block="layer3.0", batch=2, mode="inference"))
    built = BuiltSlice(cut, "cpu")

    def faulty(*inputs):
        results = built.module(*inputs)
        inputs[0].detach().zero_()
        return results

    right = stepping.Step(built, built.module, 0)
    expected = right.from_the_start()
    found = stepping.errors(stepping.Step(built, faulty, 0).from_the_start(), expected)
    assert found == {"outputs": {"output 0": 0}, "inputs after the step": {"input 0": 1}}
    assert stepping.errors(right.from_the_start(), expected)["outputs"] == {"output 0": 0}


def test_a_kernel_that_starts_early_is_not_charged_for_its_wait():
    spans = [(9, 14, "ours"), (0, 10, "gemm"), (20, 22, "ours")]
    assert list(timing.own_times(spans).items()) == [("gemm", 10), ("ours", 6)]
