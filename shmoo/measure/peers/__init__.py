"""The other ways to run a workload, and the limit: one elementwise kernel that moves the same bytes."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from heuristics.problem.named_ops import NORMALIZATIONS
from schedulers.ir.types import Types
from schedulers.runtime.evaluating import evaluate
from schedulers.torch_internals import fake_tensors, inductor_on
from shmoo.measure.case import Call, Case, allocate, scalars_of
from shmoo.measure.peers import aten, liger
from shmoo.results.row import LIMIT
from shmoo.workload import Workload


def calls(name: str, case: Case) -> list[Call]:
    """One for each of the case's sets. A peer's call returns the first output, alone or ahead of others."""
    workload = case.workload
    if name == LIMIT:
        return [_limit(workload, tensors) for tensors in case.sets]
    case.restore()
    sets = [_inputs(workload, tensors) for tensors in case.sets]
    if name == "liger":
        return [liger.call(workload, tensors) for tensors in sets]
    if name == "torch.compile":
        peer = _compiled(workload)
    elif name == "cudnn":
        peer = aten.cudnn(workload, sets[0])
    else:
        peer = aten.native(workload, compiled=False)
        if workload.op in ("group_norm_backward", "instance_norm_backward"):  # as its forward saves it
            sets = [tensors | {"x": tensors["x"].contiguous()} for tensors in sets]
    return [partial(peer, tensors) for tensors in sets]


def _limit(workload: Workload, tensors: Mapping[str, Tensor]) -> Call:
    main = next(iter(tensors.values()))
    if workload.op == "cross_entropy_backward" and workload.size:
        return partial(torch.neg, main, out=tensors["dx"])
    if workload.direction == "backward":
        return partial(torch.add, main, tensors["dy"], out=tensors["dx"])
    if workload.size and workload.op in NORMALIZATIONS:
        return partial(torch.neg, main, out=tensors["y"])
    layouts = workload.subject().layouts
    moved = workload.tensor_bytes if workload.size else sum(prod(t.shape) * t.itemsize for t in layouts)
    dtype = main.dtype if workload.size else torch.float16  # a plan's own type may have no negation
    source, copy = (main.new_zeros(max(1, moved // dtype.itemsize // 2), dtype=dtype) for _ in range(2))
    return partial(torch.neg, source, out=copy)


def _inputs(workload: Workload, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if workload.size:
        return aten.as_torch_sees(workload, tensors)
    fusion = workload.subject().fusion
    return {n: t.clone() if n in fusion.outputs else t for n, t in tensors.items() if n in fusion.inputs}


def _traced_plan(workload: Workload) -> aten.Peer:
    """The fusion as a graph of torch's ops, which is what a user would give torch.compile."""
    from torch.fx.experimental.proxy_tensor import make_fx

    subject = workload.subject()
    fusion, layouts = subject.fusion, subject.layouts
    inputs = [layout for layout in layouts if layout.name in fusion.inputs]
    outputs = {layout.name: layout for layout in layouts}

    def maths(*tensors: Tensor) -> list[Tensor]:
        named = {layout.name: tensor for layout, tensor in zip(inputs, tensors, strict=True)}
        wide = getattr(torch, Types(fusion, {layout.name: layout.dtype for layout in layouts}).real)
        results = evaluate(fusion, subject.axis_sets, named, scalars_of(workload), wide, subject.shape)
        return [t.to(getattr(torch, outputs[n].dtype)).expand(outputs[n].shape) for n, t in results.items()]

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with fake_tensors():
        graph = make_fx(maths)(*(allocate(layout, device) for layout in inputs))
    names = [layout.name for layout in inputs]
    return lambda tensors: graph(*[tensors[name] for name in names])


def _compiled(workload: Workload, backend: Any = "inductor") -> aten.Peer:
    torch.compiler.reset()  # or Dynamo's limit on recompiles is reached after a few sizes
    peer = aten.native(workload, compiled=True) if workload.size else _traced_plan(workload)
    return torch.compile(lambda tensors: peer(tensors), fullgraph=True, dynamic=False, backend=backend)


class _Compiled(BaseException):
    """Ends a call once its kernels are in Inductor's cache. Dynamo would wrap an Exception."""


def precompile(workload: Workload, device: str = "cuda") -> None:
    """Fill Inductor's cache and run nothing: its autotuning must wait for a quiet GPU."""

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> None:
        inductor_on(graph, inputs)
        raise _Compiled

    peer = _compiled(workload, backend)
    with fake_tensors(), suppress(_Compiled):
        layouts = workload.subject().layouts
        peer(_inputs(workload, {layout.name: allocate(layout, torch.device(device)) for layout in layouts}))
