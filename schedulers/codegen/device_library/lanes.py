# mypy: allow-untyped-decorators
"""Device functions that rearrange the elements of a tile, or merge them."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from schedulers.codegen.device_library.functions import maximum
from schedulers.codegen.device_library.interpreter import INTERPRETED, device_function

if INTERPRETED:

    def reduce_lanes(state: tuple[tl.tensor, ...], axis: int, merge: Callable[..., Any]) -> Any:
        # A tree of whole-tensor merges: the interpreter's own reduce merges one element at a time.
        others = [n for n in range(len(state[0].shape)) if n != axis]
        kept, lanes = [int(state[0].shape[n]) for n in others], int(state[0].shape[axis])
        parts = [tl.permute(part, (*others, axis)) for part in state]
        while lanes > 1:
            lanes //= 2
            left, right = zip(*(tl.split(tl.reshape(part, (*kept, lanes, 2))) for part in parts), strict=True)
            parts = list(merge(*left, *right))
        return tuple(tl.reshape(part, kept) for part in parts)

    def store_from_holders(addresses: tl.tensor, values: tl.tensor, wanted: tl.tensor) -> None:
        tl.store(addresses, values, wanted)

else:
    reduce_lanes = tl.reduce
    _STORES = tl.constexpr(
        tuple(
            "{ .reg .pred wanted; setp.ne.b32 wanted, $3, 0; "
            f"@wanted st.global.b{8 * size} [$1], $2; mov.b32 $0, 0; }}"
            for size in range(9)
        )
    )

    @triton.jit
    def store_from_holders(addresses: tl.tensor, values: tl.tensor, wanted: tl.tensor) -> None:
        """Each thread that has a value stores it.

        `tl.store` first hands them to other threads, through shared memory and with two barriers.
        """
        size: tl.constexpr = (values.dtype.primitive_bitwidth + 7) // 8
        if size == 8:
            bits = values.to(tl.int64, bitcast=True)
        elif values.dtype == tl.int1:
            bits = values.to(tl.int32)
        else:
            bits = values.to(tl.core.get_int_dtype(8 * size, True), bitcast=True).to(tl.int32)
        arguments = [addresses.to(tl.int64), bits, wanted.to(tl.int32)]
        kinds: tl.constexpr = "=r,l,l,r" if size == 8 else "=r,l,r,r"
        tl.inline_asm_elementwise(_STORES[size], kinds, arguments, tl.int32, is_pure=False, pack=1)


@device_function
def _larger(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor]:
    return (maximum(a, b),)


@device_function
def largest(tile: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """`tl.max` skips NaN, and this does not."""
    return reduce_lanes((tile,), axis, _larger)[0]


@device_function
def halves(tile: tl.tensor, lanes: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's upper and lower rows, each as [row, column, lane], with a column in the lanes of one warp.

    The halves start out in different warps, so splitting them makes Triton lay the data out anew.
    """
    stacked = tl.reshape(tile, (2, tile.shape[0] // (2 * lanes), lanes, tile.shape[1]))
    upper, lower = tl.split(tl.permute(stacked, (1, 3, 2, 0)))
    return upper, lower


@device_function
def sum_rows(tile: tl.tensor, lanes: tl.constexpr) -> tl.tensor:
    upper, lower = halves(tile, lanes)
    return tl.sum(tl.sum(upper + lower, 0), 1)


@device_function
def largest_of_rows(tile: tl.tensor, lanes: tl.constexpr) -> tl.tensor:
    upper, lower = halves(tile, lanes)
    return largest(largest(maximum(upper, lower), 0), 1)


@device_function
def vectors(tile: tl.tensor, length: tl.constexpr) -> tl.tensor:
    """With each thread's vector along a last axis of its own, which reduces with no shuffle."""
    return tl.reshape(tile, (tile.shape[0], tile.shape[1] // length, length))


@device_function
def repeat(tile: tl.tensor, times: tl.constexpr) -> tl.tensor:
    """Each element so many times in a row."""
    spread = tl.broadcast_to(tile[:, :, None], (tile.shape[0], tile.shape[1], times))
    return tl.reshape(spread, (tile.shape[0], tile.shape[1] * times))


@device_function
def pick(vector: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """`vector[indices]`."""
    flat = tl.reshape(indices.to(tl.int32), (indices.numel,))
    return tl.reshape(tl.gather(vector, flat, 0), indices.shape)
