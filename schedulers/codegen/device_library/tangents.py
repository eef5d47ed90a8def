# mypy: allow-untyped-decorators
"""The hyperbolic tangent, which a soft cap takes of every logit."""

import struct

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

from schedulers.codegen.device_library.interpreter import INTERPRETED, from_numpy

# Below this, tanh(x) is x + x³ times the series in x², a minimax fit that is off by 4e-8 of the result.
_NEAR_ZERO = 0.55
_SERIES = (-0.3333294689655304, 0.13320712745189667, -0.052670978009700775, 0.01643594354391098)


def _assembly(count: int) -> str:
    """The results come first, and then the arguments. No result depends on the others."""

    def number(value: float) -> str:
        return "0f" + struct.pack(">f", value).hex()

    each, bound = range(count), number(_NEAR_ZERO)
    lines = [f".reg .f32 x<{count}>, y<{count}>, size, most, square, p", ".reg .pred near"]
    for n in each:
        lines += [f"mov.b32 x{n}, ${count + n}", f"abs.f32 size, x{n}"]
        lines += ["max.f32 most, most, size" if n else "mov.f32 most, size"]
        lines += [f"mul.f32 square, x{n}, x{n}", f"mov.f32 p, {number(_SERIES[-1])}"]
        lines += [f"fma.rn.f32 p, p, square, {number(term)}" for term in (*_SERIES[-2::-1], 0.0)]
        lines += [f"fma.rn.f32 y{n}, x{n}, p, x{n}"]
    lines += [f"setp.lt.f32 near, most, {bound}", "@near bra DONE"]
    for n in each:  # 1 - 2 / (exp(2|x|) + 1)
        lines += [f"abs.f32 size, x{n}", f"mul.f32 p, size, {number(2.885390081777927)}"]
        lines += ["ex2.approx.ftz.f32 p, p", f"add.f32 p, p, {number(1.0)}", "rcp.approx.ftz.f32 p, p"]
        lines += [f"fma.rn.f32 p, p, {number(-2.0)}, {number(1.0)}", f"setp.ltu.f32 near, size, {bound}"]
        lines += [f"@!near copysign.f32 y{n}, x{n}, p"]
    results = "".join(f"mov.b32 ${n}, y{n};\n" for n in each)
    return "{\n" + ";\n".join(lines) + ";\nDONE:\n" + results + "}"


if INTERPRETED:
    tanh = from_numpy(np.tanh)
else:
    _OF_ONE, _OF_FOUR, _OF_EIGHT = (tl.constexpr(_assembly(count)) for count in (1, 4, 8))

    @triton.jit
    def tanh(x: tl.tensor) -> tl.tensor:
        """A thread's elements share one branch. libdevice has one for each, as dear as its arithmetic."""
        each: tl.constexpr = x.numel // tl.extra.cuda.num_threads()
        if x.dtype != tl.float32:
            result = libdevice.tanh(x)
        elif each >= 8:
            result = tl.inline_asm_elementwise(
                _OF_EIGHT, "=r,=r,=r,=r,=r,=r,=r,=r,r,r,r,r,r,r,r,r", [x], x.dtype, True, 8
            )
        elif each >= 4:
            result = tl.inline_asm_elementwise(_OF_FOUR, "=r,=r,=r,=r,r,r,r,r", [x], x.dtype, True, 4)
        else:
            result = tl.inline_asm_elementwise(_OF_ONE, "=r,r", [x], x.dtype, True, 1)
        return result
