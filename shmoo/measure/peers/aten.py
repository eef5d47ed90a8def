"""Each named op through torch: ATen's kernels, cuDNN's, and what torch.compile is given.

A backward is the op that autograd would call. Compiled, it decomposes as a compiled model's backward does.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from heuristics.problem.named_ops import BACKWARD, LOSSES, PLAIN_OPS
from shmoo.measure.case import EPS, IGNORED, MOMENTUM
from shmoo.sizes.size import Size
from shmoo.workload import Workload

aten = torch.ops.aten
Tensors = Mapping[str, Tensor]
Peer = Callable[[Tensors], Any]
"""Returns its results, or the first alone."""

_FULL_SIZE = ("x", "y", "dy")
_ALL = [True] * 3
_MEAN = 1  # ATen's number for that reduction


def as_torch_sees(workload: Workload, tensors: Tensors) -> dict[str, Tensor]:
    """The inputs in torch's shapes. The small ones are copies, since a peer may update them."""
    size = workload.size
    assert size is not None
    fusion, dims = workload.subject().fusion, workload.subject().dims
    if size.op in LOSSES:
        x, target = tensors["x"], tensors["target"].flatten()
        if workload.direction == "forward":
            return {"x": x, "target": target}
        dy, count = (tensors[name].to(x.dtype).view(()) for name in ("dy", "count"))
        return {"y": x.log_softmax(1), "target": target, "dy": dy, "count": count}  # as torch saves them
    shaped = {}
    for name in fusion.inputs:
        if name in _FULL_SIZE:
            shaped[name] = tensors[name].flatten(1, 2) if size.groups else tensors[name]
        elif size.dims and name in ("weight", "bias"):
            shaped[name] = tensors[name].reshape(size.tensor_shape[dims[0] :]).clone()
        elif name in tensors:
            small = tensors[name].contiguous().clone()
            shaped[name] = small if size.dims else small.flatten()
    if workload.op == "group_norm_backward":  # torch saves these in the input's type
        shaped |= {name: shaped[name].view(size.n, -1).to(shaped["x"].dtype) for name in ("mean", "rstd")}
    return shaped


def _batch_norm_arguments(t: Tensors) -> tuple[Any, ...]:
    return t["x"], t["weight"], t["bias"], t["running_mean"], t["running_var"], True, MOMENTUM, EPS


def cudnn(workload: Workload, first: Tensors) -> Peer:
    """Only for batch norm."""
    if workload.direction == "forward":
        return lambda t: aten.cudnn_batch_norm(*_batch_norm_arguments(t))
    scratch = {name: first["weight"].clone() for name in ("bias", "running_mean", "running_var")}
    reserve = aten.cudnn_batch_norm(*_batch_norm_arguments({**first, **scratch}))[3]
    return lambda t: aten.cudnn_batch_norm_backward(
        t["x"], t["dy"], t["weight"], None, None, t["mean"], t["rstd"], EPS, reserve
    )


def native(workload: Workload, compiled: bool) -> Peer:
    size = workload.size
    assert size is not None
    if size.op in PLAIN_OPS:
        return partial(_plain, size)
    if workload.op.endswith(BACKWARD):
        return partial(_backward, size, compiled)
    if size.op == "batch_norm" and not compiled:  # the functional form would go to cuDNN
        return lambda t: aten.native_batch_norm(*_batch_norm_arguments(t))
    return partial(_forward, size)


def _plain(size: Size, t: Tensors) -> Any:
    dims = size.dims or ()
    if size.op.startswith("arg"):
        return getattr(torch, size.op)(t["x"], dims[0] if len(dims) == 1 else None)
    return getattr(torch, size.op)(t["x"], dims)


def _forward(size: Size, t: Tensors) -> Tensor:
    x = t["x"]
    if size.op == "batch_norm":
        return F.batch_norm(
            x, t["running_mean"], t["running_var"], t["weight"], t["bias"], True, MOMENTUM, EPS
        )
    if size.op == "instance_norm":
        return F.instance_norm(x, weight=t["weight"], bias=t["bias"], eps=EPS)
    if size.groups:
        return F.group_norm(x, size.groups, t["weight"], t["bias"], EPS)
    if size.op == "layer_norm":
        return F.layer_norm(x, t["weight"].shape, t["weight"], t["bias"], EPS)
    if size.op == "rms_norm":
        return F.rms_norm(x, list(t["weight"].shape), t["weight"], EPS)
    if size.op in LOSSES:
        return F.cross_entropy(x, t["target"], ignore_index=IGNORED)
    y: Tensor = getattr(torch, size.op)(x, *(size.dims or ()))
    return y


def _backward(size: Size, compiled: bool, t: Tensors) -> Any:
    dy = t["dy"]
    if size.op in LOSSES:
        dy = aten.nll_loss_backward(dy, t["y"], t["target"], None, _MEAN, IGNORED, t["count"])
        return aten._log_softmax_backward_data(dy, t["y"], 1, dy.dtype)
    if "y" in t:
        return getattr(aten, f"_{size.op}_backward_data")(dy, t["y"], *(size.dims or ()), dy.dtype)
    x, rstd, weight = t["x"], t["rstd"], t["weight"]
    if size.op == "batch_norm":
        return aten.native_batch_norm_backward(dy, x, weight, None, None, t["mean"], rstd, True, EPS, _ALL)
    if size.op == "layer_norm":  # of the bias, only its presence and type count
        return aten.native_layer_norm_backward(dy, x, weight.shape, t["mean"], rstd, weight, weight, _ALL)
    if size.op == "rms_norm":
        return aten._fused_rms_norm_backward(dy, x, weight.shape, rstd, weight, _ALL[:2])
    # ATen has only a contiguous group norm, and an instance norm has a group for each channel.
    dy, groups = dy if compiled else dy.contiguous(), size.groups or size.c
    mean, rstd = (statistic.view(size.n, groups).to(x.dtype) for statistic in (t["mean"], rstd))
    return aten.native_group_norm_backward(
        dy, x, mean, rstd, weight, size.n, size.c, size.h * size.w, groups, _ALL
    )
