"""The maths of each op, as fusions. The names match the operands of `Problem.of`."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from heuristics.problem.named_ops import BACKWARD, CHANNEL_NORMS, PLAIN_OPS, ROW_NORMS, SOFTMAXES
from schedulers.ir.fusion import Fusion
from schedulers.ir.reducers import EXPONENTIALS
from schedulers.ir.value import SHARE, Value, moments, reduce, scalar, tensor, where

x, dy, share = tensor("x"), tensor("dy"), Value("scalar", detail=SHARE)


def _silu_backward(z: Value) -> Value:
    gate = z.sigmoid()
    return dy * (gate + gate * (z - z * gate))  # two fused multiply-adds


def _gelu_backward(z: Value) -> Value:
    return dy * (Value("normal_cdf", (z,)) + z * Value("gaussian", (z,)) * math.sqrt(0.5 / math.pi))


def _hardswish_backward(z: Value) -> Value:
    return where(z <= -3, 0, where(z < 3, dy * (z * (1 / 3) + 0.5), dy))


# GELU's tanh form is z × sigmoid(z × (LINEAR + CUBIC × z²)), which takes fewer instructions than a tanh.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


def _tanh_gate(z: Value) -> Value:
    return (z * (z * z * _CUBIC + _LINEAR)).sigmoid()


def _gelu_tanh_backward(z: Value) -> Value:
    gate = _tanh_gate(z)
    spread = (gate - gate * gate) * z  # zero wherever z² would overflow, so it is multiplied first
    return dy * (gate + spread * _LINEAR + spread * z * (z * (3 * _CUBIC)))


Activation = tuple[Callable[[Value], Value], Callable[[Value], Value]]
"""The function, and the gradient of its input."""

ACTIVATIONS: dict[str | None, Activation] = {
    None: (lambda z: z, lambda z: dy),
    "relu": (lambda z: z.maximum(0), lambda z: where(z <= 0, 0, dy)),
    "relu6": (lambda z: z.maximum(0).minimum(6), lambda z: where(z <= 0, 0, where(z >= 6, 0, dy))),
    "hardswish": (lambda z: z * (z * (1 / 6) + 0.5).maximum(0).minimum(1), _hardswish_backward),
    "silu": (lambda z: z * z.sigmoid(), _silu_backward),
    "gelu": (lambda z: z * Value("normal_cdf", (z,)), _gelu_backward),
    "gelu_tanh": (lambda z: z * _tanh_gate(z), _gelu_tanh_backward),
}


def leaky_slope(name: str | None) -> float | None:
    """Of "leaky_relu(0.2)", or torch's default for a bare "leaky_relu". None for any other name."""
    if name == "leaky_relu":
        return 0.01
    if not (isinstance(name, str) and name.startswith("leaky_relu(") and name.endswith(")")):
        return None
    try:
        return float(name[len("leaky_relu(") : -1])
    except ValueError:
        return None


def activation(name: str | None) -> Activation:
    """A row of `ACTIVATIONS`, or a leaky ReLU of any slope."""
    if (slope := leaky_slope(name)) is None:
        return ACTIVATIONS[name]
    return lambda z: where(z > 0, z, z * slope), lambda z: where(z > 0, dy, dy * slope)


@cache
def plain(op: str, cast: str | None = None) -> Fusion:
    """`cast` is a type to which each element is rounded first."""
    if op.startswith("var"):
        mean, squares = moments(x)
        return Fusion(op, var=squares * scalar("per_degree"), **({"mean": mean} if op == "var_mean" else {}))
    return Fusion(op, **{op: getattr(x.to(cast) if cast else x, op)()})


@cache
def plain_backward(op: str, through_mean: bool = False) -> Fusion:
    """`dy` is the first result's gradient. Statistics are taken again: the forward's are rounded."""
    if op.startswith("var"):
        dx = (x - moments(x)[0]) * (dy * scalar("per_degree") * 2)
        return Fusion(op + BACKWARD, dx=dx + tensor("dmean") * share if through_mean else dx)
    if op == "logsumexp":
        peak, total = reduce(EXPONENTIALS, x)
        return Fusion(op + BACKWARD, dx=(x - peak).exp() * (dy / total))
    hit = x.eq(tensor("y"))  # ties share the gradient evenly
    return Fusion(op + BACKWARD, dx=hit * (dy / where(hit, 1.0, 0.0).sum()))


