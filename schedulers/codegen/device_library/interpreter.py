"""Whether kernels run in Triton's interpreter, and what it takes to write a device function for both."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import triton
import triton.language as tl

INTERPRETED = not isinstance(tl.sum, triton.JITFunction)


def device_function(function: Any) -> Any:
    # The interpreter patches the whole language again on each call of a jitted function.
    return function if INTERPRETED else triton.jit(function)


def holding(data: Any, dtype: tl.dtype, like: tl.tensor) -> tl.tensor:
    """A numpy array as one of the interpreter's tensors."""
    return tl.tensor(type(like.handle)(data, dtype), tl.block_type(dtype, list(data.shape)))


def from_numpy(function: Callable[..., Any]) -> Callable[..., tl.tensor]:
    return lambda x, *rest: holding(function(x.handle.data, *(y.handle.data for y in rest)), x.dtype, x)


if INTERPRETED:
    from triton.runtime.interpreter import InterpreterBuilder, interpreter_builder

    # It would spend half its time on tests for overflow, whose results it reads only in debug mode.
    interpreter_builder.options = replace(
        interpreter_builder.options, sanitize_overflow=interpreter_builder.options.debug
    )

    def _splat(builder: Any, block: Any, scalar: Any, splat: Any = InterpreterBuilder.create_splat) -> Any:
        # The interpreter labels a comparison with its operands' type. Triton 3.9 refuses that as a mask.
        if scalar.data.dtype == np.bool_:
            scalar = type(scalar)(scalar.data, tl.int1)
        return splat(builder, block, scalar)

    InterpreterBuilder.create_splat = _splat
