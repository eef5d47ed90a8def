"""A program's launches on a GPU, with their arguments packed once.

The driver takes the address of each argument. So all of a program's arguments lie in one array, in a *slot*
of 8 bytes each, and a call writes only those that change. Every microsecond here is in each call.
"""

import random
import struct
import threading
from array import array
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import triton

from schedulers.codegen.program import Program
from schedulers.runtime import driver
from schedulers.runtime.compiler import Unrunnable, check_resident
from schedulers.runtime.driver import launch_kernel
from schedulers.runtime.flags import flags_for
from schedulers.runtime.probe import probe_device
from schedulers.torch_internals import allocate_bytes, current_stream, free_bytes

# Tags lie from here to twice this: far from zeros, small integers and other common contents of memory.
SALT_BITS = 61
LEAST_SALT = 1 << SALT_BITS
# Triton gives each kernel two more pointers, to memory that only its instrumented kernels use.
TRITONS_ARGUMENTS = 2

_FORMATS = {"i32": "i4x", "i64": "q", "fp32": "f4x", "fp64": "d"}

_random_bits = random.Random().getrandbits  # its own, so that a program's random.seed cannot make one repeat
_address = torch.Tensor.data_ptr
_hooks = triton.knobs.runtime


def salt() -> int:
    return LEAST_SALT | _random_bits(SALT_BITS)


class _Launch(NamedTuple):
    step: Program
    phases: tuple[int, int]
    kernel: driver.Loaded
    slots: list[int]
    """Of its arguments."""


