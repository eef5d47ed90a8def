"""A program that is ready to run, on a GPU or in Triton's interpreter."""

import random
import re
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import triton
from triton.runtime.errors import InterpreterError, OutOfResources

from schedulers.codegen.device_library import INTERPRETED, IndexOutOfBounds
from schedulers.codegen.program import Code, Program
from schedulers.planning.shape_rewrites import tensor_behind
from schedulers.runtime import flags
from schedulers.runtime.compiler import Unrunnable, check_resident, compile_for, load_function
from schedulers.runtime.probe import probe_device
from schedulers.torch_internals import current_device, empty_here

# Tags lie from here to twice this: far from zeros, small integers and other common contents of memory.
LEAST_SALT = 1 << 61
# The driver's words for a kernel that it will not load or start. Unlike a fault, this harms no later call.
# Under MPS or in a green context, for one, a process has fewer SMs than the card reports.
_REFUSAL = re.compile(
    "too many (blocks|resources)|cluster misconfiguration|invalid argument|not supported$|kernel image"
)

_salts = random.Random()  # its own, so that a program's random.seed cannot make one repeat
_address = torch.Tensor.data_ptr


class Launcher:
    """Skips Triton's dispatch: the problem has fixed the types, sizes and alignments that it would check."""

    def __init__(self, program: Program, device: torch.device) -> None:
        self.program, self.device, self._index = program, device, device.index
        partials = [buffer.name for buffer in program.partials]
        given = (tensor_behind(name)[0] for step in program.chain for name in step.tensors)
        self.tensor_names = tuple(sorted(set(given).difference(partials)))
        names = [*self.tensor_names, *partials]
        self._places = [
            [names.index(tensor_behind(name)[0]) for name in step.tensors] for step in program.chain
        ]
        self._constants = dict(program.constants)
        *starts, self._scratch_bytes = accumulate((b.padded_bytes for b in program.buffers), initial=0)
        self._partial_starts = starts[: len(partials)]
        if not INTERPRETED:
            self._steps = [
                _Step(step, device, places, start, is_first=step is program)
                for step, places, start in zip(
                    program.chain, self._places, starts[len(partials) :], strict=True
                )
            ]
            self._stream_of = triton.runtime.driver.active.get_current_stream

    def __call__(self, tensors: Mapping[str, torch.Tensor], scalars: Mapping[str, float]) -> None:
        self.run([tensors[name] for name in self.tensor_names], self.numbers(scalars))

    def numbers(self, scalars: Mapping[str, float]) -> list[float]:
        return [
            (int if name in self.program.integers else float)(self._constants.get(name) or scalars[name])
            for name in self.program.scalars
        ]

    def run(self, tensors: Sequence[torch.Tensor], numbers: Sequence[float]) -> None:
        """Takes the tensors in the order of `tensor_names`. Every microsecond here is in each eager call."""
        if INTERPRETED:
            return self._interpret(tensors, numbers)
        if current_device() != self._index:
            with torch.cuda.device(self.device):
                return self.run(tensors, numbers)
        # Given a tensor, Triton would ask the driver about its address on every launch.
        pointers, stream, scratch = list(map(_address, tensors)), self._stream_of(self._index), None
        if self._scratch_bytes:
            scratch = empty_here((self._scratch_bytes,), (1,), torch.uint8)
            pointers += [scratch.data_ptr() + start for start in self._partial_starts]
        for step in self._steps:
            step.launch(pointers, numbers, stream, scratch)
        return None

    def _interpret(self, tensors: Sequence[torch.Tensor], numbers: Sequence[float]) -> None:
        # All ones are NaN or -1, which exposes a read of a partial that nobody wrote.
        memory = torch.full((self._scratch_bytes,), 0xFF, dtype=torch.uint8, device=self.device)
        wanted = self.program.buffers
        parts = memory.split([buffer.padded_bytes for buffer in wanted])
        buffers = [part.view(getattr(torch, b.dtype)) for part, b in zip(parts, wanted, strict=True)]
        every, count = [*(tensor.detach() for tensor in tensors), *buffers], len(self.program.partials)
        for step, places, workspace in zip(self.program.chain, self._places, buffers[count:], strict=True):
            function = load_function(step.code.name, step.code.source)
            # Fresh flags, since an exception can stop the interpreter in mid-launch.
            scratch = (workspace, _fresh_flags(step, self.device), _salt())
            arguments = (*(every[place] for place in places), *scratch, *numbers, *step.sizes)
            try:
                with np.errstate(all="ignore"):  # masked lanes and real infinities are both expected
                    # It runs blocks one after another, so one that waited would wait for ever.
                    for phases in step.launches(together=False):
                        function[step.grid](*arguments, *phases)
            except InterpreterError as error:
                if isinstance(error.__cause__, IndexOutOfBounds | ZeroDivisionError):
                    raise error.__cause__ from None
                raise


