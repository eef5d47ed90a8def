"""Batch norm in float64, a piece at a time, and the test of a result against it."""

from collections.abc import Mapping

import torch

from shmoo.measure.footprint import PIECE_ELEMENTS

MOMENTUM = 0.1
EPS = 1e-5
# Shares of a tensor's largest value. An fp32 result is limited by accumulation, a 16-bit one by rounding.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2**-9, torch.bfloat16: 2**-6}


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """A channels-last tensor as [N·H·W, C]."""
    return tensor.permute(0, 2, 3, 1).view(-1, tensor.shape[1])


def pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.split(as_rows(tensor), max(1, PIECE_ELEMENTS // tensor.shape[1]))


def _total(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(parts).sum(0)


def moments(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and the biased variance."""
    count = x.numel() // x.shape[1]
    mean = _total([piece.double().sum(0) for piece in pieces(x)]) / count
    return mean, _total([(piece - mean).square_().sum(0) for piece in pieces(x)]) / count


def forward(x: torch.Tensor, vectors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    count = x.numel() // x.shape[1]
    mean, var = moments(x)
    rstd, y = (var + EPS).rsqrt(), torch.empty_like(x)
    for piece, out in zip(pieces(x), pieces(y), strict=True):
        out.copy_((piece - mean).mul_(rstd * vectors["weight"]).add_(vectors["bias"]))
    return {
        "y": y,
        "mean": mean,
        "rstd": rstd,
        "running_mean": vectors["running_mean"].double().lerp(mean, MOMENTUM),
        "running_var": vectors["running_var"].double().lerp(var * count / (count - 1), MOMENTUM),
    }


def backward(
    x: torch.Tensor, dy: torch.Tensor, vectors: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    count = x.numel() // x.shape[1]
    mean, rstd, weight = (vectors[name].double() for name in ("mean", "rstd", "weight"))
    pairs = list(zip(pieces(x), pieces(dy), strict=True))
    dbias = _total([g.double().sum(0) for _, g in pairs])
    dweight = _total([(piece - mean).mul_(g).sum(0) for piece, g in pairs]) * rstd
    dx = torch.empty_like(x)
    for (piece, g), out in zip(pairs, pieces(dx), strict=True):
        out.copy_(
            (piece - mean).mul_(-rstd * dweight / count).add_(g).sub_(dbias / count).mul_(rstd * weight)
        )
    return {"dx": dx, "dweight": dweight, "dbias": dbias}


def largest(tensor: torch.Tensor) -> float:
    """The largest magnitude; NaN if any element is."""
    low, high = torch.aminmax(as_rows(tensor) if tensor.dim() == 4 else tensor)
    return float(torch.maximum(-low, high))


def mismatch(name: str, result: torch.Tensor, expected: torch.Tensor, scale: float) -> str | None:
    """What is wrong with `result`, if anything. `scale` is the largest magnitude in `expected`."""
    error = largest(result.view(expected.shape) - expected)
    # With two rows dx cancels to nearly nothing, while its terms are near 1.
    allowed = TOLERANCES[result.dtype] * max(scale, 1.0)
    if error <= allowed:
        return None
    if error != error:
        return f"{name} holds NaN, or was left unwritten"
    return f"{name} differs from the float64 reference by {error:.3g}, and {allowed:.3g} is allowed"
