# mypy: allow-untyped-decorators
"""A device function that reads 16-byte vectors from any address, which the GPU's own loads cannot."""

from typing import Any

import triton
import triton.language as tl

from schedulers.codegen.device_library.interpreter import INTERPRETED, device_function

if INTERPRETED:

    def _pair(low: tl.tensor, high: tl.tensor, bit: tl.tensor) -> Any:
        word = ((high.to(tl.uint64) << 32) | low.to(tl.uint64)) >> bit.to(tl.uint64)
        return word.to(tl.uint16), (word >> 16).to(tl.uint16)

else:

    @triton.jit
    def _pair(low: tl.tensor, high: tl.tensor, bit: tl.tensor) -> Any:
        """The two 16-bit values from a bit of `low` on, in one instruction where the compiler takes four."""
        source: tl.constexpr = "{ .reg .b32 word; shf.r.wrap.b32 word, $2, $3, $4; mov.b32 {$0, $1}, word; }"
        return tl.inline_asm_elementwise(
            source, "=h,=h,r,r,r", [low, high, bit], (tl.uint16, tl.uint16), True, 1
        )


@device_function
def load_realigned(pointer: tl.tensor, start: tl.tensor, position: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A tile of 16- or 32-bit elements. `start` is each row's offset. The rest are for each 32-bit word.

    A vector lies in two aligned ones. The second is the next thread's first, so it comes from the L1. Both
    have a byte that is wanted, so neither can lie in another page.
    """
    dtype: tl.constexpr = pointer.dtype.element_ty
    size: tl.constexpr = dtype.primitive_bitwidth // 8
    address = pointer.to(tl.int64)
    base = tl.multiple_of((address // 16 * 16).to(tl.pointer_type(tl.uint32)), 16)
    offset = address % 16 + start.to(tl.int64) * size
    aligned, past = base + (offset >> 4) * 4 + position, offset.to(tl.uint32) % 16
    a, b, c, d = _words(tl.load(aligned, mask))
    e, f, g, h = _words(tl.load(aligned + 4, mask & (past > 0)))
    two, one = past & 8 > 0, past & 4 > 0
    a, b, c = tl.where(two, c, a), tl.where(two, d, b), tl.where(two, e, c)
    d, e, f = tl.where(two, f, d), tl.where(two, g, e), tl.where(two, h, f)
    a, b, c = tl.where(one, b, a), tl.where(one, c, b), tl.where(one, d, c)
    d, e = tl.where(one, e, d), tl.where(one, f, e)
    if size == 2:
        lows, highs = _tile(a, b, c, d), _tile(b, c, d, e)
        even, odd = _pair(lows, highs, tl.broadcast_to(past % 4 * 8, lows.shape))
        tile = tl.interleave(even, odd)
    else:
        tile = _tile(a, b, c, d)
    return tile.to(dtype, bitcast=True)


@device_function
def _words(tile: tl.tensor) -> tuple[tl.tensor, ...]:
    even, odd = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 4, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@device_function
def _tile(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    return tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth))
