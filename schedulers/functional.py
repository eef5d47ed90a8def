"""Ops with torch's names and signatures. `params=` replaces the heuristic's pick."""

# Importing this one module must register every op that an exported program may hold.
import schedulers.ops.synced_operators
import schedulers.runtime.tracing  # noqa: F401
from schedulers.ops.clipping import clip_grad_norm_
from schedulers.ops.losses import cross_entropy, linear_cross_entropy
from schedulers.ops.norms import batch_norm, group_norm, instance_norm, layer_norm, rms_norm
from schedulers.ops.reductions import (
    amax,
    amin,
    argmax,
    argmin,
    log_softmax,
    logsumexp,
    mean,
    softmax,
    sum,
    var,
    var_mean,
)

__all__ = [
    "amax",
    "amin",
    "argmax",
    "argmin",
    "batch_norm",
    "clip_grad_norm_",
    "cross_entropy",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "linear_cross_entropy",
    "log_softmax",
    "logsumexp",
    "mean",
    "rms_norm",
    "softmax",
    "sum",
    "var",
    "var_mean",
]
