"""Tiny versions of real models train as they do in eager, and the report names their layers."""

import copy

import pytest
import torch
from torch import nn

from schedulers import fuser
from schedulers.fuser import aten, pipeline
from tests.conftest import DEVICE
from tests.schedulers.fuser.support import assert_same_step, decisions, fast, randn

WIDTHS = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 37}


class Loss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        output = self.model(input_ids=tokens, labels=tokens)
        return output.loss, output.logits


def tokens():
    return torch.randint(WIDTHS["vocab_size"], (2, 6), device=DEVICE)


def llama(layers=1):
    library = pytest.importorskip("transformers")
    config = library.LlamaConfig(num_hidden_layers=layers, num_key_value_heads=1, use_cache=False, **WIDTHS)
    return Loss(library.LlamaForCausalLM(config)), tokens()


def bert():
    library = pytest.importorskip("transformers")
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = library.BertConfig(num_hidden_layers=1, attn_implementation="eager", **dropouts, **WIDTHS)
    return Loss(library.BertForMaskedLM(config)), tokens()


def swin():
    """Its second block shifts its windows, and masks them."""
    library = pytest.importorskip("timm.models.swin_transformer")
    sizes = {"img_size": 8, "patch_size": 2, "window_size": 2, "embed_dim": 8, "num_classes": 5}
    model = library.SwinTransformer(depths=(2,), num_heads=(2,), drop_path_rate=0.0, **sizes)
    return model, randn(2, 3, 8, 8)


def unet():
    model = pytest.importorskip("diffusers").UNet2DModel(
        block_out_channels=(8,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=2,
        mid_block_type=None,
    )
    return model, randn(2, 3, 4, 4), torch.tensor([3, 7], device=DEVICE)


@pytest.mark.parametrize(
    ("make", "layer", "op"),
    [
        (llama, "model.model.layers.0.post_attention_layernorm", "mean"),
        (bert, "model.bert.encoder.layer.0.output.LayerNorm", "layer_norm"),
        (swin, "layers.0.blocks.1.norm2", "layer_norm"),
        (unet, "up_blocks.0.resnets.1.norm2", "group_norm"),
    ],
)
def test_a_training_step(make, layer, op):
    model, *inputs = make()
    for parameter in model.parameters():  # as they start, most gradients are too small to tell apart
        nn.init.normal_(parameter, 1.0 if parameter.dim() == 1 else 0.0, 0.3)
    model, graphs = model.to(DEVICE), []
    with fuser.report() as report:
        assert_same_step(torch.compile(copy.deepcopy(model), **fast(graphs)), model, *inputs)
    left = [d for d in report.decisions if not d.taken and d.op != "cumsum"]
    assert [str(d) for d in left if "one element" not in d.reason] == []
    assert (layer, op) in [(d.layer, d.op) for d in report.decisions]
    assert any(d.backward_params for d in report.decisions)
    names = dict(model.named_modules())
    assert [d.layer for d in report.decisions if d.layer not in names and not d.op.startswith(d.layer)] == []


def test_every_reduction_is_listed_by_its_layer_when_all_are_left(monkeypatch):
    model = pytest.importorskip("diffusers").AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)
    model.decoder.mid_block.attentions[0] = model.encoder.mid_block.attentions[0] = None
    counts, rewrite = [], pipeline.after_autograd

    def counting(graph, settings):
        counts.append(sum(map(aten.is_reduction, graph.nodes)))
        return rewrite(graph, settings)

    monkeypatch.setattr(pipeline, "after_autograd", counting)
    with torch.no_grad():
        found = decisions(model, torch.randn(2, 3, 4, 4), force=False)
    norms = [name for name, layer in model.named_modules() if isinstance(layer, nn.GroupNorm)]
    assert sorted(d.layer for d in found) == sorted(norms)
    assert {(d.op, d.taken, d.reason) for d in found} == {("group_norm", False, "it is on the CPU")}
    assert counts == [len(found)]
