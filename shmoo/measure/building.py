"""What a compile process does on request. It needs neither torch nor a GPU."""

import os
from collections.abc import Sequence
from typing import Any

import triton

from heuristics import Device, ReductionParams
from schedulers.runtime.compiler import compile_code, resource_use
from shmoo.workload import Workload


def keep_triton_settings() -> None:
    """Inductor would point Triton at another cache and assembler, and every kernel would compile again."""
    os.environ.setdefault("TRITON_CACHE_DIR", triton.knobs.cache.dir)
    os.environ.setdefault("TRITON_PTXAS_PATH", triton.knobs.nvidia.ptxas.path)


def build(workload: Sequence[Any], params: Any, device: Any, inspect: bool) -> list[dict[str, Any]]:
    """Fill Triton's cache. With `inspect`, return the PTX and resource use of each launch."""
    card = Device.from_dict(device)
    kernels = [
        compile_code(program.code, phases, card.compute_capability)
        for program in Workload(*workload).program(card, ReductionParams.from_dict(params)).chain
        for phases in program.gpu_launches
    ]
    return [{"ptx": kernel.asm["ptx"], **resource_use(kernel)._asdict()} for kernel in kernels if inspect]
