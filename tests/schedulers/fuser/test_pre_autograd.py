"""What is replaced before autograd gives the same step as the ops that the model calls."""

import logging

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from schedulers.fuser.pre_autograd.layouts import free_to_turn
from tests.conftest import DEVICE
from tests.schedulers.fuser.support import checked, fast, images, randn, real, trained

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


def convolution():
    return nn.Conv2d(8, 8, 1, bias=False).to(DEVICE, memory_format=torch.channels_last)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("is_argument", [False, True])
def test_contiguous_copies_only_where_torch_does_if_its_input_is_then_written(layout, is_argument):
    conv = convolution()

    def function(x):
        x = x if is_argument else x.sin()
        maybe_a_copy = x.contiguous()
        x.mul_(2)
        return conv(maybe_a_copy)

    checked(function, images(layout=layout).detach(), tolerance=1e-2)


@pytest.mark.parametrize("is_argument", [False, True])
def test_the_caller_may_write_into_what_contiguous_copied(is_argument):
    conv = convolution()

    def function(x):
        x = x if is_argument else x * x
        return x, conv(x.contiguous())

    def gradient(function):
        torch.manual_seed(0)
        hidden, y = function(images() * 2)
        hidden += y
        return torch.autograd.grad(hidden.sum(), conv.weight)

    found = gradient(torch.compile(function, **fast()))
    torch.testing.assert_close(found, gradient(function), rtol=1e-2, atol=1e-2)


class Permuted(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1).sin().permute(0, 3, 1, 2).contiguous()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("first", [nn.Upsample(scale_factor=2), Permuted(), nn.GroupNorm(2, 8)], ids=str)
def test_a_convolution_follows_at_any_image_size(first, layout):
    model = nn.Sequential(first, nn.Conv2d(8, 8, 3))
    trained(model, images(layout=layout), images(layout=layout, size=5), layout=layout)


@pytest.mark.parametrize("op", [nn.GroupNorm(2, 8, affine=False), nn.Upsample(scale_factor=2)], ids=str)
def test_a_result_that_was_made_without_gradients_can_be_written_with_them(op):
    def function(x, shift):
        with torch.no_grad():
            y = op(x)
        y += shift
        return y

    checked(function, images(), randn(1))


def test_logging_the_decisions_does_not_forbid_a_second_backward(caplog):
    x, weight = randn(4, 8), randn(8, 8)
    with caplog.at_level(logging.INFO, "schedulers.fuser"):
        loss = torch.compile(lambda x: F.layer_norm(x @ weight, (8,)).sin() @ weight, **real())(x).sum()
        first, second = (torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)
    assert "backward: " in caplog.text


def test_an_arguments_name_changes_nothing():
    graphs = []
    checked(lambda residual: F.group_norm(residual, 2), images(), **fast(graphs))
    checked(lambda x: F.group_norm(x, 2), images(), **fast(graphs))
    assert ops_of(graphs[:2]) == ops_of(graphs[2:])


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, weight: F.group_norm(x, 2, weight),
        lambda x, weight: F.instance_norm(x, weight=weight),
        lambda x, weight: F.max_pool2d(F.batch_norm(x, None, None, weight, training=True).relu(), 2),
    ],
    ids=["group norm", "instance norm", "max pool"],
)
def test_a_gradient_penalty_has_the_right_gradients(layer):
    def penalty(x, weight):
        h = x.sin()
        (slope,) = torch.autograd.grad(layer(h, weight).sin().sum(), h, create_graph=True)
        return slope.square().sum()

    with torch._dynamo.config.patch(trace_autograd_ops=True):
        assert any(d.taken for d in checked(penalty, images(), randn(8), tolerance=1e-3))


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, weight, bias: F.conv2d(x, weight, bias),
        lambda x, weight, bias: F.interpolate(x, scale_factor=2),
        lambda x, weight, bias: F.max_pool2d(
            F.batch_norm(x, None, None, bias, training=True).relu(), 2, 1, 1
        ),
    ],
    ids=["bias", "upsampling", "max pool"],
)
def test_gradients_pass_through_a_nested_region_that_ends_in_a_replaced_op(layer):
    block = torch.compiler.nested_compile_region(lambda x, weight, bias: layer(x.relu(), weight, bias))

    def function(x, first, second):
        return block(block(x * 2, *first), *second).cos()

    parameters = [(randn(8, 8, 1, 1), randn(8)) for _ in range(2)]
    checked(function, images(2, torch.contiguous_format, size=2), *parameters, tolerance=2e-3, **real())


def pooled_residual(x, y):
    return x + (F.avg_pool2d(y, 3, 1, 1) - y) * 0.5


@pytest.mark.parametrize(
    ("rest", "is_free"),
    [
        (pooled_residual, True),
        (lambda x, y: y.relu().mean((2, 3)), True),
        (lambda x, y: F.avg_pool2d(y, 3, 1, 1), False),  # the caller gets it
        (lambda x, y: x + (y * 2).view(len(y), -1).view(y.shape), False),
        (lambda x, y: (pooled_residual(x, y), y.detach()), False),
    ],
)
def test_a_value_may_turn_channels_last_only_where_nobody_can_tell(rest, is_free):
    found = []

    def backend(module, _):
        found.extend(node.target for node in free_to_turn(module.graph))
        return module

    torch.compile(lambda x: rest(x, x.contiguous().sin()), backend=backend)(images())
    assert ("sin" in found) == is_free
