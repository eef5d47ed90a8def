"""How far a result is from its reference."""

from collections.abc import Iterator
from math import hypot

import torch

# The gradient of a layer's experts would take tens of gigabytes in float64.
PIECE_ELEMENTS = 1 << 25


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The norm of the difference over the expected norm; where that is zero, the former alone."""
    pairs = zip(_pieces(found), _pieces(expected), strict=True)
    return hypot(*(float((own - other).norm()) for own, other in pairs)) / (norm(expected) or 1.0)


def norm(tensor: torch.Tensor) -> float:
    return hypot(*(float(piece.norm()) for piece in _pieces(tensor)))


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    return (piece.double() for piece in tensor.detach().flatten().split(PIECE_ELEMENTS))
