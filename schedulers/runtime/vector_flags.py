"""Works around a fault in Triton 3.6's LLVM that gives wrong addresses.

LLVM may pack two unrelated integers into one vector, to shift one and mask the other. It runs each op on the
whole vector, and keeps one half of each result. An op's flag, such as "does not overflow", can be false for
the half that is dropped, whose bits then leak into the other. So our kernels lose those flags before they
become PTX. That seldom changes anything else.
"""

import re
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import triton
from triton.backends.nvidia.compiler import CUDABackend

# A comparison has its kind between its flags and its type.
_FLAGS = re.compile(r"(?: (?:nuw|nsw|exact|disjoint|nneg|samesign))+(?=(?: \w+)? <\d+ x i\d+>)")
_is_ours = ContextVar("is_ours", default=False)


def compile_without_flags(source: Any, target: Any, options: dict[str, Any]) -> Any:
    """As `triton.compile`."""
    _wrap_the_stage()
    token = _is_ours.set(True)
    try:
        return triton.compile(source, target=target, options=options)
    finally:
        _is_ours.reset(token)


@cache
def _wrap_the_stage() -> None:
    """Triton's own hook for this has room for one user, and changes the cache key of every kernel."""
    make_ptx = CUDABackend.make_ptx

    @wraps(make_ptx)
    def stage(backend: Any, ir: str, *arguments: Any, **named: Any) -> Any:
        return make_ptx(backend, _FLAGS.sub("", ir) if _is_ours.get() else ir, *arguments, **named)

    CUDABackend.make_ptx = stage
