"""A program that is ready to run, on a GPU or in Triton's interpreter."""

import random
from collections.abc import Mapping
from functools import cache
from math import prod
from typing import Any

import numpy as np
import torch
import triton

from heuristics.resources import RESERVED_SHARED_BYTES, blocks_per_sm
from schedulers.codegen.intrinsics import INTERPRETED
from schedulers.codegen.program import Code, Program
from schedulers.runtime import flags
from schedulers.runtime.compiler import compile_code, load_function
from schedulers.runtime.probe import probe_device

# Tags lie from here to twice this: far from zeros, small integers and other common contents of memory.
LEAST_SALT = 1 << 61

_salts = random.Random()  # its own, so that a program's random.seed cannot make one repeat


class TooManyBlocks(ValueError):
    """A cooperative grid that the card cannot hold. Nothing was launched."""


class Launcher:
    """Skips Triton's dispatch: the problem has fixed the types, sizes and alignments that it would check."""

    def __init__(self, program: Program, device: torch.device) -> None:
        self.program, self.device = program, device
        self._workspace_dtype = getattr(torch, program.workspace_dtype)
        self._partials = [(b.name, b.elements, getattr(torch, b.dtype)) for b in program.partials]
        self._constants = dict(program.constants)
        self._tail = Launcher(program.tail, device) if program.tail else None
        # The interpreter runs blocks one after another, so one that waited would wait for ever.
        self._launches = program.launches(together=program.code.cooperative and not INTERPRETED)
        if not INTERPRETED:
            kernels = [_loaded_kernel(program.code, phases, device.index) for phases in self._launches]
            if program.code.cooperative:
                _check_resident(program, kernels[0], device)
            self._kernels = list(zip(kernels, self._launches, strict=True))
            self._stream_of = triton.runtime.driver.active.get_current_stream

    def __call__(self, tensors: Mapping[str, torch.Tensor], scalars: Mapping[str, float]) -> None:
        program, constants = self.program, self._constants
        if self._partials:
            made = {
                name: torch.empty(n, dtype=dtype, device=self.device) for name, n, dtype in self._partials
            }
            tensors = {**tensors, **made}
        salt = LEAST_SALT | _salts.getrandbits(61)
        given = [float(constants.get(name) or scalars[name]) for name in program.scalars]
        numbers = [salt, *given, *program.sizes]
        if INTERPRETED:
            self._interpret([tensors[name] for name in program.tensors], numbers)
        elif torch.cuda.current_device() == self.device.index:
            self._launch(tensors, numbers)
        else:
            with torch.cuda.device(self.device):
                self._launch(tensors, numbers)
        if self._tail:
            self._tail(tensors, {})

    def _launch(self, tensors: Mapping[str, torch.Tensor], numbers: list[float]) -> None:
        stream, (x, y) = self._stream_of(self.device.index), self.program.grid
        scratch = self._scratch(stream)
        # Given a tensor, Triton would ask the driver about its address on every launch.
        pointers = [tensors[name].data_ptr() for name in self.program.tensors]
        pointers += [0 if tensor is None else tensor.data_ptr() for tensor in scratch]
        try:
            for kernel, phases in self._kernels:
                if _is_profiled():
                    kernel[x, y, 1](*pointers, *numbers, *phases, stream=stream)
                else:  # the same, with no metadata and no hooks
                    handles = (kernel.function, kernel.packed_metadata, None, None, None)
                    kernel.run(x, y, 1, stream, *handles, *pointers, *numbers, *phases)
        except RuntimeError as error:
            # Under MPS or in a green context, a process has fewer SMs than the card reports.
            if "too many blocks in cooperative launch" in str(error):
                raise TooManyBlocks(f"the driver refused a cooperative grid of {x} × {y}") from error
            raise

    def _scratch(self, stream: int) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """The workspace and the flags, or None for what the kernel does not use."""
        program = self.program
        if not program.flag_words:
            return self._workspace() if program.workspace_elements else None, None
        counters = flags.flags_for(self.device, stream, program.flag_words, in_step=program.tagged)
        if counters is not None:
            return self._workspace(), counters
        # In a capture the zeroing becomes part of the graph. Every replay then has the same tag.
        return self._workspace().zero_() if program.tagged else self._workspace(), self._fresh_flags()

    def _fresh_flags(self) -> torch.Tensor:
        return torch.zeros(self.program.flag_words, dtype=torch.int32, device=self.device)

    def _workspace(self) -> torch.Tensor:
        return torch.empty(self.program.workspace_elements, dtype=self._workspace_dtype, device=self.device)

    def _interpret(self, pointers: list[torch.Tensor], numbers: list[float]) -> None:
        program = self.program
        function = load_function(program.code.name, program.code.source)
        # Fresh flags, since an exception can stop the interpreter in mid-launch. NaN exposes a read of a
        # partial that nobody wrote.
        counters, workspace = (
            self._fresh_flags(),
            self._workspace().fill_(-1 if program.tagged else torch.nan),
        )
        with np.errstate(all="ignore"):  # masked lanes and real infinities are both expected
            for phases in self._launches:
                function[program.grid](
                    *(p.detach() for p in pointers), workspace, counters, *numbers, *phases
                )


def _is_profiled() -> bool:
    """Whether a tool such as Proton has asked Triton to tell it of each launch."""
    hook = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


@cache
def _loaded_kernel(code: Code, phases: tuple[int, int], device_index: int) -> Any:
    kernel = compile_code(code, phases, probe_device(device_index).compute_capability)
    with torch.cuda.device(device_index):
        kernel[(1, 1, 1)]  # loads it on the current card
    return kernel


def _check_resident(program: Program, kernel: Any, device: torch.device) -> None:
    card = probe_device(device)
    shared = kernel.metadata.shared + RESERVED_SHARED_BYTES
    most = card.sm_count * blocks_per_sm(card, program.code.num_warps, kernel.n_regs, shared)
    if prod(program.grid) > most:
        raise TooManyBlocks(
            f"a cooperative grid of {prod(program.grid)} blocks exceeds the {most} that {card.name} holds "
            f"of a kernel with {kernel.n_regs} registers and {shared:,} bytes of shared memory"
        )
