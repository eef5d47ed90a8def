"""What Inductor's generated code calls to run a region."""

import logging
from collections.abc import Sequence
from functools import partial
from math import gcd
from typing import Any

from torch import Tensor, are_deterministic_algorithms_enabled

from heuristics import ReductionParams
from heuristics.device import MAX_ACCESS_BYTES
from schedulers.fuser.autotuning import contest
from schedulers.fuser.lower.call import Call
from schedulers.fuser.lower.last_resort import by_inductor
from schedulers.fuser.reporting.record import note_fall_back
from schedulers.planning import preferences
from schedulers.planning.few_kernels import FewKernels
from schedulers.planning.plans import Plan
from schedulers.planning.tensors import TensorSpec
from schedulers.runtime.compiler import Unrunnable, await_compiles
from schedulers.runtime.dispatch import Scheduled, card_of, check_runnable, shared_program
from schedulers.runtime.prepared import Kernel, LaunchCache, Prepared
from schedulers.torch_internals import inductor_ir

log = logging.getLogger("schedulers.fuser")


def site(text: str, static: bool, mode: str | None = None) -> "Site":
    """What a compiled graph calls as it is loaded. Like Inductor, it waits there for its kernels."""
    await_compiles()
    return Site(text, static, mode)


class Site:
    """One place in a compiled graph that runs a region. Every microsecond here is in each step."""

    def __init__(self, text: str, static: bool, mode: str | None = None) -> None:
        """With `static`, Inductor has fixed the card, sizes and strides. Calls differ only in addresses.

        `mode` is one of torch.compile's two that tune, or None.
        """
        self._mode, self._few = mode, FewKernels()
        self._call, self._static, self._launches = Call.read(text), static, LaunchCache()
        # The op's two lists of tensors have the inputs that are updated in place among the outputs.
        names = self._call.names
        self._names = sorted(names, key=lambda name: name in self._call.fusion.outputs)

    def __call__(self, inputs: list[Tensor], written: list[Tensor], sizes: list[int]) -> None:
        tensors = inputs + written
        layouts: Any = preferences.current()
        if not self._static:
            layouts = (layouts, tensors[0].device, *sizes, *map(Tensor.stride, tensors))
        prepared = self._launches.laid_out(tensors, layouts, self._prepare, sizes)
        try:
            prepared.launch(tensors)
        except Unrunnable as refusal:  # only a launch shows all that a card refuses
            self._leave(prepared, tensors, sizes, refusal)
            prepared.launch(tensors)

    def _prepare(self, tensors: Sequence[Tensor], sizes: list[int]) -> Prepared:
        call, device = self._call, tensors[0].device
        check_runnable(device)
        if device.type == "cuda":
            inductor_ir.use_inductors_triton(device)
        prepared, scalars = Prepared(), {f"n{number}": size for number, size in enumerate(sizes)}
        if not all(sizes[: call.rank]):
            self._leave(prepared, tensors, sizes, None)
            return prepared
        try:
            plan = call.plan(sizes, self._specs(tensors), card_of(device))
            # Which kernel a size shares, and so its last bits, depends on the sizes that came before it.
            alone = self._static or are_deterministic_algorithms_enabled()
            params, program = (plan.params, None) if alone else self._few.choose(plan)
            program = program or shared_program(plan.subject, params, plan.device)
            kernel: Kernel = Scheduled(
                plan.subject, device, params, call.pins, partial(self._note, sizes), program
            )
            if self._mode and contest.is_open(call, self._static):
                kernel = self._tuned(kernel, plan, tensors, sizes)
            prepared.use(kernel, self._names, lambda _: scalars)
        except ValueError as refusal:
            self._leave(prepared, tensors, sizes, refusal)
        return prepared

    def _tuned(self, default: Any, plan: Plan, tensors: Sequence[Tensor], sizes: list[int]) -> Kernel:
        named = dict(zip(self._names, tensors, strict=True))
        region = contest.Region(self._call, plan, sizes, self._specs(tensors), named)
        verdict, kernel = contest.winner(region, default, in_graphs=self._mode == "max-autotune")
        if verdict and kernel is not default:
            note_fall_back(self._call.key, verdict.reason, verdict.params)
        return kernel

    def _leave(
        self, prepared: Prepared, tensors: Sequence[Tensor], sizes: list[int], cause: Exception | None
    ) -> None:
        """To Inductor. With no `cause`, a tensor is empty."""
        kernel = by_inductor(self._call.text, (*sizes,), (*self._specs(tensors),), tensors[0].device, False)
        prepared.use(kernel, self._names, lambda _: {})
        if cause:
            name, where = self._call.fusion.name, self._where(sizes)
            log.warning("Inductor runs %s at %s in place of our kernel: %s", name, where, cause)
            note_fall_back(self._call.key, f"no kernel of ours runs at {where}: {cause}", None)

    def _note(self, sizes: list[int], cause: str, params: ReductionParams) -> None:
        note_fall_back(
            self._call.key, f"it fell back to a simpler schedule at {self._where(sizes)}: {cause}", params
        )

    def _where(self, sizes: list[int]) -> str:
        return "×".join(map(str, sizes[: self._call.rank]))

    def _specs(self, tensors: Sequence[Tensor]) -> list[TensorSpec]:
        named = dict(zip(self._names, tensors, strict=True))
        return [
            TensorSpec(tuple(t.shape), t.dtype, t.stride(), gcd(t.data_ptr(), MAX_ACCESS_BYTES))
            for t in map(named.__getitem__, self._call.names)
        ]
