"""Copies of a region's tensors, on which kernels can be tried without the model seeing it."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from heuristics.device import MAX_ACCESS_BYTES
from schedulers.ir.fusion import Fusion
from schedulers.measuring import checking
from schedulers.measuring.timers import Call
from schedulers.runtime.prepared import Kernel


class Copies:
    def __init__(
        self, fusion: Fusion, tensors: Mapping[str, Tensor], scalars: Mapping[str, float], trusted: Kernel
    ) -> None:
        """Other kernels must give what the `trusted` one does."""
        self._fusion, self._originals, self._scalars = fusion, tensors, scalars
        self._copies = {name: _copy_of(tensor) for name, tensor in tensors.items()}
        self._expected = {name: result.clone() for name, result in self._results(trusted).items()}

    def call(self, kernel: Kernel) -> Call:
        tensors = [self._copies[name] for name in kernel.tensor_names]
        return partial(kernel.run, tensors, kernel.numbers(self._scalars))

    def fault(self, kernel: Kernel) -> str | None:
        """What is wrong with its results, if anything."""
        jumps = checking.jumps(self._fusion)
        faults = (
            _fault(name, found, self._expected[name], jumps) for name, found in self._results(kernel).items()
        )
        return next(filter(None, faults), None)

    def _results(self, kernel: Kernel) -> dict[str, Tensor]:
        results = {name: self._copies[name] for name in self._fusion.outputs}
        for name, result in results.items():
            if name in self._fusion.inputs:
                result.copy_(self._originals[name])
            else:
                checking.poison(result)
        self.call(kernel)()
        return results


def _copy_of(tensor: Tensor) -> Tensor:
    """With its strides, and no better aligned."""
    span = 1 + sum(
        (extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    skipped = tensor.data_ptr() % MAX_ACCESS_BYTES // tensor.itemsize
    memory = torch.empty(skipped + span, dtype=tensor.dtype, device=tensor.device)[skipped:]
    return memory.copy_(tensor.as_strided((span,), (1,))).as_strided(tensor.shape, tensor.stride())


def _fault(name: str, result: Tensor, expected: Tensor, jumps: bool) -> str | None:
    """A model's tensors may hold infinities and NaN, as masked scores and an overflowed gradient do."""
    found, wanted = checking.comparable(result), checking.comparable(expected)
    if not torch.equal(found.isfinite(), wanted.isfinite()):
        return f"{name} is not finite in the same places, or was left unwritten"
    found, wanted = found.nan_to_num(0, 0, 0).to(result.dtype), wanted.nan_to_num(0, 0, 0)
    return checking.mismatch(name, found, wanted, checking.largest(wanted), jumps)
