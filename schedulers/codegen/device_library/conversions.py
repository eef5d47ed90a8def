# mypy: allow-untyped-decorators
"""Device functions that change a value's type, or keep the compiler from changing it."""

from typing import Any

import triton
import triton.language as tl

from schedulers.codegen.device_library.interpreter import INTERPRETED, device_function, holding

if INTERPRETED:

    def _float8(dtype: tl.dtype) -> Any:
        import torch

        return torch, torch.float8_e5m2 if dtype == tl.float8e5 else torch.float8_e4m3fn

    def from_float8(value: tl.tensor) -> tl.tensor:
        torch, kind = _float8(value.dtype)
        return holding(torch.tensor(value.handle.data).view(kind).float().numpy(), tl.float32, value)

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

    def widen(tile: tl.tensor) -> tl.tensor:
        return tile.to(tl.float32)

    def opaque(tile: tl.tensor, zero: tl.tensor) -> tl.tensor:
        return tile

    def rounded(product: tl.tensor) -> tl.tensor:
        return product

    def laid_out_like(number: tl.tensor, tile: tl.tensor) -> tl.tensor:
        return number

    def same_bytes(a: tl.tensor, b: tl.tensor) -> tl.tensor:
        return a == b

else:

    @triton.jit
    def from_float8(value: tl.tensor) -> tl.tensor:
        return value.to(tl.float32)

    @triton.jit
    def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
        return value.to(dtype)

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
    def opaque(tile: tl.tensor, zero: tl.tensor) -> tl.tensor:
        """A 16-bit tile unchanged. Hides it from the compiler, which would keep its fp32 copy alive.

        The assembler sees through this too, unless `zero` is known only at run time.
        """
        arguments = [tile, tl.full(tile.shape, zero, tl.int32)]
        return tl.inline_asm_elementwise("add.u32 $0, $1, $2;", "=r,r,r,r", arguments, tile.dtype, False, 2)

    @triton.jit
    def laid_out_like(number: tl.tensor, tile: tl.tensor) -> tl.tensor:
        """The low 32 bits of `number`, in the threads that have the same elements of a loaded tile.

        Triton spreads what follows from no load over the threads in its own way. If that is costly to work
        out again, as a random number is, it then moves each result through shared memory.
        """
        arguments = [number.to(tl.int32), tile.to(tl.float32)]
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", arguments, tl.int32, True, 1)

    @triton.jit
    def same_bytes(a: tl.tensor, b: tl.tensor) -> tl.tensor:
        """Compares int8s where they lie, four to a register, with no instruction to take each out."""
        differences = tl.inline_asm_elementwise(
            "{ .reg .b32 a, b; mov.b32 a, $4; mov.b32 b, $5; "  # 0x28 stands for (a ^ b) & mask
            "lop3.b32 $0, a, b, 0xff, 0x28; lop3.b32 $1, a, b, 0xff00, 0x28; "
            "lop3.b32 $2, a, b, 0xff0000, 0x28; lop3.b32 $3, a, b, 0xff000000, 0x28; }",
            "=r,=r,=r,=r,r,r",
            [a.to(tl.int8), b.to(tl.int8)],
            tl.int32,
            is_pure=True,
            pack=4,
        )
        return differences == 0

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


@device_function
def narrow_with_infinities(value: tl.tensor) -> tl.tensor:
    """To float8_e5m2. The GPU's cast makes an infinity the largest number, whose bits are one less."""
    bits = narrow(value, tl.float8e5).to(tl.uint8, bitcast=True)
    return (bits + (tl.abs(value) == float("inf")).to(tl.uint8)).to(tl.float8e5, bitcast=True)
