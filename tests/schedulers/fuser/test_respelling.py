"""What is replaced before autograd gives the same step as the ops that the model calls."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.schedulers.fuser.support import checked, fast, images, trained

LAYOUTS = [torch.contiguous_format, torch.channels_last]


def ops_of(graphs):
    return [str(node.target) for graph in graphs for node in graph.graph.nodes]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("scale", "is_summed"), [(2, True), ((1.0, 4.0), True), (3, False), (1.5, False)])
def test_the_gradient_of_repeating_is_a_sum(scale, is_summed, layout):
    graphs = []
    checked(lambda x: F.interpolate(x, scale_factor=scale).sin(), images(layout=layout), **fast(graphs))
    assert any("index_put" in name for name in ops_of(graphs)) != is_summed


@pytest.mark.parametrize("how", [{"size": (8, 8)}, {"scale_factor": 2, "mode": "bilinear"}])
def test_other_upsampling_stays_as_it_is(how):
    graphs = []
    checked(lambda x: F.interpolate(x, **how), images(), **fast(graphs))
    assert any("index_put" in name for name in ops_of(graphs))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gradient_of_a_convolutions_bias_is_a_region(layout):
    found = trained(nn.Sequential(nn.Conv2d(8, 8, 3), nn.GELU()), layout=layout)
    assert [decision.taken for decision in found] == [True]


class CopiedFirst(nn.Module):
    def __init__(self, returns_the_copy):
        super().__init__()
        self.conv, self.returns_the_copy = nn.Conv2d(8, 8, 3, bias=False), returns_the_copy

    def forward(self, x):
        copy = x.sin().contiguous()
        return self.conv(copy), copy.view(-1) if self.returns_the_copy else None


@pytest.mark.parametrize("is_seen", [False, True])
def test_a_copy_that_only_a_channels_last_convolution_reads_is_skipped(is_seen):
    graphs = []
    trained(CopiedFirst(is_seen), **fast(graphs))
    assert any("clone" in name for name in ops_of(graphs)) == is_seen
