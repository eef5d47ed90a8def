"""Liger's kernels, called as autograd would call them."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor

from shmoo.measure.case import EPS
from shmoo.workload import Workload

_FUNCTIONS = {
    "layer_norm": "LigerLayerNormFunction",
    "rms_norm": "LigerRMSNormFunction",
    "softmax": "LigerSoftmaxFunction",
    "group_norm": "LigerGroupNormFunction",
}


class _Context:
    """Stands in for autograd's, so that a backward can be timed alone."""

    needs_input_grad = (True,) * 8

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = tensors


def call(workload: Workload, t: Mapping[str, Tensor]) -> Callable[[], Any]:
    size = workload.size
    assert size is not None
    function = getattr(import_module(f"liger_kernel.ops.{size.op}"), _FUNCTIONS[size.op])
    if size.op == "softmax":
        arguments: tuple[Any, ...] = (t["x"] if "x" in t else t["y"].float().log().to(t["y"].dtype),)
    elif size.op == "rms_norm":  # in fp32 throughout, and leaving dy as it is
        arguments = (t["x"], t["weight"], EPS, 0.0, "gemma", False)
    else:
        grouping = (size.c, size.groups) if size.groups else ()
        arguments = (t["x"], t["weight"], t.get("bias", t["weight"]), *grouping, EPS)
    if workload.direction == "forward":
        return lambda: function.forward(_Context(), *arguments)
    context = _Context()
    function.forward(context, *arguments)
    if size.op == "softmax":
        context.save_for_backward(t["y"].contiguous())
    return partial(function.backward, context, t["dy"])
