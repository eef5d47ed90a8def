"""Which regions are taken at real sizes, with nothing forced."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import schedulers
from schedulers import fuser


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def decision_on(function, *inputs):
    with fuser.report() as report:
        plans = schedulers.capture(function, *inputs)
    (decision,) = report.decisions
    assert len(plans) == decision.taken
    return decision


@pytest.mark.parametrize(("width", "taken"), [(96, True), (768, False), (8192, True)])
def test_a_forward_layer_norm_is_left_only_where_inductor_holds_a_full_row(width, taken):
    decision = decision_on(lambda x: F.layer_norm(x, [width]), empty(2**25 // width, width))
    assert decision.taken == taken
    assert taken or "also reads it once" in decision.reason


def test_a_small_channels_last_group_norm_spares_a_launch():
    x = empty(32, 1280, 8, 8).to(memory_format=torch.channels_last)
    assert decision_on(lambda x: x + F.group_norm(x, 32), x).taken


def test_float64_is_left():
    assert "float64" in decision_on(lambda x: x.sum(0), empty(4096, 4096, dtype=torch.float64)).reason


def test_a_matrix_product_that_is_written_as_a_broadcast_is_left():
    """As Mamba 2 is, without its own kernels."""
    left, right = (
        empty(*shape, dtype=torch.float32) for shape in ((4, 256, 1, 128, 64), (4, 1, 256, 128, 64))
    )
    with fuser.report() as report:
        plans = schedulers.capture(
            lambda a, b: (a * b).sum(-1), left.requires_grad_(), right.requires_grad_()
        )
    assert plans == []
    assert len(report.decisions) == 3
    assert all("matrix product" in decision.reason for decision in report.decisions)


class NormBetweenConvolutions(nn.Module):
    """As in ConvNeXt."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Conv2d(96, 96, 1), nn.LayerNorm(96), nn.Conv2d(96, 96, 1)

    def forward(self, x):
        return self.second(self.norm(self.first(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2))


def test_what_a_channels_last_model_saves_for_backward_is_not_transposed():
    model = NormBetweenConvolutions().to(memory_format=torch.channels_last)
    x = empty(32, 96, 56, 56, dtype=torch.float32).to(memory_format=torch.channels_last)
    plans = schedulers.capture(model, x, force=True)
    norms = [plan.problem for plan in plans if plan.problem.reduce_size == 96]
    assert [problem.extents for problem in norms] == [(32 * 56 * 56, 96)] * 2


def test_no_kernel_reads_a_large_tensor_in_parts_of_sectors():
    def function(x):  # both orders' fastest axes are kept
        return x.softmax(0).permute(0, 2, 1).contiguous()

    x = torch.empty(128, 3136, 64, dtype=torch.bfloat16, device="meta")
    assert any(plan.problem.transposed for plan in schedulers.capture(function, x, force=True))
    assert not any(plan.problem.transposed for plan in schedulers.capture(function, x))


def test_a_region_is_priced_in_the_layout_that_inductor_gives_the_convolutions():
    model = nn.Sequential(nn.Conv2d(128, 128, 3, bias=False), nn.BatchNorm2d(128), nn.Conv2d(128, 128, 3))
    with torch.no_grad(), fuser.report() as report:
        (plan,) = schedulers.capture(model.bfloat16(), empty(64, 128, 30, 30))
    assert not plan.params.fastest_dim
    assert [decision.params for decision in report.decisions] == [plan.params]


@pytest.mark.parametrize(("is_reduced", "outputs"), [(False, 2), (True, 1)])
def test_a_value_is_not_stored_for_the_end_of_a_larger_reduction(is_reduced, outputs):
    def function(a, b, state):
        product = a.float() * b.float()
        return product.sum(0), product.bfloat16() + (state.sum(-1) if is_reduced else state[..., 0])

    state = empty(4096, 1024, 256)  # Inductor holds such a row, so its sum is left
    plans = schedulers.capture(function, empty(4096, 1024), empty(4096, 1024), state)
    assert [len(plan.fusion.outputs) for plan in plans if len(plan.subject.shape) == 2] == [outputs]


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_wide_tensor_is_not_stored_for_the_few_channels_that_a_region_reads(is_stored):
    """As in FocalNet. Inductor works out a convolution's share of the channels alone."""

    def gated(x, bias, kernel):
        wide = x + bias
        context, gate, _ = wide.split([384, 1, 384], 1)
        context = F.conv2d(context, kernel, groups=384, padding=1)
        mixed = (context + context.mean((2, 3), keepdim=True)) * gate
        return mixed, wide if is_stored else None

    x = empty(128, 769, 14, 14).to(memory_format=torch.channels_last)
    assert decision_on(gated, x, empty(769, 1, 1), empty(384, 1, 3, 3)).taken == is_stored
