"""Generated source as a file, a Python module, and a compiled kernel."""

import hashlib
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, wait
from functools import cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

from heuristics import Device
from heuristics.arithmetic import cdiv
from heuristics.device import WARP_SIZE
from heuristics.model.resources import RESERVED_SHARED_BYTES, SHARED_GRANULE, blocks_per_sm
from schedulers.codegen.program import Code, Program
from schedulers.files import cache_directory, write_atomically
from schedulers.runtime.coalescing import QuickSource
from schedulers.runtime.vector_flags import compile_without_flags

# A compiler's error can quote a whole kernel.
CAUSE_CHARACTERS = 200

_ahead: dict[Code, tuple[Future[None], Callable[[], bool]]] = {}  # with whether its pool has started
_broken: dict[tuple[Code, tuple[int, int]], str] = {}  # Triton remembers no failure, and layers repeat


class Unrunnable(ValueError):
    """A kernel that does not compile, load or launch on the card. Nothing was launched."""


class ResourceUse(NamedTuple):
    registers: int
    spill_bytes: int
    shared_bytes: int


@cache
def _private_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="reduction-schedulers-")


def source_file(name: str, source: str) -> Path:
    """Triton reads a kernel from its file, and so can a person."""
    file_name = f"{name}_{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
    try:
        path = cache_directory() / "kernels" / file_name
        if not path.exists() or path.read_bytes() != source.encode():
            write_atomically(path, source)
    except (OSError, RuntimeError):  # a read-only or missing home
        path = Path(_private_directory().name) / file_name
        write_atomically(path, source)
    return path


@cache
def load_function(name: str, source: str) -> Any:
    path = source_file(name, source)
    namespace: dict[str, Any] = {"__name__": "generated", "__file__": str(path)}
    exec(compile(source, path, "exec"), namespace)
    return namespace[name]


def compile_code(code: Code, phases: tuple[int, int], capability: tuple[int, int]) -> Any:
    """Needs no GPU. Triton keeps the result in its cache on disk."""
    source = QuickSource(
        load_function(code.name, code.source),
        signature={a.name: a.type for a in code.arguments} | {"FIRST": "constexpr", "LAST": "constexpr"},
        constexprs={"FIRST": phases[0], "LAST": phases[1]},
        attrs={(i,): [["tt.divisibility", a.divisor]] for i, a in enumerate(code.arguments) if a.divisor > 1},
    )
    options = {
        "num_warps": code.num_warps,
        "num_stages": 1,
        "maxnreg": code.register_limit,
        "launch_cooperative_grid": code.cooperative,
        "launch_pdl": code.overlapped,
        "debug": code.checks_indices,  # which keeps `device_assert`
        "sanitize_overflow": False,
        "enable_fp_fusion": True,  # multiply and add in one instruction, which Triton 3.9 must be asked for
    }
    target = GPUTarget("cuda", 10 * capability[0] + capability[1], WARP_SIZE)
    kernel = compile_without_flags(source, target, options)
    if code.copied_bytes:  # Triton loads and launches a kernel with the shared memory and cluster given here
        shared = cdiv(kernel.metadata.shared + code.copied_bytes, SHARED_GRANULE) * SHARED_GRANULE
        kernel.metadata = kernel.metadata._replace(shared=shared, num_ctas=code.cluster)
        kernel.packed_metadata = make_backend(target).pack_metadata(kernel.metadata)
    return kernel


def compile_for(card: Device, code: Code, phases: tuple[int, int]) -> Any:
    """As `compile_code`, but raises `Unrunnable` if that fails, or if the card cannot hold one block."""
    key = (code, card.compute_capability)
    if _is_under_way(code) and isinstance(_ahead[code][0].exception(), BrokenExecutor):  # as this one would
        _broken[key] = f"the compiler's process died while it had {code.name} to compile"
    if key in _broken:
        raise Unrunnable(_broken[key])
    try:
        kernel = compile_code(code, phases, card.compute_capability)
    except OSError:  # such as a full disk, which no other schedule would cure
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[-CAUSE_CHARACTERS:]
        _broken[key] = f"{code.name} does not compile for {card.name} ({type(error).__name__}: {cause})"
        raise Unrunnable(_broken[key]) from error
    most = card.shared_memory_per_sm - RESERVED_SHARED_BYTES
    if kernel.metadata.shared > most:
        raise Unrunnable(
            f"{code.name} needs {kernel.metadata.shared:,} bytes of shared memory, "
            f"and a block of {card.name} has {most:,}"
        )
    return kernel


def check_resident(card: Device, program: Program, registers: int, shared_bytes: int) -> None:
    """Blocks that wait for each other must all be on the card at once."""
    shared = shared_bytes + RESERVED_SHARED_BYTES
    most = card.sm_count * blocks_per_sm(card, program.code.num_warps, registers, shared)
    if program.code.cooperative and prod(program.grid) > most:
        raise Unrunnable(
            f"a cooperative grid of {prod(program.grid)} blocks exceeds the {most} that {card.name} holds "
            f"of a kernel with {registers} registers and {shared:,} bytes of shared memory"
        )


def compile_ahead(
    pool: Executor, program: Program, card: Device, has_started: Callable[[], bool] = lambda: True
) -> None:
    """Starts its kernels compiling in other processes, which share only Triton's cache with this one."""
    for step in program.chain:
        if step.code not in _ahead:
            arguments = (str(triton.knobs.cache.dir), step.code, step.gpu_launches, card.compute_capability)
            _ahead[step.code] = pool.submit(_compile_into, *arguments), has_started


def await_compiles() -> None:
    wait([_ahead[code][0] for code in list(_ahead) if _is_under_way(code)])


def _is_under_way(code: Code) -> bool:
    """A pool takes longer to start than a kernel does to compile here, so nobody waits for that."""
    return code in _ahead and _ahead[code][1]()


def _compile_into(
    cache: str, code: Code, launches: list[tuple[int, int]], capability: tuple[int, int]
) -> None:
    os.environ["TRITON_CACHE_DIR"] = cache
    for phases in launches:
        compile_code(code, phases, capability)


def resource_use(kernel: Any) -> ResourceUse:
    """Of a compiled kernel, with no GPU."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [os.fspath(triton.knobs.nvidia.cuobjdump.path), "-res-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = dict(re.findall(r"\b(REG|STACK):(\d+)", report))
    return ResourceUse(int(found["REG"]), int(found["STACK"]), kernel.metadata.shared)
