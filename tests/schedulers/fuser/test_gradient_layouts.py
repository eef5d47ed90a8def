"""A convolution's gradient is written in that convolution's layout, however the next layer's lies."""

import pytest
import torch
from torch import nn

import schedulers
from tests.schedulers.fuser.support import assert_all_taken, randn, trained

CONVOLUTIONS, NORMS = (nn.Conv1d, nn.Conv2d, nn.Conv3d), (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


class Block(nn.Module):
    """Its result, and so that result's gradient, lies the other way than the convolution's."""

    def __init__(self, rank, layout, relu=False):
        super().__init__()
        self.conv, self.norm = CONVOLUTIONS[rank - 1](16, 16, 3, padding=1), NORMS[rank - 1](16)
        self.relu, self.is_last = nn.ReLU() if relu else nn.Identity(), layout != torch.contiguous_format

    def forward(self, x):
        y = self.norm(self.relu(self.conv(x)))
        return y.contiguous() if self.is_last else y.movedim(1, -1).contiguous()


class Viewed(nn.Module):
    """The norm sees the convolution's result through a view that has the channels last."""

    def __init__(self, view):
        super().__init__()
        self.conv, self.norm, self.view = nn.Conv2d(16, 16, 3, padding=1), nn.LayerNorm(16), view

    def forward(self, x):
        return self.norm(self.view(self.conv(x)).relu()).movedim(-1, 1).contiguous()


VIEWS = (
    lambda x: x.permute(0, 2, 3, 1),
    lambda x: x.permute(0, 3, 2, 1),
    lambda x: x.flatten(2).transpose(1, 2),
)


def written_strides(model, x):
    """Of each result of the backward's kernels that is as large as `x`."""
    plans = schedulers.capture(model, x, card="h100", force=True)
    backward = [plan for plan in plans if plan.fusion.name.endswith("backward")]
    written = [each for plan in backward for each in plan.layouts if each.name in plan.fusion.outputs]
    return [dict(zip(e.shape, e.strides, strict=True)) for e in written if e.shape[0] > 1 and 16 in e.shape]


@pytest.mark.parametrize("is_first_layer", [False, True])
@pytest.mark.parametrize(
    ("model", "rank", "layout"),
    [
        (Block(1, torch.contiguous_format), 1, torch.contiguous_format),
        (Block(2, LAST[2]), 2, LAST[2]),
        (Block(2, LAST[2], relu=True), 2, LAST[2]),
        (Block(3, LAST[3]), 3, LAST[3]),
        (Block(3, torch.contiguous_format), 3, torch.contiguous_format),
        *((Viewed(view), 2, LAST[2]) for view in VIEWS),
    ],
)
def test_the_convolution_need_not_copy_it(model, rank, layout, is_first_layer):
    x = torch.empty(4, 16, *[24, 40, 8][:rank], device="meta", memory_format=layout)
    (strides,) = written_strides(model.to(memory_format=layout), x.requires_grad_(not is_first_layer))
    # Keyed by extent. A kernel's axes may join the image's, which then have the last one's stride.
    wanted = dict(zip(x.shape, x.stride(), strict=True)) | {x[0, 0].numel(): x.stride(-1)}
    assert {n: stride for n, stride in strides.items() if n > 1}.items() <= wanted.items()


@pytest.mark.parametrize("model", [Block(2, LAST[2], relu=True), *map(Viewed, VIEWS)])
def test_the_gradients_are_right(model):
    x = randn(3, 5, 6, 16).detach().permute(0, 3, 1, 2).requires_grad_()
    assert_all_taken(trained(model, x))
