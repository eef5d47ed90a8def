"""All that the ops use of torch's private API."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd import forward_ad, profiler

_C: Any = torch._C

# The ops that autocast runs in fp32 on a GPU. Releases of torch differ in this.
AUTOCAST_TO_FP32 = frozenset(
    name.partition(".")[0]
    for name in ("sum", "logsumexp", "group_norm", "layer_norm", "rms_norm", "softmax.int", "log_softmax.int")
    if _C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCUDA")
)


def is_watched() -> bool:
    """Whether a mode, a tracer, a transform or the profiler expects to see each op in the dispatcher."""
    modes = _C._len_torch_dispatch_stack() or _C._len_torch_function_stack()
    return bool(
        modes or _C._is_tracing() or _C._are_functorch_transforms_active() or profiler._is_profiler_enabled
    )


def unchecked_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its checks for transforms. Only for a call that nothing watches."""
    base: Any = super(torch.autograd.Function, function)
    apply: Callable[..., Any] = base.apply
    return apply


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, which must not be dropped in silence."""
    return bool(forward_ad._current_level >= 0)


def below_autograd() -> AbstractContextManager[None]:
    guard: AbstractContextManager[None] = _C._AutoDispatchBelowAutograd()
    return guard
