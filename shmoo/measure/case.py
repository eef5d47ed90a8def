"""A workload's inputs and expected results, and our kernel's calls on them."""

from collections.abc import Callable, Mapping
from functools import partial

import torch

from heuristics import ReductionParams
from schedulers import formulas
from schedulers.codegen.program import Program
from schedulers.ops.batch_norm import backward_tensors, forward_tensors
from schedulers.runtime.dispatch import INTERPRETED_DEVICE
from schedulers.runtime.launch import Launcher
from schedulers.runtime.probe import probe_device
from schedulers.source import named_program
from shmoo.measure import reference
from shmoo.workload import Workload

Call = Callable[[], object]


class Case:
    """`sets` hold the kernel's operands, outputs included. Results are checked on the first."""

    def __init__(self, workload: Workload, device: torch.device, sets: int) -> None:
        self.workload, self.device = workload, device
        self.forward = workload.direction == "forward"
        self.output = "y" if self.forward else "dx"
        self._generator = torch.Generator(device).manual_seed(0)
        # Each channel has a distribution of its own, so that a kernel which mixes them up is wrong.
        x = self._random().mul_(self._vector(0.5, 2)[:, None, None]).add_(self._vector(-3, 3)[:, None, None])
        self.vectors = {"weight": self._vector(0.5, 1.5)}
        if self.forward:
            self.vectors |= {name: self._vector(0.5, 1.5) for name in ("bias", "running_mean", "running_var")}
            self._expected = reference.forward(x, self.vectors)
            copies = ({name: v.clone() for name, v in self.vectors.items()} for _ in range(sets))
            self.sets = [forward_tensors(x.clone() if n else x, own) for n, own in enumerate(copies)]
        else:
            # dy follows x, or the terms that the reductions add to dx would vanish.
            dy = self._random().add_(x, alpha=0.25)
            mean, var = reference.moments(x)
            self.vectors = {
                "mean": mean.float(),
                "rstd": (var + reference.EPS).rsqrt().float(),
            } | self.vectors
            self._expected = reference.backward(x, dy, self.vectors)
            gradients = dict.fromkeys(("dweight", "dbias"), torch.float32)
            inputs = ((x.clone(), dy.clone()) if n else (x, dy) for n in range(sets))
            self.sets = [backward_tensors(*pair, self.vectors, gradients) for pair in inputs]
        self._scales = {name: reference.largest(tensor) for name, tensor in self._expected.items()}

    def _random(self) -> torch.Tensor:
        dtype = getattr(torch, self.workload.dtype)
        x = torch.empty(
            self.workload.shape, dtype=dtype, device=self.device, memory_format=torch.channels_last
        )
        return x.normal_(generator=self._generator)

    def _vector(self, low: float, high: float) -> torch.Tensor:
        return torch.empty(self.workload.c, device=self.device).uniform_(low, high, generator=self._generator)

    def program(self, params: ReductionParams) -> Program:
        """The one that the compile processes built."""
        card = INTERPRETED_DEVICE if self.device.type == "cpu" else probe_device(self.device)
        return named_program(self.workload.problem(), card, params)

    def calls(self, params: ReductionParams) -> list[Call]:
        """One for each set."""
        launch = Launcher(self.program(params), self.device)
        scalars = formulas.batch_norm_scalars(self.workload.rows, reference.MOMENTUM, reference.EPS)
        return [partial(launch, tensors, scalars) for tensors in self.sets]

    def check_call(self, call: Call) -> str | None:
        """Run the first of `calls` on poisoned outputs, and say what is wrong with them."""
        first = self.sets[0]
        for name in self._expected:
            if name in self.vectors:
                first[name].view(-1).copy_(self.vectors[name])
            else:
                first[name].fill_(torch.nan)
        call()
        return self.check({name: first[name] for name in self._expected})

    def check(self, results: Mapping[str, torch.Tensor]) -> str | None:
        faults = (reference.mismatch(n, t, self._expected[n], self._scales[n]) for n, t in results.items())
        return next(filter(None, faults), None)