class _Step:
    """One kernel of a program, loaded on a card."""

    def __init__(
        self, program: Program, device: torch.device, places: list[int], workspace_start: int, is_first: bool
    ) -> None:
        self._program, self._device, self._places, self._start = program, device, places, workspace_start
        self._grid = (program.grid[0] // program.code.cluster, program.grid[1])  # Triton counts clusters
        launches = program.gpu_launches
        kernels = [_loaded_kernel(program.code, phases, device.index) for phases in launches]
        if program.code.cooperative:
            check_resident(probe_device(device), program, kernels[0].n_regs, kernels[0].metadata.shared)
        # Once a kernel has run, it may have updated a tensor in place, and so nothing may run again.
        self._first = kernels[0] if is_first else None
        # With no metadata and no hooks, and then the arguments that never change.
        self._kernels = [
            (k, k.run, (k.function, k.packed_metadata, None, None, None), (*program.sizes, *phases))
            for k, phases in zip(kernels, launches, strict=True)
        ]

    def launch(
        self, every: list[int], numbers: Sequence[float], stream: int, scratch: torch.Tensor | None
    ) -> None:
        program, (x, y) = self._program, self._grid
        pointers, words = [every[place] for place in self._places], program.flag_words
        workspace = 0 if scratch is None else scratch.data_ptr() + self._start
        counters = words and flags.flags_for(self._device.index, stream, words, program.tagged)
        if counters is None:
            # In a capture the zeroing becomes part of the graph. Every replay then has the same tag.
            if program.tagged and scratch is not None:
                scratch[self._start :].zero_()
            own = _fresh_flags(program, self._device)
            counters = own.data_ptr()
        salt = _salt() if program.tagged else 0
        try:
            for kernel, run, handles, fixed in self._kernels:
                if _is_profiled():
                    kernel[x, y, 1](*pointers, workspace, counters, salt, *numbers, *fixed, stream=stream)
                else:
                    run(x, y, 1, stream, *handles, *pointers, workspace, counters, salt, *numbers, *fixed)
        except RuntimeError as error:
            if kernel is self._first and _REFUSAL.search(str(error)):
                raise Unrunnable(f"the driver refused to launch {program.code.name}: {error}") from error
            raise


def _fresh_flags(program: Program, device: torch.device) -> torch.Tensor:
    return torch.zeros(program.flag_words, dtype=torch.int32, device=device)


def _salt() -> int:
    return LEAST_SALT | _salts.getrandbits(61)


def _is_profiled() -> bool:
    """Whether a tool such as Proton has asked Triton to tell it of each launch."""
    hook = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


@cache
def _loaded_kernel(code: Code, phases: tuple[int, int], device_index: int) -> Any:
    kernel = compile_for(probe_device(device_index), code, phases)
    try:
        with torch.cuda.device(device_index):
            kernel[(1, 1, 1)]  # loads it on the current card
    except (OutOfResources, RuntimeError) as error:
        if isinstance(error, OutOfResources) or _REFUSAL.search(str(error)):
            raise Unrunnable(f"the driver cannot load {code.name}: {error}") from error
        raise
    return kernel
