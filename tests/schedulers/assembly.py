"""Runs in a process without TRITON_INTERPRET."""

from schedulers.codegen.program import Argument, Code
from schedulers.runtime.compiler import compile_code


def sass(code, phases):
    code = Code(*code)
    code = code._replace(arguments=tuple(Argument(*argument) for argument in code.arguments))
    return compile_code(code, phases, (9, 0)).asm["sass"]
