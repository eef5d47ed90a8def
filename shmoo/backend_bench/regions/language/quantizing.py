"""Casts to fp8, with a scale for each row, column, block or tile. They have no backward."""

import torch
from torch import Tensor

from shmoo.backend_bench.regions.case import Inputs, Maker, Region
from shmoo.backend_bench.regions.definitions import FP8_MAX, add_rms_norm, frozen_residual_stream

BLOCK, MX_BLOCK = 128, 32
# fp32's layout, and the largest power of two in fp8.
MANTISSA_BITS, EXPONENT_BIAS, NAN_EXPONENT, FP8_TOP_EXPONENT = 23, 127, 255, 8


def _saturated(x: Tensor) -> Tensor:
    return x.clamp(min=-FP8_MAX, max=FP8_MAX).to(torch.float8_e4m3fn)


def _quantized(x: Tensor, dim: int | tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """torchao divides in float64, so that eager and compiled code get the same scale."""
    largest = torch.amax(torch.abs(x), dim=dim, keepdim=True).to(torch.float64)
    scale = (FP8_MAX / torch.clamp(largest, min=1e-12)).to(torch.float32)
    return _saturated(x.to(torch.float32) * scale), scale


def fp8_rows_columns(x: Tensor) -> tuple[Tensor, ...]:
    """Training needs both: rows for the forward product, and columns, transposed, for the weight gradient."""
    by_columns, column_scales = _quantized(x, 0)
    return *_quantized(x, -1), by_columns.t().contiguous(), column_scales


def fp8_blocks(x: Tensor) -> tuple[Tensor, Tensor]:
    """DeepSeek-V3's activations."""
    data, scales = _quantized(x.reshape(*x.shape[:-1], -1, BLOCK), -1)
    return data.view(x.shape), scales.squeeze(-1)


def fp8_tiles(weight: Tensor) -> tuple[Tensor, Tensor]:
    """DeepSeek-V3's weights."""
    data, scales = _quantized(weight.view(-1, BLOCK, weight.shape[1] // BLOCK, BLOCK), (1, 3))
    return data.view(weight.shape), scales.squeeze((1, 3))


def mx_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """A block's scale is a power of two, taken from the bits of its largest element."""
    blocks = x.reshape(*x.shape[:-1], -1, MX_BLOCK)
    largest = torch.amax(torch.abs(blocks), -1).unsqueeze(-1).to(torch.float32)
    exponent = ((largest.view(torch.int32) >> MANTISSA_BITS) & NAN_EXPONENT) - EXPONENT_BIAS
    exponent = torch.clamp(exponent - FP8_TOP_EXPONENT, min=-EXPONENT_BIAS, max=EXPONENT_BIAS + 1)
    biased = torch.where(torch.isnan(largest), NAN_EXPONENT, (exponent + EXPONENT_BIAS).to(torch.uint8))
    scale = torch.bitwise_left_shift(biased.to(torch.int32), MANTISSA_BITS).view(torch.float32)
    scale = torch.clamp(scale, min=torch.finfo(torch.float32).tiny)
    return _saturated(blocks.to(torch.float32) / scale).view(x.shape), biased.squeeze(-1)


def add_rms_norm_fp8_blocks(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    y, residual = add_rms_norm(x, residual, weight)
    return *fp8_blocks(y), residual


def _matrix(make: Maker, *shape: int) -> Inputs:
    return (make.constant(*shape),)


QUANTIZING = {
    "fp8_rows_columns": Region(fp8_rows_columns, _matrix, (24, 32), {"llama_8b": (16384, 4096)}),
    "fp8_blocks": Region(fp8_blocks, _matrix, (3, 256), {"deepseek_v3": (8192, 7168)}),
    "fp8_tiles": Region(fp8_tiles, _matrix, (256, 256), {"deepseek_v3": (18432, 7168)}),
    "mx_fp8": Region(mx_fp8, _matrix, (3, 64), {"llama_8b": (16384, 4096)}),
    "add_rms_norm_fp8_blocks": Region(
        add_rms_norm_fp8_blocks, frozen_residual_stream, (2, 3, 256), {"qwen3_8b": (2, 4096, 4096)}
    ),
}
