import sys

import pytest

from shmoo import shapes
from shmoo.sizes.models import model_sizes
from shmoo.sizes.size import Size
from shmoo.sizes.suites import SUITES


@pytest.fixture
def timm():
    return pytest.importorskip("timm")


def test_resnet50(timm):
    found = model_sizes("resnet50", 32, None)
    channels_and_sides = [(64, 112), (64, 56), (256, 56), (128, 56), (128, 28), (512, 28)]
    channels_and_sides += [(256, 28), (256, 14), (1024, 14), (512, 14), (512, 7), (2048, 7)]
    assert [size.shape for size in found.sizes] == [(32, c, side, side) for c, side in channels_and_sides]
    assert [size.label for size in found.sizes[:3]] == ["bn1", "layer1.0.bn1", "layer1.0.bn3"]
    assert found.left_out == {}


@pytest.mark.parametrize(
    ("name", "image_size", "first"),
    [
        ("efficientnet_b0", None, Size(4, 32, 112, 112, "bn1")),
        ("regnety_032", 160, Size(4, 32, 80, 80, "stem.bn")),
        ("mobilenetv3_large_100.ra_in1k", 96, Size(4, 16, 48, 48, "bn1")),
        ("levit_128s", 256, Size(4, 16, 128, 128, "stem.conv1.bn")),  # Built for one image size.
    ],
)
def test_first_layer(timm, name, image_size, first):
    assert model_sizes(name, 4, image_size).sizes[0] == first


def test_several_models_give_the_sizes_of_each_once(timm):
    each = [shapes(model=name, batch=2) for name in ("resnet18", "regnety_002")]
    assert shapes(model="resnet18, regnety_002,resnet18", batch=2) == each[0] + each[1]


def test_batch_norm_over_tokens(timm):
    assert (
        Size(4 * 196, 256, 1, 1, "stages.0.blocks.0.attn.qkv.bn") in model_sizes("levit_128s", 4, None).sizes
    )


def test_one_and_three_dimensions(timm, monkeypatch):
    from torch import nn

    def create_model(name, pretrained):
        assert not pretrained
        model = nn.Sequential(nn.Unflatten(2, (2, 4)), nn.BatchNorm3d(3), nn.Flatten(2), nn.BatchNorm1d(3))
        model.pretrained_cfg = {"input_size": (3, 8, 6)}
        return model

    monkeypatch.setattr(timm, "create_model", create_model)
    assert model_sizes("resnet50", 5, None).sizes == [Size(5, 3, 8, 6, "1"), Size(5, 3, 48, 1, "3")]


@pytest.mark.parametrize(
    "width",
    [
        lambda torch: len(torch.unique(torch.arange(6))),
        lambda torch: int(torch.linspace(0, 6, 2)[-1].item()),
        lambda torch: torch.arange(7).tolist()[-1],
    ],
    ids=["unique", "item", "tolist"],
)
def test_a_model_that_works_out_its_widths_with_tensors(timm, monkeypatch, width):
    import torch

    def create_model(name, pretrained):
        model = torch.nn.Sequential(torch.nn.Conv2d(3, width(torch), 1), torch.nn.BatchNorm2d(6))
        model.pretrained_cfg = {"input_size": (3, 1024, 1024)}
        return model

    monkeypatch.setattr(timm, "create_model", create_model)
    assert model_sizes("resnet50", 2**13, None).sizes == [Size(2**13, 6, 1024, 1024, "1")]


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("vit_tiny_patch16_224", Size(2 * 197, 192, label="blocks.0.norm1", op="layer_norm")),
        ("convnext_tiny", Size(2 * 56 * 56, 96, label="stem.1", op="layer_norm")),
        ("resnet50_gn", Size(2, 64, 112, 112, "bn1", op="group_norm", groups=32)),
    ],
)
def test_other_normalizations(timm, name, first):
    assert model_sizes(name, 2, None).sizes[0] == first


def test_normalizations_that_are_no_op_here_are_counted(timm):
    assert model_sizes("convnextv2_atto", 2, None).left_out == {"GlobalResponseNorm": 12}


@pytest.mark.parametrize(("suite", "name"), [("resnet", "resnet50"), ("resnext", "resnext50_32x4d")])
def test_a_suite_has_the_layers_of_its_model(timm, suite, name):
    assert {size.shape for size in SUITES[suite]()} == {
        size.shape for size in model_sizes(name, 256, 224).sizes
    }


def test_nothing_is_allocated(timm):
    assert model_sizes("resnet18", 2**16, None).sizes[0].shape == (2**16, 64, 112, 112)


@pytest.mark.parametrize(
    ("name", "batch", "image_size", "message"),
    [
        ("vgg11", 2, None, "it has no normalization layers"),
        ("ResNet-50", 2, None, "close names: resnet50,"),
        ("resnet50.a1_in1", 2, None, r"close names: resnet50\.a1_in1k"),
        ("", 2, None, "timm has no model ''"),
        ("inception_v3", 2, 8, "does not run at batch 2 and image size 8"),
        ("resnet18", 1, 32, r"layer layer4\.0\.bn1: batch norm in training needs more than one value"),
        ("resnet18", 2**20, None, "layer bn1: .* more than the limit"),
    ],
)
def test_models_that_give_no_sizes(timm, name, batch, image_size, message):
    with pytest.raises(ValueError, match=message):
        model_sizes(name, batch, image_size)


@pytest.mark.parametrize(
    ("name", "batch", "image_size", "message"),
    [
        ("resnet50", 2, None, r"pip install '\.\[timm\]'"),
        ("hf-hub:timm/resnet50.a1_in1k", 2, None, "is a hub name or a path"),
        ("timm/resnet50", 2, None, "is a hub name or a path"),
        ("resnet50", 0, None, "batch must be a whole number from 1"),
        ("resnet50", 10**30, None, "batch must be a whole number from 1"),
        ("resnet50", 2, -1, "image size must be a whole number from 1"),
    ],
)
def test_refusals_without_timm(monkeypatch, name, batch, image_size, message):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ValueError, match=message):
        model_sizes(name, batch, image_size)
