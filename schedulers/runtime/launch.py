"""A program that is ready to run, on a GPU or in Triton's interpreter."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from triton.runtime.errors import InterpreterError

from schedulers.codegen.device_library import INTERPRETED, IndexOutOfBounds
from schedulers.codegen.program import Program
from schedulers.planning.shape_rewrites import tensor_behind
from schedulers.runtime.compiler import load_function
from schedulers.runtime.packed import PerThread, salt
from schedulers.torch_internals import current_device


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
        if not INTERPRETED:
            with torch.cuda.device(device):
                self._packed = PerThread(program, device.index, self._places, len(self.tensor_names))

    def __call__(self, tensors: Mapping[str, torch.Tensor], scalars: Mapping[str, float]) -> None:
        self.run([tensors[name] for name in self.tensor_names], self.numbers(scalars))

    def numbers(self, scalars: Mapping[str, float]) -> list[float]:
        return [
            (int if name in self.program.integers else float)(self._constants.get(name) or scalars[name])
            for name in self.program.scalars
        ]

    def run(self, tensors: Sequence[torch.Tensor], numbers: Sequence[float]) -> None:
        """Takes the tensors in the order of `tensor_names`. Every microsecond here is in each call."""
        if INTERPRETED:
            self._interpret(tensors, numbers)
        elif current_device() == self._index:
            self._packed.launch(tensors, numbers)
        else:
            with torch.cuda.device(self.device):
                self._packed.launch(tensors, numbers)

    def _interpret(self, tensors: Sequence[torch.Tensor], numbers: Sequence[float]) -> None:
        # All ones are NaN or -1, which exposes a read of a partial that nobody wrote.
        memory = torch.full((self.program.workspace_bytes,), 0xFF, dtype=torch.uint8, device=self.device)
        wanted = self.program.buffers
        parts = memory.split([buffer.padded_bytes for buffer in wanted])
        buffers = [part.view(getattr(torch, b.dtype)) for part, b in zip(parts, wanted, strict=True)]
        every, count = [*(tensor.detach() for tensor in tensors), *buffers], len(self.program.partials)
        for step, places, workspace in zip(self.program.chain, self._places, buffers[count:], strict=True):
            function = load_function(step.code.name, step.code.source)
            # Fresh flags, since an exception can stop the interpreter in mid-launch.
            scratch = (workspace, _fresh_flags(step, self.device), salt())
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


def _fresh_flags(program: Program, device: torch.device) -> torch.Tensor:
    return torch.zeros(program.flag_words, dtype=torch.int32, device=device)
