"""The max pool that follows a norm, through Inductor."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import schedulers
from schedulers.fuser.pre_autograd import norm_ops
from tests.conftest import DEVICE

# Kernel, stride, padding and ceil_mode: overlapping, with gaps between windows, and with a ragged last one.
WINDOWS = [([3, 3], [2, 2], [1, 1], False), ([2, 1], [3, 2], [0, 0], False), ([3, 2], [2, 1], [0, 1], True)]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
def test_ties_nans_and_infinities_go_as_in_torch(layout):
    x = torch.randint(-2, 3, (2, 3, 8, 7), device=DEVICE).float().to(memory_format=layout)
    x[0, 0], x[0, 1, 2:4, 3] = -math.inf, math.nan
    x.requires_grad_()
    ours = torch.compile(lambda x: [norm_ops.MAX_POOL(x, *window, "") for window in WINDOWS])(x)
    theirs = [F.max_pool2d(x, *window[:3], ceil_mode=window[3]) for window in WINDOWS]
    assert_close(ours, theirs, equal_nan=True, check_stride=True)
    tangents = [torch.randn_like(y) for y in theirs]
    assert_close(torch.autograd.grad(ours, x, tangents), torch.autograd.grad(theirs, x, tangents))


def test_a_stem_never_stores_what_it_pools():
    layers = torch.nn.BatchNorm2d(8), torch.nn.ReLU(inplace=True), torch.nn.MaxPool2d(3, 2, 1)
    x = torch.randn(4, 8, 6, 6, requires_grad=True)
    plans = schedulers.capture(torch.nn.Sequential(*layers), x, force=True)
    large = [plan for plan in plans if plan.problem.keep_size * plan.problem.reduce_size == x.numel()]
    assert [sum(o.output for o in plan.problem.full_size) for plan in large] == [0, 1]
