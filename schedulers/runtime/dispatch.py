"""From tensors to a launcher: describe them, get params, and generate the kernel."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from math import gcd
from typing import Any

import torch

from heuristics import Device, ReductionParams, check, schedule
from heuristics.device import MAX_ACCESS_BYTES
from schedulers.codegen.device_library import INTERPRETED
from schedulers.codegen.program import Program, generate
from schedulers.planning import preferences
from schedulers.planning.subject import Subject
from schedulers.planning.tensors import Layout
from schedulers.runtime.compiler import Unrunnable
from schedulers.runtime.fallback import next_schedules
from schedulers.runtime.launch import Launcher
from schedulers.runtime.prepared import KEPT_CALLS
from schedulers.runtime.probe import probe_device

log = logging.getLogger("schedulers")

# With no card, picks are those for this one.
INTERPRETED_DEVICE = Device.named("h100")


class Scheduled:
    """A fusion that is ready to run on tensors with these layouts. With no `params`, it picks them.

    `pins` says that `params` are themselves a pick, of which the caller chose only these fields. A pick that
    the card cannot run is replaced, and a caller's choice never is.
    """

    def __init__(
        self,
        subject: Subject,
        device: torch.device,
        params: ReductionParams | None,
        pins: Mapping[str, Any] | None = None,
        on_fall_back: Callable[[str, ReductionParams], None] | None = None,
        program: Program | None = None,
    ) -> None:
        """`on_fall_back` gets the cause, and the schedule that takes the pick's place.

        `program` is that of `params`, if the caller has generated it.
        """
        self._on_fall_back = on_fall_back
        self._subject, self._problem, self._device = subject, subject.problem, device
        self._card, self._pins = card_of(device), preferences.completed(pins or {})
        self._chosen = params is not None and pins is None
        if params is not None:
            # The interpreter launches phase by phase, so params for a card of any size will do.
            card = replace(self._card, sm_count=2**20) if INTERPRETED else self._card
            try:
                check(self._problem, card, params)
            except ValueError:
                if self._chosen:
                    raise
                # They were picked for another card.
                params, program = schedule(self._problem, card, **self._pins), None
        params = params or preferences.pick(subject.fusion, self._problem, self._card, {})
        self._rest = (
            iter(()) if self._chosen else next_schedules(self._problem, self._card, params, self._pins)
        )
        self._cause: str | None = None
        """Why the first schedule was given up."""
        try:
            self._use(params, program)
        except Unrunnable as refusal:
            self._fall_back(refusal)

    @property
    def tensor_names(self) -> Sequence[str]:
        """These, and the numbers, are the same under every schedule."""
        return self.launcher.tensor_names

    def numbers(self, scalars: Mapping[str, float]) -> list[float]:
        return self.launcher.numbers(scalars)

    def run(self, tensors: Sequence[torch.Tensor], numbers: Sequence[float]) -> None:
        """As `Launcher.run`."""
        try:
            self.launcher.run(tensors, numbers)
        except Unrunnable as refusal:
            self._fall_back(refusal)
            self.run(tensors, numbers)

    def _use(self, params: ReductionParams, program: Program | None = None) -> None:
        program = program or generate(self._subject.resolved, self._problem, params, self._card)
        self.params = params
        self.launcher = Launcher(program, self._device)

    def _fall_back(self, refusal: Unrunnable) -> None:
        self._cause = cause = self._cause or str(refusal)
        for params in self._rest:
            log.info("%s falls back to %s, since %s", self._problem, params, refusal)
            try:
                self._use(params)
            except Unrunnable as another:
                refusal = another
            else:
                if self._on_fall_back:
                    self._on_fall_back(cause, params)
                return
        pins = ", ".join(f"{name}={value}" for name, value in self._pins.items())
        tried = "the given params" if self._chosen else "any schedule" + (pins and f" with {pins}")
        raise Unrunnable(f"cannot run {self._problem} with {tried}: {cause}") from refusal


@lru_cache(KEPT_CALLS)
def shared_program(subject: Subject, params: ReductionParams, card: Device) -> Program:
    """A model's layers repeat, and each was generated once already when its region was chosen."""
    return generate(subject.resolved, subject.problem, params, card)


def card_of(device: torch.device) -> Device:
    return probe_device(device) if device.type == "cuda" else INTERPRETED_DEVICE


def layouts(tensors: Mapping[str, torch.Tensor]) -> tuple[Layout, ...]:
    return tuple(
        Layout(
            name,
            str(t.dtype).removeprefix("torch."),
            tuple(t.shape),
            t.stride(),
            gcd(t.data_ptr(), MAX_ACCESS_BYTES),
        )
        for name, t in tensors.items()
    )


def common_device(tensors: Mapping[str, torch.Tensor]) -> torch.device:
    (first, device), *others = ((name, tensor.device) for name, tensor in tensors.items())
    for name, other in others:
        if other != device:
            raise RuntimeError(
                f"expected all tensors on one device, but {first} is on {device}, {name} on {other}"
            )
    return device


def check_runnable(device: torch.device) -> None:
    if device.type == "cpu" and not INTERPRETED:
        raise RuntimeError(
            "these ops need CUDA tensors. To run CPU tensors in Triton's interpreter (slow, for checking "
            "results), set TRITON_INTERPRET=1 before Triton is imported"
        )
    if device.type not in ("cpu", "cuda"):
        raise RuntimeError(f"these ops need CUDA tensors, not tensors on {device}")
