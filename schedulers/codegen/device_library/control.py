# mypy: allow-untyped-decorators
"""Loops, waits and checks: device functions that give no value."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

from schedulers.codegen.device_library.interpreter import INTERPRETED


class IndexOutOfBounds(IndexError, RuntimeError):
    """For a CPU tensor. torch raises the first for a class, and the second for a gather."""


if INTERPRETED:

    def loop(start: Any, stop: Any, step: Any, num_stages: int = 1) -> Iterator[tl.tensor]:
        # Triton 3.6 cannot turn a run-time bound into an int under numpy 2.4.
        first, last, stride = (
            n.handle.data.item() if tl.tensor is type(n) else n for n in (start, stop, step)
        )
        return (
            tl.full((), index, tl.int32 if last < 2**31 else tl.int64) for index in range(first, last, stride)
        )

    def await_predecessor() -> None:
        pass

    def order_loads() -> None:
        pass

    def start_loads(never: tl.tensor) -> None:
        pass

    def prefetch(addresses: tl.tensor, wanted: tl.tensor) -> None:
        tl.load(addresses, wanted)  # which shows a bad address

    def check_indices(valid: tl.tensor) -> None:
        if not valid.handle.data.all():
            raise IndexOutOfBounds("index out of bounds")

    def check_divisors(valid: tl.tensor) -> None:
        if not valid.handle.data.all():
            raise ZeroDivisionError("integer division by zero")

else:
    loop = tl.range
    await_predecessor = tl.extra.cuda.gdc_wait

    @triton.jit
    def order_loads() -> None:
        """The assembler moves no load past a warp's barrier, and leaves the barrier itself out."""
        tl.inline_asm_elementwise(
            "bar.warp.sync -1; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1
        )

    @triton.jit
    def start_loads(never: tl.tensor) -> None:
        """Keeps the loads above apart from their uses below, by a loop that never runs.

        To save registers, the assembler would otherwise have only five or six narrow loads in flight.
        """
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $1, 0; SPIN: @p nanosleep.u32 1; @p bra SPIN; mov.b32 $0, 0; }",
            "=r,r",
            [never.to(tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )

    @triton.jit
    def prefetch(addresses: tl.tensor, wanted: tl.tensor) -> None:
        tl.inline_asm_elementwise(
            "{ .reg .pred wanted; setp.ne.b32 wanted, $2, 0; "
            "@wanted prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
            "=r,l,r",
            [addresses.to(tl.int64), wanted.to(tl.int32)],
            tl.int32,
            is_pure=False,
            pack=1,
        )

    @triton.jit
    def check_indices(valid: tl.tensor) -> None:
        tl.device_assert(valid, "index out of bounds")

    @triton.jit
    def check_divisors(valid: tl.tensor) -> None:
        tl.device_assert(valid, "integer division by zero")
