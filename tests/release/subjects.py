"""What the stored files are about, written with the public names alone."""

import torch

import schedulers
from schedulers import Fusion, TensorSpec, index, scalar, tensor, where
from shmoo import Size

SIZES = [
    Size(8, 24, 7, 7, "stem, é"),
    Size(6, 64, op="layer_norm"),
    Size(2, 8, 4, 4, op="group_norm", groups=2),
    Size(64, 48, op="argmax", dims=(0,)),
]


def plans(device):
    hidden = tensor("x") + tensor("residual")
    rstd = ((hidden * hidden).mean() + scalar("eps")).rsqrt()
    add_rms_norm = Fusion("add_rms_norm", y=hidden * rstd * tensor("weight"), hidden=hidden)
    x = tensor("x")
    var, mean = x.var_mean()
    mixed = where(x > mean, x.abs().sqrt().log().erf(), (x / 2 - var).sigmoid().maximum(0.25).exp())
    sundry = Fusion("sundry", y=mixed.softmax(), peak=x.amax(), at=x.argmin(), total=(x * x).sum(axis_set=1))
    rows, weight = TensorSpec((8, 64), "bfloat16"), TensorSpec((64,), "float32")
    return [
        schedulers.plan(add_rms_norm, {"x": rows, "residual": rows, "weight": weight}, -1, device=device),
        schedulers.plan(sundry, {"x": TensorSpec((8, 64), "float32")}, -1, second_dims=0, device=device),
    ]


def typed_plans(device):
    """Since commit 75aeed7. They are the manual's examples, whose spelling still holds."""
    x, target = tensor("x"), tensor("target")
    step, logs = x.abs().amax() / 127, x.log_softmax()
    quantize = Fusion("quantize", q=(x / step).round().to("int8"), step=step.to("float32"))
    loss = Fusion("loss", loss=-logs.gather(1, target), dx=logs.exp() - where(index(1).eq(target), 1, 0))
    rows = {"x": TensorSpec((8, 64), "float32")}
    return [
        schedulers.plan(quantize, rows, -1, device=device),
        schedulers.plan(loss, rows | {"target": TensorSpec((8, 1), "int64")}, 1, device=device),
    ]


def layer_norm(cls):
    module = cls(8)
    with torch.no_grad():
        module.weight.copy_(torch.linspace(0.5, 2, 8))
        module.bias.copy_(torch.linspace(-1, 1, 8))
    return module
