"""Running a case: forward and backward, compiled for each side."""

from collections.abc import Callable, Sequence
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shmoo.backend_bench.regions.case import Case
from shmoo.backend_bench.regions.language import liger
from shmoo.backend_bench.regions.suite import CASES
from shmoo.backend_bench.sides import LIGER, SIDES, STOCK
from shmoo.backend_bench.worker import compiling

SEED = 0

Function = Callable[..., Any]


class Step:
    """Forward and backward on one set of inputs."""

    def __init__(self, function: Function, inputs: Sequence[Tensor], tangents: Sequence[Tensor]) -> None:
        self._function, self._inputs, self._tangents = function, inputs, tangents

    def forward(self) -> None:
        # A leaf remembers the stream of its first use, which a CUDA graph's capture must not touch.
        leaves = [t.detach().requires_grad_(t.requires_grad) for t in self._inputs]
        self._pending = as_tuple(self._function(*leaves)), [t for t in leaves if t.requires_grad]

    def backward(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Returns the outputs and the gradients."""
        outputs, leaves = self._pending
        del self._pending
        ends = [output for output in outputs if output.requires_grad]
        gradients = torch.autograd.grad(ends, leaves, self._tangents) if leaves else ()
        return [output.detach() for output in outputs], gradients

    def __call__(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        self.forward()
        return self.backward()


def as_tuple(outputs: Any) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def tangents_of(function: Function, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The gradients from later layers. A loss gets 1, as from `backward()`."""

    def tangent(output: Tensor) -> Tensor:
        # In any other layout, torch would copy it before backward.
        is_last = output.dim() == 4 and output.is_contiguous(memory_format=torch.channels_last)
        make = torch.randn_like if output.dim() else torch.ones_like
        return make(output, memory_format=torch.channels_last if is_last else torch.contiguous_format)

    torch.manual_seed(SEED + 1)
    return [tangent(output) for output in as_tuple(function(*inputs)) if output.requires_grad]


class Compiled(NamedTuple):
    case: Case
    device: str
    functions: dict[str, Function]
    """Of both sides, and Liger's if it has the op."""

    def inputs(self, seed: int = SEED) -> list[Tensor]:
        return self.case.inputs(self.device, tiny=self.device == "cpu", seed=seed)

    def tangents(self, side: str = STOCK) -> list[Tensor]:
        return tangents_of(self.functions[side], self.inputs())

    def step(self, side: str, tangents: Sequence[Tensor], seed: int = SEED) -> Step:
        return Step(self.functions[side], self.inputs(seed), tangents)


@cache
def compiled_case(name: str, device: str, force: bool) -> Compiled:
    function = CASES[name].function

    def compiled(side: str) -> Function:
        # Dynamo compiles one code object only a few times, and a function serves several cases.
        copy = FunctionType(function.__code__.replace(), function.__globals__)
        return compiling.compiled(copy, side, force, fullgraph=True, dynamic=False)

    functions = {side: compiled(side) for side in SIDES}
    if device == "cuda" and function in liger.FUNCTIONS and liger.is_installed():
        functions[LIGER] = liger.FUNCTIONS[function]
    return Compiled(CASES[name], device, functions)
