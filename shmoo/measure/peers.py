"""The other ways to run batch norm, and the limit: one elementwise kernel that moves the same bytes."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from shmoo.measure.case import Call, Case
from shmoo.measure.reference import EPS, MOMENTUM
from shmoo.workload import Workload

aten = torch.ops.aten
Tensor = torch.Tensor
Peer = Callable[..., Any]


def _cudnn_forward(x: Tensor, weight: Tensor, bias: Tensor, running_mean: Tensor, running_var: Tensor) -> Any:
    return aten.cudnn_batch_norm(x, weight, bias, running_mean, running_var, True, MOMENTUM, EPS)


def _aten_forward(x: Tensor, weight: Tensor, bias: Tensor, running_mean: Tensor, running_var: Tensor) -> Any:
    return aten.native_batch_norm(x, weight, bias, running_mean, running_var, True, MOMENTUM, EPS)


def _traced_forward(
    x: Tensor, weight: Tensor, bias: Tensor, running_mean: Tensor, running_var: Tensor
) -> Any:
    return (torch.nn.functional.batch_norm(x, running_mean, running_var, weight, bias, True, MOMENTUM, EPS),)


def _cudnn_backward(
    x: Tensor, dy: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor, reserve: Tensor
) -> Any:
    return aten.cudnn_batch_norm_backward(x, dy, weight, None, None, mean, rstd, EPS, reserve)


def _aten_backward(x: Tensor, dy: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor) -> Any:
    # Compiled, this decomposes as the backward of a compiled model does.
    return aten.native_batch_norm_backward(dy, x, weight, None, None, mean, rstd, True, EPS, [True] * 3)


def _compiled(forward: bool, backend: Any = "inductor") -> Peer:
    torch.compiler.reset()  # or Dynamo's limit on recompiles is reached after a few sizes
    function: Peer = _traced_forward if forward else _aten_backward
    return torch.compile(function, fullgraph=True, dynamic=False, backend=backend)


def calls(name: str, case: Case) -> list[Call]:
    """One for each of the case's sets. A peer's call returns its outputs, the full-size one first."""
    if name == "limit":
        if case.forward:
            return [partial(torch.neg, s["x"], out=s["y"]) for s in case.sets]
        return [partial(torch.add, s["x"], s["dy"], out=s["dx"]) for s in case.sets]
    peer: Peer
    if name == "torch.compile":
        peer = _compiled(case.forward)
    elif name == "aten":
        peer = _aten_forward if case.forward else _aten_backward
    elif case.forward:
        peer = _cudnn_forward
    else:
        scratch = (case.vectors["weight"].clone() for _ in range(4))
        peer = partial(_cudnn_backward, reserve=_cudnn_forward(case.sets[0]["x"], *scratch)[3])
    full = ("x",) if case.forward else ("x", "dy")
    return [
        partial(peer, *(s[n] for n in full), *(v.clone() for v in case.vectors.values())) for s in case.sets
    ]


class _Compiled(BaseException):
    """Ends a call once its kernels are in Inductor's cache. Dynamo would wrap an Exception."""


def precompile(workload: Workload) -> None:
    """Fill Inductor's cache and run nothing: its autotuning must wait for a quiet GPU."""
    from torch._inductor.compile_fx import compile_fx
    from torch._subclasses import FakeTensorMode

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> None:
        compile_fx(graph, inputs)
        raise _Compiled

    forward = workload.direction == "forward"
    dtype, layout = getattr(torch, workload.dtype), torch.channels_last
    with FakeTensorMode(allow_non_fake_inputs=True), suppress(_Compiled):
        shapes = [workload.shape] * (1 if forward else 2)
        full = [torch.empty(shape, dtype=dtype, device="cuda", memory_format=layout) for shape in shapes]
        vectors = [torch.empty(workload.c, device="cuda") for _ in range(4 if forward else 3)]
        _compiled(forward, backend)(*full, *vectors)
