"""A slice as a module of its own, with weights and inputs on a device."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from schedulers.torch_internals.value_guessing import is_fake
from schedulers.torch_internals.varying_sizes import let_vary
from shmoo.backend_bench.zoo.cutting import Cut
from shmoo.backend_bench.zoo.fake_weights import Call
from shmoo.backend_bench.zoo.nested_tensors import leaves, mapped, tensors_in

# Added to weights that start all alike. A gain of zero, or of one, would hide a wrong gradient.
WEIGHT_NOISE = 0.2


@dataclass(frozen=True)
class _Slot:
    """Stands for an argument: one of the slice's inputs or, after those, a result of an earlier block."""

    number: int


def _inputs_of(calls: Sequence[Call]) -> list[Any]:
    """The tensors that come from outside, and the whole numbers, which may follow the sizes."""
    seen, inputs = set[int](), list[Any]()
    for call in calls:
        for leaf in leaves(call.arguments):
            if type(leaf) is int or (isinstance(leaf, Tensor) and id(leaf) not in seen):
                inputs.append(leaf)
                seen.add(id(leaf))
        seen.update(map(id, call.result))
    return inputs


class Slice(nn.Module):
    """Calls the blocks as their model did."""

    def __init__(self, calls: Sequence[Call]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(call.module for call in calls)
        self.passed = nn.ModuleList(
            m for call in calls for m in leaves(call.arguments) if isinstance(m, nn.Module)
        )
        values = _inputs_of(calls)
        numbers = iter([place for place, value in enumerate(values) if type(value) is int])

        def slot(value: Any) -> Any:
            if isinstance(value, Tensor):  # a block may return the tensor that it got
                return _Slot(max(place for place, known in enumerate(values) if known is value))
            return _Slot(next(numbers)) if type(value) is int else value

        self.templates = []
        for call in calls:
            self.templates.append(mapped(call.arguments, (Tensor, int), slot))
            values += call.result

    def forward(self, *inputs: Any) -> list[Tensor]:
        # A block may write over its input. torch.compile drops the copy.
        values = [x.clone() if isinstance(x, Tensor) and x.is_floating_point() else x for x in inputs]
        results: list[Tensor] = []
        for block, template in zip(self.blocks, self.templates, strict=True):
            args, kwargs = mapped(template, _Slot, lambda slot: values[slot.number])
            results = tensors_in(block(*args, **kwargs))
            values.extend(results)
        return [result for result in results if result.is_floating_point()]


class BuiltSlice:
    """The same draw gives the same values in every process. With `exact`, they are in fp32 and stay so."""

    def __init__(self, cut: Cut, device: str, exact: bool = False) -> None:
        self.draw, self.device, self._exact = cut.draw, device, exact
        self._paths = [call.path for call in cut.runs[0]]
        torch.manual_seed(cut.draw.seed)
        sketched = Slice(cut.runs[0])
        held = [[*m.parameters(False), *m.buffers(False), *tensors_in(vars(m))] for m in sketched.modules()]
        tensors = {id(tensor): tensor for own in held for tensor in own}
        copies: dict[int, Any] = {key: self._weight(tensor) for key, tensor in tensors.items()}
        self.module = deepcopy(sketched, copies).train(cut.draw.trains)
        self.inputs = [mapped(_inputs_of(calls), Tensor, self._input) for calls in cut.runs]
        """For each size."""
        self._state = [tensor.detach() for tensor in (*self.module.buffers(), *tensors_in(self.inputs))]
        self._initial = [tensor.clone() for tensor in self._state]
        for first, second in zip(self.inputs[0], self.inputs[-1], strict=False):
            if isinstance(first, Tensor) and isinstance(second, Tensor):
                sizes = enumerate(zip(first.shape, second.shape, strict=False))
                let_vary(first, [dim for dim, (one, other) in sizes if one != other])

    def path_of(self, name: str) -> str:
        """The model's name for one of the module's weights."""
        owner, number, rest = name.split(".", 2)
        return f"{self._paths[int(number)]}.{rest}" if owner == "blocks" else name

    def restart(self) -> None:
        """Undoes what steps did to the buffers, and what a faulty one did to the inputs."""
        for tensor, initial in zip(self._state, self._initial, strict=True):
            if not torch.equal(tensor, initial):  # some are expanded, and cannot be written
                tensor.copy_(initial)

    def call(self, forward: Callable[..., list[Tensor]], inputs: Sequence[Any]) -> list[Tensor]:
        """`forward` is the module, compiled or not."""
        mixed = self.draw.precision == "autocast" and not self._exact
        with (
            torch.set_grad_enabled(self.draw.trains),
            torch.autocast(self.device, torch.bfloat16, enabled=mixed, cache_enabled=False),
        ):
            return forward(*inputs)

    def _input(self, sketched: Tensor) -> Tensor:
        tensor = self._widened(self._placed(sketched, spread=1.0))
        return tensor.requires_grad_(sketched.requires_grad and self.draw.trains)

    def _widened(self, tensor: Tensor) -> Tensor:
        return tensor.float() if self._exact and tensor.dtype == torch.bfloat16 else tensor

    def _weight(self, sketched: Tensor) -> Tensor:
        fan_in = sketched.numel() // len(sketched) if sketched.dim() > 1 and sketched.numel() else 1
        weight = self._placed(sketched, spread=fan_in**-0.5)
        if not isinstance(sketched, nn.Parameter):
            return self._widened(weight)
        if (
            not is_fake(weight)
            and weight.is_floating_point()
            and weight.numel()
            and weight.min() == weight.max()
        ):
            weight += WEIGHT_NOISE * fan_in**-0.5 * torch.randn_like(weight)
        return nn.Parameter(self._widened(weight), sketched.requires_grad)

    def _placed(self, sketched: Tensor, spread: float) -> Tensor:
        """With the same strides, and the same values where those are known."""
        shape = [
            size if stride else min(size, 1)
            for size, stride in zip(sketched.shape, sketched.stride(), strict=True)
        ]
        tensor = torch.empty_strided(shape, sketched.stride(), dtype=sketched.dtype, device=self.device)
        if is_fake(tensor):
            pass
        elif not (is_fake(sketched) or sketched.is_meta):
            tensor.copy_(sketched.detach()[tuple(map(slice, shape))])
        elif tensor.is_floating_point():
            tensor.copy_(spread * torch.randn(shape, device=self.device))
        else:  # a mask that hides nothing, or indices that any table has
            tensor.fill_(tensor.dtype == torch.bool)
        return tensor.expand(sketched.shape).detach()
