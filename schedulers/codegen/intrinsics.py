# mypy: allow-untyped-decorators
"""Device functions that generated kernels call.

Where Triton's interpreter is slow or wrong, it gets a plain Python form with the same meaning.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

INTERPRETED = not isinstance(tl.sum, triton.JITFunction)


class IndexOutOfBounds(IndexError, RuntimeError):
    """For a CPU tensor. torch raises the first for a class, and the second for a gather."""


def device_function(function: Any) -> Any:
    # The interpreter patches the whole language again on each call of a jitted function.
    return function if INTERPRETED else triton.jit(function)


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

    def loop(start: Any, stop: Any, step: Any, num_stages: int = 1) -> Iterator[tl.tensor]:
        # Triton 3.6 cannot turn a run-time bound into an int under numpy 2.4.
        first, last, stride = (
            n.handle.data.item() if tl.tensor is type(n) else n for n in (start, stop, step)
        )
        return (
            tl.full((), index, tl.int32 if last < 2**31 else tl.int64) for index in range(first, last, stride)
        )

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

    def holding(data: Any, dtype: tl.dtype, like: tl.tensor) -> tl.tensor:
        return tl.tensor(type(like.handle)(data, dtype), tl.block_type(dtype, list(data.shape)))

    def _from_numpy(function: Callable[..., Any]) -> Callable[..., tl.tensor]:
        return lambda x, *rest: holding(function(x.handle.data, *(y.handle.data for y in rest)), x.dtype, x)

    def _float8(dtype: tl.dtype) -> Any:
        import torch

        return torch, torch.float8_e5m2 if dtype == tl.float8e5 else torch.float8_e4m3fn

    def from_float8(value: tl.tensor) -> tl.tensor:
        torch, kind = _float8(value.dtype)
        return holding(torch.tensor(value.handle.data).view(kind).float().numpy(), tl.float32, value)

    def check_indices(valid: tl.tensor) -> None:
        if not valid.handle.data.all():
            raise IndexOutOfBounds("index out of bounds")

    def check_divisors(valid: tl.tensor) -> None:
        if not valid.handle.data.all():
            raise ZeroDivisionError("integer division by zero")

    def rounded(product: tl.tensor) -> tl.tensor:
        return product

    expm1, log1p, power = map(_from_numpy, (np.expm1, np.log1p, np.power))
    rint, tanh, trunc = map(_from_numpy, (np.rint, np.tanh, np.trunc))

    def narrow(value: tl.tensor, dtype: tl.dtype) -> tl.tensor:
        if dtype.is_fp8():
            torch, kind = _float8(dtype)
            bounded = torch.tensor(value.handle.data).clamp(torch.finfo(kind).min, torch.finfo(kind).max)
            return holding(bounded.to(kind).view(torch.uint8).numpy(), dtype, value)
        if dtype != tl.bfloat16:
            return value.to(dtype)
        # The interpreter's cast truncates; this rounds to nearest even, as the GPU does.
        bits = value.to(tl.float32).to(tl.uint32, bitcast=True)
        rounded = tl.where(value != value, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)

    def opaque(tile: tl.tensor, zero: tl.tensor) -> tl.tensor:
        return tile

    def ratio(a: tl.tensor, b: tl.tensor) -> tl.tensor:
        return a / b

    def widen(tile: tl.tensor) -> tl.tensor:
        return tile.to(tl.float32)

    def await_predecessor() -> None:
        pass

    def prefetch(addresses: tl.tensor, wanted: tl.tensor) -> None:
        tl.load(addresses, wanted)  # which shows a bad address

else:
    await_predecessor = tl.extra.cuda.gdc_wait
    loop = tl.range
    reduce_lanes = tl.reduce

    # Triton chooses the back end's own form of these only when they are named inside a kernel.

    @triton.jit
    def expm1(x: tl.tensor) -> tl.tensor:
        return libdevice.expm1(x)

    @triton.jit
    def log1p(x: tl.tensor) -> tl.tensor:
        return libdevice.log1p(x)

    @triton.jit
    def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
        return libdevice.pow(x, y)

    @triton.jit
    def rint(x: tl.tensor) -> tl.tensor:
        return libdevice.rint(x)

    @triton.jit
    def tanh(x: tl.tensor) -> tl.tensor:
        return libdevice.tanh(x)

    @triton.jit
    def trunc(x: tl.tensor) -> tl.tensor:
        return libdevice.trunc(x)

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
    def from_float8(value: tl.tensor) -> tl.tensor:
        return value.to(tl.float32)

    @triton.jit
    def check_indices(valid: tl.tensor) -> None:
        tl.device_assert(valid, "index out of bounds")

    @triton.jit
    def check_divisors(valid: tl.tensor) -> None:
        tl.device_assert(valid, "integer division by zero")

    @triton.jit
    def rounded(product: tl.tensor) -> tl.tensor:
        """Keeps a product or a quotient out of the multiply-adds that the assembler makes of later sums.

        Adding -0.0 changes no number. The assembler joins the product with that sum, so it costs nothing.
        """
        if product.dtype == tl.float32:
            result = tl.inline_asm_elementwise(
                "add.f32 $0, $1, 0f80000000;", "=r,r", [product], product.dtype, True, 1
            )
        else:
            result = tl.inline_asm_elementwise(
                "add.f64 $0, $1, 0d8000000000000000;", "=d,d", [product], product.dtype, True, 1
            )
        return result

    @triton.jit
    def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
        return value.to(dtype)

    @triton.jit
    def opaque(tile: tl.tensor, zero: tl.tensor) -> tl.tensor:
        """A 16-bit tile unchanged. Hides it from the compiler, which would keep its fp32 copy alive.

        The assembler sees through this too, unless `zero` is known only at run time.
        """
        arguments = [tile, tl.full(tile.shape, zero, tl.int32)]
        return tl.inline_asm_elementwise("add.u32 $0, $1, $2;", "=r,r,r,r", arguments, tile.dtype, False, 2)

    @triton.jit
    def widen(tile: tl.tensor) -> tl.tensor:
        """Pairs of bf16 as fp32, in two instructions where the compiler takes three."""
        return tl.inline_asm_elementwise(
            "{ .reg .b32 pair; mov.b32 pair, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, 0xffff0000; }",
            "=r,=r,r",
            [tile],
            tl.float32,
            is_pure=True,
            pack=2,
        )

    @triton.jit
    def ratio(a: tl.tensor, b: tl.tensor) -> tl.tensor:
        """a / b for counts, which need none of the range checks of a full fp32 division."""
        if b.dtype == tl.float32:
            quotient = a * tl.inline_asm_elementwise(
                "rcp.approx.ftz.f32 $0, $1;", "=r,r", [b], b.dtype, True, 1
            )
        else:
            quotient = a / b
        return quotient


@device_function
def narrow_with_infinities(value: tl.tensor) -> tl.tensor:
    """To float8_e5m2. The GPU's cast makes an infinity the largest number, whose bits are one less."""
    bits = narrow(value, tl.float8e5).to(tl.uint8, bitcast=True)
    return (bits + (tl.abs(value) == float("inf")).to(tl.uint8)).to(tl.float8e5, bitcast=True)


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
def decay(gap: tl.tensor) -> tl.tensor:
    """exp(-|gap|) for a term of a sum that is at least 1, so it need not spend time on subnormal results."""
    return tl.exp2(tl.abs(gap) * tl.full((), -1.4426950408889634, gap.dtype))


