"""With no GPU, `capture` traces as the named card would."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import schedulers
from heuristics import Device
from tests.conftest import DEVICE, HAS_GPU


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.Conv2d(64, 64, 3)

    def forward(self, x, *, activation):
        return self.last(activation(self.norm(self.first(x))))


def test_keywords_autocast_and_cudnns_layouts():
    model = Block().to(memory_format=torch.channels_last)
    x = torch.empty(64, 64, 58, 58, device="meta", memory_format=torch.channels_last)
    weight = model.first.weight
    with torch.autocast(DEVICE, torch.bfloat16):
        plans = schedulers.capture(model, x, activation=F.relu, card="a100", exclude=["first", "last"])
    assert [plan.fusion.name for plan in plans] == ["fused_batch_norm", "fused_batch_norm_backward"]
    assert all(plan.device == Device.named("a100") for plan in plans)
    large = [layout for plan in plans for layout in plan.layouts if layout.shape[0] > 1]
    assert {(layout.dtype, layout.strides[1]) for layout in large} == {("bfloat16", 1)}
    assert model.first.weight is weight
    assert torch.cuda.is_available() == HAS_GPU


def test_a_function_may_hold_tensors_and_draws_dropout_in_its_region():
    weights, norm = [torch.randn(4096)], nn.LayerNorm(4096)

    def function(x, shift):
        return norm(F.dropout(x * weights[0] + shift, 0.1))

    function = partial(function, shift=torch.randn(4096))
    with torch.no_grad():
        (plan,) = schedulers.capture(
            function, torch.empty(8192, 4096, device="meta"), card="h100", force=True
        )
    assert "random" in {value.op for value in plan.fusion.values}
    assert (weights[0].device.type, norm.weight.device.type) == ("cpu", "cpu")


def test_a_region_may_start_before_the_seeds_of_its_dropout_are_drawn():
    def attend(scores, values):
        return F.dropout(scores.softmax(-1), 0.1) @ values, F.dropout(values, 0.1) @ values

    scores, values = (torch.empty(2048, 2048, device="meta", requires_grad=True) for _ in range(2))
    plan = schedulers.capture(attend, scores, values, card="h100", force=True)[0]
    assert "random" in {value.op for value in plan.fusion.values}


def test_a_softmax_that_inductor_has_respelled_keeps_its_name_and_can_be_excluded():
    def loss(hidden, weight, labels):
        logits = hidden @ weight.T
        return F.cross_entropy(logits.float().view(-1, 32000), labels), logits

    with torch.device("meta"):
        tensors = [torch.empty(n, 64, dtype=torch.bfloat16, requires_grad=True) for n in (8192, 32000)]
        labels = torch.zeros(8192, dtype=torch.int64)
    names = [
        [plan.fusion.name for plan in schedulers.capture(loss, *tensors, labels, exclude=exclude)]
        for exclude in ([], ["cross_entropy"])
    ]
    assert (names[0][0], names[1]) == ("fused_cross_entropy", [])


@pytest.mark.skipif(HAS_GPU, reason="CUDA's autocast works there")
@pytest.mark.filterwarnings("ignore:.*Disabling")
def test_an_autocast_that_torch_turned_off_gets_a_warning():
    with torch.autocast("cuda", torch.bfloat16), pytest.warns(UserWarning, match=r'autocast\("cpu"'):
        schedulers.capture(torch.sum, torch.empty(4))
