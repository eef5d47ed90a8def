"""What follows backward: clipping, and an optimizer's step. Both work in place, in fp32."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shmoo.backend_bench.regions.case import Inputs, Maker, Region

DECAY, LEARNING_RATE = 0.8, 0.01
# Calls repeat on the same gradients, and every one must scale them. torch adds this much to their norm.
MAX_NORM = 1e-6


class _Parameter(NamedTuple):
    """All that clipping reads of one."""

    grad: Tensor


def clipping(*gradients: Tensor) -> Tensor:
    parameters: list[Any] = [_Parameter(gradient) for gradient in gradients]
    return torch.nn.utils.clip_grad_norm_(parameters, MAX_NORM)


def _gpt2_gradients(make: Maker, layers: int, width: int, positions: int, vocabulary: int) -> Inputs:
    norm = [(width,), (width,)]
    linears = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layer = [*norm, *norm, *(shape for matrix in linears for shape in (matrix, matrix[1:]))]
    shapes = [(vocabulary, width), (positions, width), *layer * layers, *norm]
    return tuple(make.constant(*shape, dtype=torch.float32) for shape in shapes)


def adafactor(weight: Tensor, gradient: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Hugging Face's, for one matrix. Returns the update's root mean square."""
    squares = gradient**2 + 1e-30
    rows.mul_(DECAY).add_(squares.mean(dim=-1), alpha=1 - DECAY)
    columns.mul_(DECAY).add_(squares.mean(dim=-2), alpha=1 - DECAY)
    row_factor = (rows / rows.mean(dim=-1, keepdim=True)).rsqrt().unsqueeze(-1)
    update = row_factor * columns.unsqueeze(-2).rsqrt() * gradient
    size: Tensor = update.norm(2) / update.numel() ** 0.5
    weight.add_(-(update / size.clamp(min=1.0) * LEARNING_RATE))
    return size


def _factored(make: Maker, *shape: int) -> Inputs:
    weight, gradient = (make.constant(*shape, spread=spread, dtype=torch.float32) for spread in (0.02, 1))
    return weight, gradient, *(make.gain(length, dtype=torch.float32).detach() for length in shape)


# No gradient can be scaled until all have been read, so clipping reads them twice.
CLIPPING = Region(
    clipping, _gpt2_gradients, (1, 8, 5, 37), {"gpt2": (12, 768, 1024, 50257)}, ("gradients",), extra_passes=1
)
ADAFACTOR = Region(adafactor, _factored, (12, 20), {"t5_large": (4096, 1024)}, ("weight", "rows", "columns"))
