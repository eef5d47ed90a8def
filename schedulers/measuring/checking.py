"""The test of a kernel's result against what was expected."""

import torch
from torch import Tensor

from schedulers.ir.fusion import Fusion
from schedulers.ir.pointwise import POINTWISE

POISON = 111  # for an output that cannot hold NaN
# Shares of a tensor's largest value. An fp32 result is limited by accumulation, a narrower one by rounding.
# Integers and bools must be exact.
TOLERANCES = {
    torch.float64: 1e-10,
    torch.float32: 1e-4,
    torch.float16: 2**-9,
    torch.bfloat16: 2**-6,
    torch.float8_e4m3fn: 2**-3,
    torch.float8_e5m2: 2**-2,
}
# Where maths jumps, as at a comparison or a rounding, fp32 and fp64 put a few elements on different sides.
# So this share of the elements may differ, and what is added up from them by this much.
STRAY_SHARE = 1e-3
STRAY_TOLERANCE = 2**-6


def poison(output: Tensor) -> None:
    """So that what a kernel leaves unwritten shows."""
    output.fill_(torch.nan if output.is_floating_point() else POISON)


def jumps(fusion: Fusion) -> bool:
    return any(
        value.op == "cast" or (value.op in POINTWISE and POINTWISE[value.op].jumps) for value in fusion.values
    )


def comparable(tensor: Tensor) -> Tensor:
    """torch has no arithmetic for float8, and none with a sign for bools and bytes."""
    return tensor.half() if tensor.element_size() == 1 else tensor


def largest(tensor: Tensor) -> float:
    """The largest magnitude; NaN if any element is."""
    in_memory_order = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    low, high = torch.aminmax(comparable(in_memory_order))
    return float(torch.maximum(-low, high))


def mismatch(name: str, result: Tensor, expected: Tensor, scale: float, jumps: bool = False) -> str | None:
    """What is wrong with `result`, if anything. `scale` is the magnitude that errors are measured against."""
    difference = comparable(result.reshape(expected.shape)) - comparable(expected)
    error, share = largest(difference), TOLERANCES.get(result.dtype, 0)
    allowed = scale * (max(share, STRAY_TOLERANCE) if jumps and share else share)
    if error != error:
        return f"{name} holds NaN, or was left unwritten"
    if error <= allowed or (jumps and (difference.abs() > allowed).sum() <= STRAY_SHARE * difference.numel()):
        return None
    return f"{name} differs from the reference by {error:.3g}, and {allowed:.3g} is allowed"
