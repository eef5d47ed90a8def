"""What a fuser asks: whether a fusion can run on these tensors, how, and how fast. Only `run` needs torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from heuristics import Device, Explanation, Problem, ReductionParams, check, explain, predicted_us
from schedulers.codegen.program import Program, check_types, generate
from schedulers.ir.fusion import Fusion
from schedulers.planning import preferences
from schedulers.planning.ambiguities import refuse_ambiguities
from schedulers.planning.inference import Dims, SecondDims, infer_subject
from schedulers.planning.signature import Signature
from schedulers.planning.subject import Subject
from schedulers.planning.tensors import Layout, TensorSpec

if TYPE_CHECKING:
    import torch

    from schedulers.runtime.running import Runner

Tensors = Mapping[str, "torch.Tensor | TensorSpec"]


@dataclass(frozen=True, eq=False)
class Plan:
    """A fusion with its tensors' layouts, a device and a schedule. Make one with `plan`."""

    fusion: Fusion
    problem: Problem
    device: Device
    params: ReductionParams
    dims: tuple[int, ...] = field(repr=False)
    layouts: tuple[Layout, ...] = field(repr=False)
    _pins: Mapping[str, Any] | None = field(repr=False)  # None if the caller gave the params
    second_dims: tuple[tuple[int, ...], ...] = field(default=(), repr=False)
    _extents: tuple[int, ...] = field(default=(), repr=False)
    _integers: tuple[tuple[str, int], ...] = field(default=(), repr=False)
    _signature: Signature = field(init=False, repr=False)
    _saved: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        # torch.compile reads these two, and could not trace the code that makes them.
        saved = self.subject.to_data() | {"params": self.params.to_dict(), "pins": self._pins}
        object.__setattr__(self, "_saved", json.dumps(saved))
        object.__setattr__(self, "_signature", Signature.of(self.subject))

    @cached_property
    def subject(self) -> Subject:
        """The fusion with its axes and layouts. Not public."""
        return Subject(self.fusion, self.dims, self.layouts, self.second_dims, self._extents, self._integers)

    @cached_property
    def _program(self) -> Program:
        return generate(self.subject.resolved, self.problem, self.params, self.device)

    @property
    def predicted_us(self) -> float:
        """A model's estimate of the GPU time, in µs."""
        return predicted_us(self.problem, self.device, self.params)

    @property
    def workspace_bytes(self) -> int:
        """All that a run allocates beside its outputs."""
        return self._program.workspace_bytes

    @property
    def source(self) -> str:
        """The Triton source. Sums over a second set of axes may add small kernels of their own."""
        return self._program.source

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {
            t.name: TensorSpec(t.shape, t.dtype, t.strides, t.alignment)
            for t in self.layouts
            if t.name in self.fusion.outputs
        }

    def explain(self) -> Explanation:
        """Each choice with its reason. A schedule that was given or tuned shows as pinned."""
        own = explain(self.problem, self.device, **self._pins or {})
        return own if own.params == self.params else explain(self.problem, self.device, **vars(self.params))

    def run(self, /, **arguments: "torch.Tensor | float") -> "dict[str, torch.Tensor]":
        """Takes the inputs and scalars by name, and any outputs to write into. Returns all outputs.

        Fake or meta tensors give blank ones. Autograd records nothing, but learns which tensors were written.
        """
        inputs, outputs, scalars = self._signature
        if missing := [name for name in (*inputs, *scalars) if name not in arguments]:
            raise TypeError(f"{self.fusion.name} needs {', '.join(missing)}")
        if unknown := [name for name in arguments if name not in (*inputs, *outputs, *scalars)]:
            raise TypeError(f"{self.fusion.name} has no tensor or scalar named {unknown[0]!r}")
        from schedulers.runtime.tracing import traced_run
        from schedulers.torch_internals import is_traced

        return traced_run(self._saved, self._signature, arguments) if is_traced() else self._runner(arguments)

    @cached_property
    def _runner(self) -> "Runner":
        from schedulers.runtime.running import Runner

        return Runner(self.subject, self.params, self._pins)


def plan(
    fusion: Fusion,
    tensors: Tensors,
    dims: Dims = (),
    *,
    second_dims: SecondDims = None,
    device: Device | None = None,
    params: ReductionParams | None = None,
    **pins: Any,
) -> Plan:
    """Schedule `fusion` over the axes `dims`, or raise a ValueError that says why it cannot be.

    `tensors` has each input: a real, fake or meta tensor, or a `TensorSpec`. They broadcast as in torch. An
    output that is not among them gets the main input's type and order of axes. `device` is by default the
    tensors' GPU, or an H100. Other keywords pin fields of the params.
    """
    if not isinstance(fusion, Fusion):
        raise TypeError(f"fusion must be a Fusion, not {type(fusion).__name__}")
    if params is not None and (pins or not isinstance(params, ReductionParams)):
        raise TypeError("params must be a ReductionParams, and leaves nothing to pin")
    subject = infer_subject(fusion, tensors, dims, second_dims)
    refuse_ambiguities(subject, {name: len(tensor.shape) for name, tensor in tensors.items()})
    # NumPy's scalars have `item`.
    pins = {name: pin.item() if hasattr(pin, "item") else pin for name, pin in pins.items()}
    return plan_for(subject, device or _device_of(tensors), params, pins)


def plan_for(
    subject: Subject, device: Device, params: ReductionParams | None, pins: Mapping[str, Any]
) -> Plan:
    fusion, problem, picked = subject.fusion, subject.problem, params is None
    check_types(fusion, problem, device)
    if params is None:
        params = preferences.pick(fusion, problem, device, pins)
    check(problem, device, params)
    known = (subject.dims, subject.layouts, pins if picked else None, subject.second_dims, subject.extents)
    return Plan(fusion, problem, device, params, *known, subject.integers)


def why_not(fusion: Fusion, tensors: Tensors, dims: Dims = (), **options: Any) -> str | None:
    """Why `plan` would refuse these arguments, or None if it can schedule them."""
    try:
        plan(fusion, tensors, dims, **options)
    except ValueError as refusal:
        return str(refusal)
    return None


def _device_of(tensors: Tensors) -> Device:
    for tensor in tensors.values():
        if not isinstance(tensor, TensorSpec) and tensor.is_cuda:
            import torch

            from schedulers.runtime.probe import probe_device

            if torch.cuda.is_available():  # a fake tensor needs no GPU
                return probe_device(tensor.device)
    return Device.named("h100")
