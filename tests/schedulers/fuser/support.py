import copy
from contextlib import suppress

import torch
from timm.models._efficientnet_blocks import InvertedResidual, SqueezeExcite
from timm.models.resnet import Bottleneck, downsample_conv
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from torch.testing import assert_close

from schedulers import fuser
from tests.conftest import DEVICE


def bottleneck(downsample=False):
    return Bottleneck(8, 2, downsample=downsample_conv(8, 8, 1) if downsample else None)


def inverted_residual(activation=nn.SiLU):
    return InvertedResidual(8, 8, act_layer=activation, se_layer=SqueezeExcite)


def followed(*blocks, channels=8):
    """A convolution needs the last block's result in memory, as the next block would."""
    return nn.Sequential(*blocks, nn.Conv2d(channels, 8, 1, bias=False))


def images(batch=3, layout=torch.channels_last, size=4):
    return torch.randn(batch, 8, size, size, device=DEVICE).to(memory_format=layout)


def rewriting(then=aot_eager, **settings):
    """A backend with no Inductor, whose C++ takes long to compile."""
    rewrite = fuser.PreGradPass(**{"force": True} | settings)

    def backend(module, inputs):
        for part in module.modules():
            rewrite(part.graph)
            part.recompile()
        return then(module, inputs)

    return backend


class Stop(Exception):
    pass


def stop(*arguments):
    raise Stop


def decisions(function, *inputs, **settings):
    """Traces, and runs nothing."""
    with fuser.report() as report, suppress(Stop):
        torch.compile(function, backend=rewriting(lambda *_: stop, **settings), fullgraph=True)(*inputs)
    return report.decisions


def summary(found):
    return [(d.layer, *d.fused) if d.taken else (d.layer, "left") for d in found]


def step(model, x):
    """The outputs and all that a training step changes."""
    model.zero_grad()
    x = x.detach().requires_grad_()
    y = model(x)
    y.backward(torch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y.dtype))
    return [t.detach().clone() for t in (y, x.grad, *(p.grad for p in model.parameters()), *model.buffers())]


def twins(model, layout=torch.channels_last):
    for parameter in model.parameters():
        if parameter.dim() == 1:
            nn.init.uniform_(parameter, 0.5, 1.5)
    model = model.to(DEVICE, memory_format=layout)
    return model, copy.deepcopy(model)


def assert_same_step(compiled, eager, x):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for found, expected in zip(step(compiled, x), step(eager, x), strict=True):
            assert_close(found, expected, rtol=1e-3, atol=1e-3 * max(1, expected.abs().max().item()))


def checked(model, *batches, layout=torch.channels_last, backend=None, **options):
    """Trains beside an eager twin, and returns the decisions."""
    model, eager = twins(model, layout)
    compiled = torch.compile(model, backend=backend or rewriting(), **options)
    with fuser.report() as report:
        for x in batches or [images(layout=layout)]:
            assert_same_step(compiled, eager, x)
    return report.decisions