class Packed:
    """For one thread, on whichever of the card's streams is current."""

    def __init__(self, program: Program, device: int, places: Sequence[Sequence[int]], tensors: int) -> None:
        """Each step's `places` say which are its own, of so many `tensors` and then the partial sums."""
        driver.attach_thread(device)
        self._device, self._stream, self._scratch_bytes = device, 0, program.workspace_bytes
        first = len(program.tensors) + 3  # after the workspace, the flags and the salt
        numbers = [argument.type for argument in program.code.arguments[first : first + len(program.scalars)]]
        # With no prefix, a number that is too large for fp32 becomes infinite, as in C.
        given = struct.Struct("Q" * tensors + "".join(map(_format, numbers)))
        self._slots = array("Q", bytes(given.size))
        self._in_scratch = list[tuple[int, int]]()  # a slot, and where its buffer starts
        self._flagged = list[tuple[int, int, bool, int]]()
        self._launches = list[_Launch]()
        self._lay_out(program, places, range(tensors), range(tensors, tensors + len(numbers)))
        null = [self._add_slot()] * TRITONS_ARGUMENTS
        start, size = self._slots.buffer_info()[0], self._slots.itemsize  # it grows no more
        self._write = partial(given.pack_into, self._slots, 0)
        self._tables = [array("Q", [start + size * n for n in each.slots + null]) for each in self._launches]
        self._calls = [
            (driver.configuration(step, kernel.compiled.metadata.shared), kernel.function, t.buffer_info()[0])
            for (step, _, kernel, _), t in zip(self._launches, self._tables, strict=True)
        ]
        self._instrumented = any(map(_is_instrumented, self._launches))

    def _add_slot(self, value: int = 0) -> int:
        self._slots.append(value % 2**64)  # a narrower integer is the first bytes of this one
        return len(self._slots) - 1

    def _lay_out(
        self, program: Program, places: Sequence[Sequence[int]], tensors: range, numbers: range
    ) -> None:
        buffers, start = [self._add_slot() for _ in program.buffers], 0
        for slot, buffer in zip(buffers, program.buffers, strict=True):
            if buffer.elements:
                self._in_scratch.append((slot, start))
            start += buffer.padded_bytes
        pointers, workspaces = [*tensors, *buffers], buffers[len(program.partials) :]
        for step, own, workspace in zip(program.chain, places, workspaces, strict=True):
            flags, tag = self._add_slot(), self._add_slot()
            if step.flag_words:
                self._flagged.append((flags, step.flag_words, step.tagged, workspace))
            slots = [*(pointers[place] for place in own), workspace, flags, tag, *numbers]
            slots += map(self._add_slot, step.sizes)
            for phases in step.gpu_launches:
                kernel = driver.load(step.code, phases, self._device)
                shared = kernel.compiled.metadata.shared
                check_resident(probe_device(self._device), step, kernel.registers, shared)
                self._launches.append(_Launch(step, phases, kernel, slots))

    def launch(self, tensors: Sequence[torch.Tensor], numbers: Sequence[float]) -> None:
        """Its card must be the current one."""
        stream, slots, scratch = current_stream(self._device), self._slots, 0
        if stream != self._stream:
            for config, _, _ in self._calls:
                config.hStream = stream
            self._stream = stream
        self._write(*map(_address, tensors), *numbers)
        try:
            if self._scratch_bytes:
                scratch = allocate_bytes(self._scratch_bytes, stream)
                for slot, start in self._in_scratch:
                    slots[slot] = scratch + start
            kept = []
            for slot, words, tagged, workspace in self._flagged:
                if flags := flags_for(self._device, stream, words, tagged):
                    slots[slot] = flags
                else:
                    kept += self._own_flags(slot, words, tagged, workspace)
                if tagged:
                    slots[slot + 1] = salt()
            hook = _hooks.launch_enter_hook  # by which a tool such as Proton hears of each launch
            if getattr(hook, "calls", hook) or self._instrumented:
                return self._launch_by_triton(stream)
            for config, function, table in self._calls:
                if status := launch_kernel(config, function, table, 0)[0]:
                    self._fail(status, is_first=config is self._calls[0][0])
        finally:
            if scratch:  # only later work on this stream can get it
                free_bytes(scratch)
        return None

    def _own_flags(self, slot: int, words: int, tagged: bool, workspace: int) -> list[torch.Tensor]:
        """In a capture the zeroing becomes part of the graph, and so every replay has the same tag."""
        sizes = {slot: words * 4}
        if tagged:
            step = next(each.step for each in self._launches if slot in each.slots)
            sizes[workspace] = step.buffers[len(step.partials)].padded_bytes
        made = [torch.zeros(size, dtype=torch.uint8, device=self._device) for size in sizes.values()]
        for place, tensor in zip(sizes, made, strict=True):
            self._slots[place] = tensor.data_ptr()
        return made

    def _fail(self, status: Any, is_first: bool) -> None:
        try:
            driver.checked(status)
        except RuntimeError as error:
            # Once a kernel has run, it may have updated a tensor in place, and so nothing may run again.
            if is_first and driver.is_refusal(error):
                name = self._launches[0].step.code.name
                raise Unrunnable(f"the driver refused to launch {name}: {error}") from error
            raise

    def _launch_by_triton(self, stream: int) -> None:
        for step, phases, kernel, slots in self._launches:
            values = [
                struct.unpack_from(_format(argument.type), self._slots, slot * self._slots.itemsize)[0]
                for argument, slot in zip(step.code.arguments, slots, strict=True)
            ]
            clusters = (step.grid[0] // step.code.cluster, step.grid[1], 1)
            kernel.compiled[clusters](*values, *phases, stream=stream)


class PerThread(threading.local):
    """The driver reads the slots while other threads run, such as autograd's. So each has its own."""

    def __init__(self, program: Program, device: int, places: Sequence[Sequence[int]], tensors: int) -> None:
        self.launch = Packed(program, device, places, tensors).launch


def _format(kind: str) -> str:
    return "Q" if kind.startswith("*") else _FORMATS[kind]


def _is_instrumented(launch: _Launch) -> bool:
    about = launch.kernel.compiled.metadata
    return bool(about.instrumentation_mode or about.global_scratch_size or about.profile_scratch_size)
