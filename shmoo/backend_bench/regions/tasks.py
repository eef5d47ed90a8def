"""What runs in the workers. Each keeps both sides of the cases that it compiled."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heuristics.arithmetic import cdiv, clamp
from schedulers import fuser
from shmoo.backend_bench.regions.case import Case
from shmoo.backend_bench.regions.suite import CASES
from shmoo.backend_bench.regions.reference import exactly, in_float64
from shmoo.backend_bench.sides import SIDES, STOCK, in_turns
from shmoo.backend_bench.worker import compiling, sharing, timing
from shmoo.backend_bench.worker.errors import relative_error
from shmoo.measure.footprint import L2_MULTIPLE, MOST_SETS
from shmoo.measure.timing import summarize, timer_factory

# One side's turn at the GPU.
TURN_MS = 12.0
SEED = 0

Function = Callable[..., Any]


class _Step:
    """Forward and backward on one set of inputs."""

    def __init__(self, function: Function, inputs: Sequence[Tensor], tangents: Sequence[Tensor]) -> None:
        self._function, self._inputs, self._tangents = function, inputs, tangents

    def forward(self) -> None:
        # A leaf remembers the stream of its first use, which a CUDA graph's capture must not touch.
        leaves = [t.detach().requires_grad_(t.requires_grad) for t in self._inputs]
        self._pending = _as_tuple(self._function(*leaves)), [t for t in leaves if t.requires_grad]

    def backward(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Returns the outputs and the gradients."""
        outputs, leaves = self._pending
        del self._pending
        gradients = torch.autograd.grad(outputs, leaves, self._tangents) if leaves else ()
        return [output.detach() for output in outputs], gradients

    def __call__(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        self.forward()
        return self.backward()


def _as_tuple(outputs: Any) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


class _Compiled(NamedTuple):
    case: Case
    device: str
    functions: dict[str, Function]

    def inputs(self, seed: int = SEED) -> list[Tensor]:
        return self.case.inputs(self.device, tiny=self.device == "cpu", seed=seed)

    def tangents(self, function: Function, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The gradients from later layers. In any other layout, torch would copy them before backward."""
        torch.manual_seed(SEED + 1)
        outputs = [t for t in _as_tuple(function(*inputs)) if t.requires_grad]
        is_last = [t.dim() == 4 and t.is_contiguous(memory_format=torch.channels_last) for t in outputs]
        return [
            torch.randn_like(t, memory_format=torch.channels_last if last else torch.contiguous_format)
            for t, last in zip(outputs, is_last, strict=True)
        ]


@cache
def _compiled(name: str, device: str, force: bool) -> _Compiled:
    def compiled(side: str) -> Function:
        # Dynamo compiles one code object only a few times, and a function serves several cases.
        function = CASES[name].function
        copy = FunctionType(function.__code__.replace(), function.__globals__)
        return compiling.compiled(copy, side, force, fullgraph=True, dynamic=False)

    return _Compiled(CASES[name], device, {side: compiled(side) for side in SIDES})


def build(name: str, device: str, force: bool, gpu_lock: str) -> list[dict[str, Any]]:
    """Compiles both sides by running them, and returns the backend's decisions."""
    sharing.join(gpu_lock)
    compiled = _compiled(name, device, force)
    try:
        with fuser.report() as report:
            for function in compiled.functions.values():
                _Step(function, compiled.inputs(), compiled.tangents(function, compiled.inputs()))()
        _load_exact_kernels(compiled)
    finally:
        sharing.release(device)
    return compiling.described(report)


def _load_exact_kernels(compiled: _Compiled) -> None:
    """CUDA loads torch's kernels at their first use. That is better done now than in the GPU's turn."""
    inputs = in_float64(compiled.case.inputs(compiled.device, tiny=True))
    function = exactly(compiled.case.function, torch.ones((), device=compiled.device))
    for output in _Step(function, inputs, compiled.tangents(function, inputs))()[0]:
        relative_error(output, output)


def measure(name: str, device: str, force: bool, gpu_lock: str) -> dict[str, Any]:
    """If this process replaces one that crashed, it compiles the case again, from the caches."""
    sharing.join(gpu_lock)
    compiled = _compiled(name, device, force)
    try:
        tangents = compiled.tangents(compiled.functions[STOCK], compiled.inputs())
        masks = {side: _mask(compiled, side, tangents) for side in SIDES}
        sides: dict[str, dict[str, Any]] = {
            side: {"errors": _errors(compiled, side, tangents, masks[side])} for side in SIDES
        }
        stock_mask, fused_mask = masks.values()
        same_mask = None if stock_mask is None or fused_mask is None else torch.equal(stock_mask, fused_mask)
        if device == "cuda":
            for side, rounds in _rounds_us(compiled, tangents).items():
                sides[side] |= {"rounds_us": rounds, "peak_bytes": _peak_bytes(compiled, side, tangents)}
        return {"card": timing.card(device), "same_mask": same_mask, "sides": sides}
    finally:
        sharing.release(device)


def _mask(compiled: _Compiled, side: str, tangents: Sequence[Tensor]) -> Tensor | None:
    """The elements that dropout keeps, which are those that get a gradient."""
    if not compiled.case.region.drops:
        return None
    kept = []
    for seed in (1, 2):  # one gradient in millions is zero by chance, but not for two different inputs
        step = _Step(compiled.functions[side], compiled.inputs(seed), tangents)
        torch.manual_seed(SEED)
        kept.append(step()[1][0] != 0)
    return kept[0] | kept[1]


def _errors(
    compiled: _Compiled, side: str, tangents: Sequence[Tensor], mask: Tensor | None
) -> dict[str, float]:
    """Of each output, each gradient, and each input that the region updates."""

    def results(
        function: Function, inputs: Sequence[Tensor], tangents: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        named = dict(zip(inspect.signature(compiled.case.function).parameters, inputs, strict=True))
        torch.manual_seed(SEED)
        outputs, gradients = _Step(function, inputs, tangents)()
        leaves = [name for name, tensor in named.items() if tensor.requires_grad]
        return (
            {f"output {number}": output for number, output in enumerate(outputs)}
            | {f"output in {name}": named[name] for name in compiled.case.region.updates}
            | {f"gradient of {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
        )

    expected = results(
        exactly(compiled.case.function, mask), in_float64(compiled.inputs()), in_float64(tangents)
    )
    found = results(compiled.functions[side], compiled.inputs(), tangents)
    return {name: relative_error(found[name], value) for name, value in expected.items()}


def _calls(compiled: _Compiled, tangents: Sequence[Tensor]) -> tuple[int, dict[str, list[Function]]]:
    """The number of input sets, and each side's calls on them: every forward, and then every backward.

    As in a model, a call then finds neither its inputs nor what forward saved still in the L2.
    """
    size = sum(t.nbytes for t in compiled.inputs())
    count = clamp(cdiv(L2_MULTIPLE * torch.cuda.get_device_properties().L2_cache_size, size), 2, MOST_SETS)
    sets = [(compiled.inputs(seed), [t.clone() for t in tangents]) for seed in range(count)]
    steps = {side: [_Step(compiled.functions[side], *tensors) for tensors in sets] for side in SIDES}
    return count, {
        side: [step.forward for step in own] + [step.backward for step in own] if tangents else [*own]
        for side, own in steps.items()
    }


def _rounds_us(compiled: _Compiled, tangents: Sequence[Tensor]) -> dict[str, list[float]]:
    sharing.release(compiled.device)  # a capture cannot free what the reference left in the cache
    count, calls = _calls(compiled, tangents)
    make_timer = timer_factory("spaced", "rotate")
    timers = {side: make_timer(calls[side]) for side in SIDES}
    return in_turns(lambda side: summarize(timers[side].sample(TURN_MS)).time_us * len(calls[side]) / count)


def _peak_bytes(compiled: _Compiled, side: str, tangents: Sequence[Tensor]) -> int:
    """With one set of inputs, and their tangents."""
    inputs = compiled.inputs()
    given = sum(t.nbytes for t in (*inputs, *tangents))
    return given + timing.added_bytes(_Step(compiled.functions[side], inputs, tangents))


def kernel_us(name: str, device: str, force: bool, gpu_lock: str) -> dict[str, dict[str, float]]:
    """For each side, each kernel's time in one forward and backward."""
    if device != "cuda":
        return {side: {} for side in SIDES}
    compiled, lock = _compiled(name, device, force), sharing.join(gpu_lock)
    try:
        count, calls = _calls(compiled, compiled.tangents(compiled.functions[STOCK], compiled.inputs()))
        totals = {side: timing.kernel_us(partial(_call_all, calls[side]), lock) for side in SIDES}
        del calls
        return {side: {kernel: us / count for kernel, us in totals[side].items()} for side in SIDES}
    finally:
        sharing.release(device)


def _call_all(calls: Sequence[Function]) -> list[object]:
    return [call() for call in calls]
