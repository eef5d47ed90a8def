"""One step of a slice, and how far its results are from those of an eager step in fp32."""

from collections.abc import Callable
from math import isfinite, sqrt
from statistics import median

import torch
from torch import Tensor

from shmoo.backend_bench.worker.errors import norm, relative_error
from shmoo.backend_bench.zoo.accuracy import Errors
from shmoo.backend_bench.zoo.nested_tensors import tensors_in
from shmoo.backend_bench.zoo.slice_module import BuiltSlice

# A gradient this far below the others is zero but for rounding, as that of a bias before a batch norm is.
NEGLIGIBLE_SHARE = 1e-3
# One with fewer elements may be small by chance.
FEWEST_ELEMENTS = 8

Snapshot = dict[str, dict[str, Tensor]]
"""A step's results, by group and by name."""


class Step:
    """Forward at one size and, in training, backward. `forward` is the slice's module, compiled or not."""

    def __init__(self, built: BuiltSlice, forward: Callable[..., list[Tensor]], size: int) -> None:
        self._built, self._forward, self._inputs = built, forward, built.inputs[size]
        inputs = {f"input {number}": x for number, x in enumerate(tensors_in(self._inputs))}
        weights = {built.path_of(name): weight for name, weight in built.module.named_parameters()}
        self._leaves = [
            (group, name, tensor)
            for group, named in (("input gradients", inputs), ("parameter gradients", weights))
            for name, tensor in named.items()
            if tensor.requires_grad
        ]
        self._tangents: dict[int, Tensor] = {}

    def __call__(self) -> Snapshot:
        outputs = self._built.call(self._forward, self._inputs)
        found = {"outputs": {f"output {number}": output.detach() for number, output in enumerate(outputs)}}
        if ends := {number: output for number, output in enumerate(outputs) if output.requires_grad}:
            tangents = [self._tangent(*end) for end in ends.items()]
            leaves = [tensor for _, _, tensor in self._leaves]
            gradients = torch.autograd.grad(list(ends.values()), leaves, tangents, allow_unused=True)
            for (group, name, _), gradient in zip(self._leaves, gradients, strict=True):
                if gradient is not None:
                    found.setdefault(group, {})[name] = gradient
        return found

    def _tangent(self, number: int, output: Tensor) -> Tensor:
        """The gradient from later layers, laid out as the output is. Its values are the same in any type."""
        if number not in self._tangents:
            random = torch.Generator(output.device).manual_seed(number)
            values = torch.randn(output.shape, generator=random, device=output.device, dtype=torch.bfloat16)
            self._tangents[number] = torch.empty_like(output).copy_(values)
        return self._tangents[number]

    def from_the_start(self) -> Snapshot:
        """Puts the inputs and running statistics back, and takes a step. The result also has those two."""
        self._built.restart()
        found = self()
        statistics = {
            self._built.path_of(name): buffer.clone()
            for name, buffer in self._built.module.named_buffers()
            if "running_" in name and self._built.draw.trains
        }
        inputs = enumerate(tensors_in(self._inputs))
        after = {f"input {number}": x.detach().clone() for number, x in inputs if x.is_floating_point()}
        more = {"running statistics": statistics, "inputs after the step": after}
        return found | {group: tensors for group, tensors in more.items() if tensors}

    @property
    def given_bytes(self) -> int:
        """Of the weights, the inputs and the gradients from later layers."""
        module = self._built.module
        given = (*module.parameters(), *module.buffers(), *tensors_in(self._inputs), *self._tangents.values())
        return sum(tensor.untyped_storage().nbytes() for tensor in given)


def errors(found: Snapshot, expected: Snapshot) -> Errors:
    return {group: _errors(found.get(group, {}), tensors) for group, tensors in expected.items()}


def _errors(found: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float | None]:
    expected = {name: tensor for name, tensor in expected.items() if tensor.numel()}
    norms = {name: norm(tensor) for name, tensor in expected.items()}
    sizes = {name: norms[name] / sqrt(tensor.numel()) for name, tensor in expected.items()}
    usual = median([size for size in sizes.values() if 0 < size < float("inf")] or [1.0])
    results: dict[str, float | None] = {}
    for name, tensor in expected.items():
        error = relative_error(found[name] if name in found else torch.zeros_like(tensor), tensor)
        share = 1 if tensor.numel() < FEWEST_ELEMENTS else NEGLIGIBLE_SHARE
        if sizes[name] < share * usual:  # so measure it against the others
            error *= (norms[name] or 1.0) / (usual * sqrt(tensor.numel()))
        results[name] = error if isfinite(error) else None
    return results
