# mypy: allow-untyped-decorators
"""Functions of single numbers, which the templates of pointwise functions and of reducers call."""

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

from schedulers.codegen.device_library.interpreter import INTERPRETED, device_function, from_numpy

if INTERPRETED:
    expm1, log1p, log2, power = map(from_numpy, (np.expm1, np.log1p, np.log2, np.power))
    rint, trunc = map(from_numpy, (np.rint, np.trunc))

    log2_near_one = log2

    def ratio(a: tl.tensor, b: tl.tensor) -> tl.tensor:
        return a / b

    divided = ratio

else:
    # Triton chooses the back end's own form of these only when they are named inside a kernel.

    @triton.jit
    def expm1(x: tl.tensor) -> tl.tensor:
        return libdevice.expm1(x)

    @triton.jit
    def log1p(x: tl.tensor) -> tl.tensor:
        return libdevice.log1p(x)

    @triton.jit
    def log2(x: tl.tensor) -> tl.tensor:
        return libdevice.log2(x)

    @triton.jit
    def log2_near_one(x: tl.tensor) -> tl.tensor:
        """From 1 to 2, the GPU's own instruction is off by at most two roundings of 1."""
        if x.dtype == tl.float32:
            result = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], x.dtype, True, 1)
        else:
            result = libdevice.log2(x)
        return result

    @triton.jit
    def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
        return libdevice.pow(x, y)

    @triton.jit
    def rint(x: tl.tensor) -> tl.tensor:
        return libdevice.rint(x)

    @triton.jit
    def trunc(x: tl.tensor) -> tl.tensor:
        return libdevice.trunc(x)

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

    @triton.jit
    def divided(a: tl.tensor, b: tl.tensor) -> tl.tensor:
        """The steps of the GPU's own fp32 `a / b`, so that those on `b` are not repeated for each `a`."""
        scale = tl.where(tl.abs(b) > 2.0**126, 0.25, tl.where(tl.abs(b) < 2.0**-126, 2.0**24, 1.0))
        return ratio(a * scale, b * scale)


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
def precedes(a: tl.tensor, a_index: tl.tensor, b: tl.tensor, b_index: tl.tensor) -> tl.tensor:
    """In torch's order for argmax: NaN before any number, then the larger, then the earlier."""
    return (a > b) | ((a != a) & (b == b)) | (((a == b) | (a != a)) & (a_index < b_index))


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
def integer_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """By repeated squaring, which wraps around. As in torch, a negative exponent leaves only 1 and -1."""
    factor, rest = tl.broadcast(base, exponent)
    result = tl.where((rest < 0) & (factor != 1) & (factor != -1), 0, 1).to(factor.dtype)
    for _ in range(factor.dtype.primitive_bitwidth - 1):
        result = tl.where((rest & 1) != 0, result * factor, result)
        factor, rest = factor * factor, rest >> 1
    return result


@device_function
def shift_left(a: tl.tensor, places: tl.tensor) -> tl.tensor:
    """As in torch, a shift by too many places, or by fewer than none, leaves no bit."""
    return tl.where((places >= 0) & (places < a.dtype.primitive_bitwidth), a << places, 0)


@device_function
def shift_right(a: tl.tensor, places: tl.tensor) -> tl.tensor:
    is_inside = (places >= 0) & (places < a.dtype.primitive_bitwidth)
    return a >> tl.where(is_inside, places, a.dtype.primitive_bitwidth - 1)


@device_function
def _sortable(bits: tl.tensor) -> tl.tensor:
    """Turns the bits of an fp32 into an integer that is in the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@device_function
def sort_key(x: tl.tensor, number: tl.tensor) -> tl.tensor:
    bits = tl.where(x != x, 0x7FFFFFFF, _sortable(x.to(tl.int32, bitcast=True)))
    return (bits.to(tl.int64) << 32) | (~number).to(tl.uint32).to(tl.int64)


@device_function
def in_order(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The larger first. With a maximum and a minimum, the compiler would compare them twice."""
    higher = tl.maximum(a, b)
    return higher, a ^ b ^ higher


@device_function
def keyed_float(key: tl.tensor) -> tl.tensor:
    return _sortable((key >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@device_function
def power_of_two(z: tl.tensor) -> tl.tensor:
    """With the subnormal results that the GPU's own instruction drops. An MX format's scale can be one."""
    is_tiny = z < -126.0
    return tl.exp2(tl.where(is_tiny, z + 64.0, z)) * tl.where(is_tiny, 2.0**-64, 1.0)


@device_function
def decay(gap: tl.tensor) -> tl.tensor:
    """exp(-|gap|) for a term of a sum that is at least 1, so it need not spend time on subnormal results."""
    return tl.exp2(tl.abs(gap) * tl.full((), -1.4426950408889634, gap.dtype))


@device_function
def quick_exp(z: tl.tensor) -> tl.tensor:
    """A subnormal result becomes 0."""
    return tl.exp2(z * tl.full((), 1.4426950408889634, z.dtype))


@device_function
def logaddexp(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    total = 1.0 + decay(tl.where(a == b, 0.0, a - b))
    return maximum(a, b) + log2_near_one(total) * tl.full((), 0.6931471805599453, total.dtype)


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
    """In fp32, the smaller tail is 2 to the power of a polynomial in |z|, which falls without end.

    That is a minimax fit, off by 4e-8, in under half of erf's instructions. With erf, GELU's backward spills
    most of its registers.
    """
    if z.dtype == tl.float32:
        a = tl.abs(z)
        high = ((-2.3349437e-06 * a + 3.373775e-05) * a - 0.00016129352) * a - 0.00019170434
        tail = tl.exp2(
            ((((high * a + 0.0071268664) * a - 0.052533615) * a - 0.4591983) * a - 1.151106) * a - 1.0
        )
        share = tl.where(z < 0.0, tail, 1.0 - tail)
    else:
        share = tl.erf(z * tl.full((), 0.7071067811865476, z.dtype)) * 0.5 + 0.5
    return share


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
