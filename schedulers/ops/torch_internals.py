"""All that the ops use of torch's private API."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch.autograd import forward_ad

_C: Any = torch._C

_PLAIN_KEYS = ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "ADInplaceOrView", "AutocastCPU", "AutocastCUDA")
_UNUSUAL = ~reduce(or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, key)).raw_repr() for key in _PLAIN_KEYS))
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

# The ops that autocast runs in fp32 on a GPU. Releases of torch differ in this.
AUTOCAST_TO_FP32 = frozenset(
    name.partition(".")[0]
    for name in ("sum", "logsumexp", "group_norm", "layer_norm", "rms_norm", "softmax.int", "log_softmax.int")
    if _C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCUDA")
)


def is_plain_call(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether nothing is watching, and every tensor's values are simply in its memory."""
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN_TYPES or _C._dispatch_keys(tensor).raw_repr() & _UNUSUAL
        ):
            return False
    return not (_C._len_torch_dispatch_stack() or _C._is_tracing() or _C._are_functorch_transforms_active())


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, which must not be dropped in silence."""
    return bool(forward_ad._current_level >= 0)


def below_autograd() -> AbstractContextManager[None]:
    guard: AbstractContextManager[None] = _C._AutoDispatchBelowAutograd()
    return guard
