"""Run a plan on a caller's tensors, once it is certain that they lie as planned."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import permutations
from math import gcd
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from heuristics import ReductionParams
from heuristics.device import MAX_ACCESS_BYTES
from schedulers.planning.subject import Subject
from schedulers.planning.tensors import Layout, layout_of
from schedulers.runtime.dispatch import Scheduled, check_runnable, common_device
from schedulers.runtime.overlap import distance, may_overlap
from schedulers.runtime.prepared import LaunchCache, Prepared


class Runner:
    def __init__(self, subject: Subject, params: ReductionParams, pins: Mapping[str, Any] | None) -> None:
        self.subject, self.params, self.pins = subject, params, pins
        self.fusion, self.layouts = subject.fusion, subject.layouts
        self._pairs = [pair for pair in permutations(self.layouts, 2) if pair[0].name in self.fusion.outputs]
        self._launches, self._names = LaunchCache(), [layout.name for layout in self.layouts]
        self._scalars = [name for name in self.fusion.scalars if not name.startswith("_")]

    def __call__(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """`arguments` have the right names. Fake and meta tensors get blank outputs, and nothing runs."""
        for name in self.fusion.scalars:
            kind, wanted = (Integral, "an integer") if name in self.fusion.integers else (Real, "a number")
            if name in arguments and not isinstance(arguments[name], kind | np.bool_):
                raise TypeError(f"the scalar {name} must be {wanted}, not {type(arguments[name]).__name__}")
        tensors = {t.name: _checked(arguments[t.name], t) for t in self.layouts if t.name in arguments}
        real = _all_or_none_have_memory(tensors)
        device, first = common_device(tensors), next(iter(tensors.values()))
        if real:
            check_runnable(device)
        self.check_overlap(tensors)
        self._warn_of_cut_gradients(tensors)
        written = [tensors[name] for name in self.fusion.outputs if name in tensors]
        for name, dtype, shape, strides, _ in self.layouts:
            if name not in tensors:
                tensors[name] = first.new_empty_strided(shape, strides, dtype=getattr(torch, dtype))
        if real:
            every = [tensors[name] for name in self._names]
            prepared = self._launches.laid_out(every, (device,), self._prepare)
            # Autograd then refuses a backward that needs what these held before.
            torch.autograd.graph.increment_version(written)
            prepared.launch(every, tuple(arguments[name] for name in self._scalars))
        return {name: tensors[name] for name in self.fusion.outputs}

    def _prepare(self, tensors: Sequence[torch.Tensor]) -> Prepared:
        prepared, kernel = Prepared(), Scheduled(self.subject, tensors[0].device, self.params, self.pins)
        # A user's scalars may change in each run, and -0.0 equals 0.0.
        prepared.use(
            kernel, self._names, lambda given: dict(zip(self._scalars, given, strict=True)), repeats=False
        )
        return prepared

    def _warn_of_cut_gradients(self, tensors: Mapping[str, torch.Tensor]) -> None:
        tracked = [
            name
            for name, tensor in tensors.items()
            if (tensor.requires_grad and torch.is_grad_enabled())
            or forward_ad.unpack_dual(tensor).tangent is not None
        ]
        if tracked:
            warnings.warn(
                f"autograd tracks {', '.join(tracked)}, but it does not record a plan's run: no gradient "
                f"will pass through {self.fusion.name}. If that is meant, detach them or use torch.no_grad()",
                stacklevel=4,
            )

    def check_overlap(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Blocks run in any order, so one could overwrite what another has yet to read."""
        for output, other in self._pairs:
            if output.name in tensors and other.name in tensors:
                apart = distance(tensors[output.name], tensors[other.name])
                if apart is not None and may_overlap(output, other, apart):
                    raise ValueError(
                        f"the output {output.name} shares memory with {other.name}: "
                        "to update a tensor in place, give the output its name"
                    )


def _all_or_none_have_memory(tensors: Mapping[str, torch.Tensor]) -> bool:
    blank = [name for name, tensor in tensors.items() if tensor.untyped_storage().device.type == "meta"]
    if 0 < len(blank) < len(tensors):
        raise ValueError(f"{blank[0]} is a fake or meta tensor, which has no memory, beside real ones")
    return not blank


def _checked(tensor: torch.Tensor, planned: Layout) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{planned.name} must be a tensor, not {type(tensor).__name__}")
    found = layout_of(planned.name, tensor, len(planned.shape))
    for part in ("dtype", "shape", "strides"):
        if getattr(found, part) != getattr(planned, part):
            raise ValueError(
                f"{planned.name} has {part} {getattr(found, part)}, "
                f"and the plan is for {getattr(planned, part)}"
            )
    if found.alignment % gcd(planned.alignment, MAX_ACCESS_BYTES):
        raise ValueError(
            f"{planned.name} is aligned to {found.alignment} bytes, and the plan is for {planned.alignment}"
        )
    return tensor
