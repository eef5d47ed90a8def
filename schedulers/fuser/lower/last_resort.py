"""Runs a region with Inductor's kernels once its graph has been compiled: ours failed, or were slower."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from schedulers import torch_internals
from schedulers.fuser.lower.call import Call
from schedulers.planning.tensors import TensorSpec
from schedulers.runtime.evaluating import evaluate
from schedulers.runtime.prepared import KEPT_CALLS


class ByInductor:
    """Spells the region's maths in torch's ops again, and has Inductor compile them for these sizes."""

    def __init__(
        self, call: Call, sizes: Sequence[int], specs: Sequence[TensorSpec], apart: bool = False
    ) -> None:
        """With `apart`, no written tensor shares memory with another. Results then need no copy."""
        self._apart = apart
        self._call, self._sizes, self._along = call, sizes, call.along_axes(sizes, specs)
        self._read = [name for name in self._along if name in call.fusion.inputs]
        self._compiled: Callable[..., Sequence[Tensor]] | None = None
        self.tensor_names = list(self._along)

    def numbers(self, scalars: Mapping[str, float]) -> list[float]:
        """None: they are all sizes, and so are compiled in."""
        return []

    def run(self, tensors: Sequence[Tensor], numbers: Sequence[float]) -> None:
        views = {
            name: tensor.detach().as_strided(spec.shape, spec.strides or ())
            for (name, spec), tensor in zip(self._along.items(), tensors, strict=True)
        }
        if self._apart:
            every = list(views.values())
            self._compiled = self._compiled or torch_internals.stock_compiled(self._fill, every)
            self._compiled(*every)
            return
        inputs = [views[name] for name in self._read]
        if self._compiled is None:
            has_work = all(self._sizes[: self._call.rank])  # an empty batch leaves only constants to fill in
            self._compiled = (
                torch_internals.stock_compiled(self._results, inputs) if has_work else self._results
            )
        for name, result in zip(self._call.fusion.outputs, self._compiled(*inputs), strict=True):
            views[name].copy_(result)

    def _fill(self, *tensors: Tensor) -> list[Tensor]:
        views = dict(zip(self._along, tensors, strict=True))
        results = self._results(*(views[name] for name in self._read))
        for name, result in zip(self._call.fusion.outputs, results, strict=True):
            views[name].copy_(result)
        return []

    def _results(self, *inputs: Tensor) -> list[Tensor]:
        call, scalars = self._call, {f"n{number}": size for number, size in enumerate(self._sizes)}
        named, shape = dict(zip(self._read, inputs, strict=True)), self._sizes[: call.rank]
        found = evaluate(call.fusion, [call.dims, *call.second_dims], named, scalars, torch.float32, shape)
        return [result.to(self._along[name].dtype, copy=True) for name, result in found.items()]


@lru_cache(KEPT_CALLS)
def by_inductor(
    text: str, sizes: tuple[int, ...], specs: tuple[TensorSpec, ...], device: torch.device, apart: bool
) -> ByInductor:
    """A model's layers repeat, and so share what is compiled for a `device`."""
    return ByInductor(Call.read(text), sizes, specs, apart)