@cache
def softmax(op: str, cast: str | None = None) -> Fusion:
    return Fusion(op, y=getattr(x.to(cast) if cast else x, op)())


@cache
def softmax_backward(op: str) -> Fusion:
    y = tensor("y")
    return Fusion(op + BACKWARD, dx=y * (dy - (dy * y).sum()) if op == "softmax" else dy - y.exp() * dy.sum())


class Norm(NamedTuple):
    """activation(normalized × weight + bias + residual). "batch_norm_eval" is given its statistics."""

    op: str
    weight: bool = True
    bias: bool = True
    residual: bool = False
    activation: str | None = None

    def gain(self, rstd: Value) -> Value:
        return rstd * tensor("weight") if self.weight else rstd

    def before_activation(self, centred: Value, gain: Value) -> Value:
        # The mean goes first: folded into the bias, a large one would cancel.
        z = centred * gain
        z = z + tensor("bias") if self.bias else z
        return z + tensor("residual") if self.residual else z


@cache
def norm(kind: Norm, running: bool = False) -> Fusion:
    saved = {}
    if kind.op == "rms_norm":
        centred, var = x, (x * x).sum() * share
    else:
        if kind.op == "batch_norm_eval":
            mean, var = tensor("running_mean"), tensor("running_var")
        else:
            mean, squares = moments(x)
            var = squares * share
        centred, saved["mean"] = x - mean, mean
    saved["rstd"] = rstd = (var + scalar("eps")).rsqrt()
    if kind.op == "instance_norm":
        saved["var"] = var
    if running:
        saved |= _running(mean, squares * scalar("per_degree"))
    y = activation(kind.activation)[0](kind.before_activation(centred, kind.gain(rstd)))
    return Fusion(kind.op, y=y, **saved)


def _running(mean: Value, unbiased: Value) -> dict[str, Value]:
    momentum, retained = scalar("momentum"), scalar("retained")
    return {
        "running_mean": tensor("running_mean") * retained + mean * momentum,
        "running_var": tensor("running_var") * retained + unbiased * momentum,
    }


INSTANCE_NORM_UPDATE = Fusion(
    "instance_norm_update", **_running(tensor("mean").mean(), tensor("var").mean() * scalar("unbiasing"))
)


@cache
def norm_backward(kind: Norm, dweight: bool = True, dbias: bool = True) -> Fusion:
    """The activation's input is worked out again, which saves storing it and reading it back."""
    rstd = tensor("rstd")
    centred, gain = x if kind.op == "rms_norm" else x - tensor("mean"), kind.gain(rstd)
    dz = activation(kind.activation)[1](kind.before_activation(centred, gain))
    if kind.op.startswith("batch_norm"):  # a channel's own sums are its gradients
        total, moment = dz.sum(), (dz * centred).sum() * rstd
        pull = gain * share
        dx = (
            dz * gain
            if kind.op == "batch_norm_eval"
            else dz * gain - (centred * (moment * rstd * pull) + total * pull)
        )
    else:
        total, moment = dz.sum(axis_set=1), (dz * rstd * centred).sum(axis_set=1)
        scaled = dz * gain
        dx = scaled - centred * ((scaled * centred).mean() * rstd * rstd)
        dx = dx if kind.op == "rms_norm" else dx - scaled.mean()
    wanted = {"dresidual": kind.residual and kind.activation, "dweight": dweight, "dbias": dbias}
    gradients = {name: value for name, value in zip(wanted, (dz, moment, total), strict=True) if wanted[name]}
    return Fusion(kind.op + BACKWARD, dx=dx, **gradients)


def named(op: str) -> Fusion:
    """For an op of `Problem.of`."""
    name, backward = op.removesuffix(BACKWARD), op.endswith(BACKWARD)
    if name in PLAIN_OPS:
        return plain(name)
    if name in SOFTMAXES:
        return softmax_backward(name) if backward else softmax(name)
    if name not in (*CHANNEL_NORMS, *ROW_NORMS):
        raise ValueError(f"no formula for an op named {op!r}")
    kind = Norm(name, bias=name != "rms_norm")
    return norm_backward(kind, True, kind.bias) if backward else norm(kind, name == "batch_norm")


def per_degree(count: int, correction: float = 1) -> float:
    return 1 / (count - correction) if count > correction else math.inf