@device_function
def reciprocal(count: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Exactly 1 for a count of 1."""
    return ratio(tl.full((), 1.0, dtype), tl.full((), count, dtype))


@device_function
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@device_function
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@device_function
def _larger(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor]:
    return (maximum(a, b),)


@device_function
def largest(tile: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """`tl.max` skips NaN, and this does not."""
    return reduce_lanes((tile,), axis, _larger)[0]


@device_function
def vectors(tile: tl.tensor, length: tl.constexpr) -> tl.tensor:
    """With each thread's vector along a last axis of its own, which reduces with no shuffle."""
    return tl.reshape(tile, (tile.shape[0], tile.shape[1] // length, length))


@device_function
def quick_exp(z: tl.tensor) -> tl.tensor:
    """A subnormal result becomes 0."""
    return tl.exp2(z * tl.full((), 1.4426950408889634, z.dtype))


@device_function
def sign(x: tl.tensor) -> tl.tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@device_function
def modulo(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """With the divisor's sign, as in Python. Triton's has the dividend's."""
    rest = a % b
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@device_function
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a - a % b) // b - (modulo(a, b) != a % b).to(a.dtype)


@device_function
def integer_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """By repeated squaring, which wraps around. As in torch, a negative exponent leaves only 1 and -1."""
    factor, rest = tl.broadcast(base, exponent)
    result = tl.where((rest < 0) & (factor != 1) & (factor != -1), 0, 1).to(factor.dtype)
    for _ in range(factor.dtype.primitive_bitwidth - 1):
        result = tl.where((rest & 1) != 0, result * factor, result)
        factor, rest = factor * factor, rest >> 1
    return result


@device_function
def uniform(seed: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """The bits of `tl.rand`, which takes two multiplications where this takes one for both halves."""
    low_key, high_key = seed.to(tl.uint32), (seed.to(tl.uint64) >> 32).to(tl.uint32)
    a = tl.broadcast(seed, counter)[1].to(tl.uint32)
    b, c, d = tl.zeros_like(a), tl.zeros_like(a), tl.zeros_like(a)
    for _ in tl.static_range(10):
        first_low, first_high = _wide_product(a, 0xD2511F53)
        second_low, second_high = _wide_product(c, 0xCD9E8D57)
        a, b, c, d = second_high ^ b ^ low_key, second_low, first_high ^ d ^ high_key, first_low
        low_key = tl.add(low_key, 0x9E3779B9, sanitize_overflow=False)
        high_key = tl.add(high_key, 0xBB67AE85, sanitize_overflow=False)
    return tl.uint_to_uniform_float(a)


@device_function
def _wide_product(word: tl.tensor, factor: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    product = word.to(tl.uint64) * tl.full((), factor, tl.uint64)
    return product.to(tl.uint32), (product >> 32).to(tl.uint32)


@device_function
def precedes(a: tl.tensor, a_index: tl.tensor, b: tl.tensor, b_index: tl.tensor) -> tl.tensor:
    """In torch's order for argmax: NaN before any number, then the larger, then the earlier."""
    return (a > b) | ((a != a) & (b == b)) | (((a == b) | (a != a)) & (a_index < b_index))


@device_function
def quotient(position: tl.tensor, magic: tl.tensor, shift: tl.tensor, alike: tl.constexpr) -> tl.tensor:
    """`position // d`, where 2**shift is the power of two from d up, and magic is ⌈2**(31 + shift) / d⌉.

    Wide loads need the promise that the quotients are equal in runs of `alike`.
    """
    product = tl.umulhi(position.to(tl.uint32) << 1, tl.full(position.shape, magic, tl.int32).to(tl.uint32))
    result = product >> shift.to(tl.uint32)
    if alike > 1:  # a tile of one position becomes a scalar, and a promise about that fails the compiler
        result = tl.max_constancy(result, [1, alike])
    return result.to(tl.int32)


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


@device_function
def sigmoid(z: tl.tensor) -> tl.tensor:
    """Four instructions in fp32, where exp and a division take eleven. A subnormal result becomes 0."""
    one = tl.full((), 1.0, z.dtype)
    return ratio(one, one + tl.exp2(z * tl.full((), -1.4426950408889634, z.dtype)))


@device_function
def gaussian(z: tl.tensor) -> tl.tensor:
    """exp(-z² / 2). A subnormal result becomes 0."""
    return tl.exp2(z * z * tl.full((), -0.7213475204444817, z.dtype))


@device_function
def normal_cdf(z: tl.tensor) -> tl.tensor:
    """In fp32, formula 26.2.17 of Abramowitz and Stegun, which is off by a few roundings of 1.

    It takes half of erf's instructions. With erf, GELU's backward spills most of its registers.
    """
    if z.dtype == tl.float32:
        t = ratio(tl.full((), 1.0, z.dtype), tl.abs(z) * 0.2316419 + 1.0)
        # Their coefficients, over √(2π).
        series = (((0.530702714 * t - 0.726576013) * t + 0.710706871) * t - 0.142248368) * t + 0.127414796
        tail = series * t * gaussian(z)
        share = tl.where(z < 0.0, tail, 1.0 - tail)
    else:
        share = tl.erf(z * tl.full((), 0.7071067811865476, z.dtype)) * 0.5 + 0.5
    return share
