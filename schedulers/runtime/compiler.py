"""Generated source as a file, a Python module, and a compiled kernel."""

import hashlib
import os
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from heuristics.arithmetic import cdiv
from heuristics.device import WARP_SIZE
from heuristics.model.resources import SHARED_GRANULE
from schedulers.codegen.program import Code
from schedulers.files import cache_directory, write_atomically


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
    source = ASTSource(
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
    kernel = triton.compile(source, target=target, options=options)
    if code.copied_bytes:  # Triton loads and launches a kernel with the shared memory and cluster given here
        shared = cdiv(kernel.metadata.shared + code.copied_bytes, SHARED_GRANULE) * SHARED_GRANULE
        kernel.metadata = kernel.metadata._replace(shared=shared, num_ctas=code.cluster)
        kernel.packed_metadata = make_backend(target).pack_metadata(kernel.metadata)
    return kernel


def triton_cache() -> str:
    return str(triton.knobs.cache.dir)


def compile_into(
    cache: str, code: Code, launches: list[tuple[int, int]], capability: tuple[int, int]
) -> None:
    """For another process, which shares only the cache with the one that will launch the kernel."""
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
