"""Compiles, for sm_90 unless a card is named. These run in a process without TRITON_INTERPRET."""

import os
import re
import statistics
from contextlib import nullcontext, suppress
from functools import partial
from unittest import mock

import triton

from heuristics import Device, Problem, ReductionParams
from schedulers.codegen.program import Argument, Code
from schedulers.planning.source import named_program
from schedulers.runtime import compiler
from schedulers.runtime.compiler import compile_code, resource_use

H100 = Device.named("h100")


def _compile_steps(problem, params, card=H100):
    program = named_program(Problem.of(**problem), card, ReductionParams.from_dict(params))
    launches = program.gpu_launches
    return [partial(compile_code, program.code, phases, card.compute_capability) for phases in launches]


def _bytes(load):
    lanes, bits = re.search(r"(?:\.v(\d))?\.[bfu](\d+)$", load).groups()
    return int(lanes or 1) * int(bits) // 8


def inspect(problem, params):
    """`loads` are the widths of those surely of tiles: copies, and loads with an eviction policy."""
    (kernel,) = (step() for step in _compile_steps(problem, params))
    loads = re.findall(r"\bld\.global\S*", kernel.asm["ptx"])
    copies = re.findall(r"cp\.async\.c[ag]\S* \[[^]]*], \[[^]]*], (0x\w+)", kernel.asm["ptx"])
    tiles = {_bytes(load) for load in loads if "evict_first" in load} | {int(size, 16) for size in copies}
    return {
        "loads": sorted(tiles),
        "widest_load": max(map(_bytes, loads), default=0),
        "commonest_load": statistics.mode([*map(_bytes, loads), 0]),
        **resource_use(kernel)._asdict(),
    }


def load_targets(problem, params):
    """The register that each load fills. Loads into the same one cannot be in flight together."""
    (kernel,) = (step() for step in _compile_steps(problem, params))
    return re.findall(r"LDG\S* (R\d+)", kernel.asm["sass"])


def spill_bytes(problem, params, card):
    return sum(resource_use(s()).spill_bytes for s in _compile_steps(problem, params, Device.named(card)))


def shared_stores(problem, params):
    """In each launch."""
    return [step().asm["ptx"].count("st.shared") for step in _compile_steps(problem, params)]


PLANTED = """
define <2 x i32> @planted(<2 x i32> %x) {
  %y = shl nuw nsw <2 x i32> %x, <i32 31, i32 3>
  ret <2 x i32> %y
}
"""


def vector_ops(problem, params, folder, ours):
    """Those that become PTX. One is planted, since some versions of Triton give this kernel none."""
    from triton._C.libtriton import llvm

    backend = triton.backends.backends["nvidia"].compiler
    make = backend.make_llir
    with (
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=folder),
        mock.patch.object(backend, "make_llir", lambda *arguments: make(*arguments) + PLANTED),
        mock.patch.object(llvm, "translate_to_asm", side_effect=llvm.translate_to_asm) as translate,
        nullcontext() if ours else mock.patch.object(compiler, "compile_without_flags", triton.compile),
    ):
        _compile_steps(problem, params)[0]()
    return re.findall(r"= (\w+(?: [a-z]+)*) <\d+ x i32>", translate.call_args.args[0])


def compiled(code, phases):
    """Takes a kernel's code as it arrives from another process, in lists."""
    code = Code(*code)
    code = code._replace(arguments=tuple(Argument(*argument) for argument in code.arguments))
    return compile_code(code, tuple(phases), (9, 0))


def compile_whole(code, launches):
    for phases in launches:
        compiled(code, phases)


class _Parsed(Exception):
    pass


def type_check(problem, params):
    """Only Triton's own passes, which are quick, and which refuse much that the interpreter runs."""

    def stop(*arguments, **options):
        raise _Parsed

    with mock.patch.object(triton.backends.backends["nvidia"].compiler, "make_llir", stop):
        for step in _compile_steps(problem, params):
            with suppress(_Parsed):
                step()
