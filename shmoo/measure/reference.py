"""A fusion worked out in float64, a piece at a time, and the test of a result against that."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from schedulers import Fusion, Value
from schedulers.ir.fusion import is_second_sum
from schedulers.ir.graph import walk
from schedulers.ir.pointwise import POINTWISE
from schedulers.runtime.evaluating import Dims, Evaluator, narrowed
from shmoo.measure.footprint import piece_axis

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


def fill(
    outputs: Mapping[str, Tensor],
    fusion: Fusion,
    axis_sets: Sequence[Dims],
    inputs: Mapping[str, Tensor],
    scalars: Mapping[str, float],
    shape: Sequence[int] | None = None,
) -> None:
    """Writes float64 results into `outputs`, which may be only some of the fusion's."""
    evaluator = Evaluator(fusion, axis_sets, inputs, scalars, torch.float64, shape)
    stored = {name: evaluator.types.stored[value] for name, value in fusion.outputs.items()}
    direct = [name for name in outputs if name not in fusion.summed]
    sums = [value for value in walk(fusion.outputs[name] for name in outputs) if is_second_sum(value)]
    parts: dict[Value, list[Tensor]] = {total: [] for total in sums}
    axis, length = piece_axis(evaluator.shape, axis_sets[0])
    extent = evaluator.shape[axis] if evaluator.shape else 1
    for start in range(0, extent, length):
        piece = {axis: range(start, min(start + length, extent))} if length < extent else {}
        results = evaluator.run([*(fusion.outputs[name] for name in direct), *sums], piece, {})
        for name, result in zip(direct, results, strict=False):
            _store(narrowed(outputs[name], piece), result, stored[name])
        for total, result in zip(sums, results[len(direct) :], strict=True):
            parts[total].append(result)
    totals = {
        total: torch.stack(each).sum(0)
        if axis in axis_sets[total.args[0].detail.axis_set]
        else torch.cat(each, axis)
        for total, each in parts.items()
    }
    for name in outputs.keys() - direct:
        _store(outputs[name], evaluator.run([fusion.outputs[name]], {}, totals)[0], stored[name])


def _store(output: Tensor, result: Tensor, dtype: str) -> None:
    """A float8 output saturates, unless the value has that type already."""
    if output.is_floating_point() and output.element_size() == 1 and str(output.dtype) != f"torch.{dtype}":
        result = result.float().clamp(torch.finfo(output.dtype).min, torch.finfo(output.dtype).max)
    output.copy_(result)


def jumps(fusion: Fusion) -> bool:
    return any(
        value.op == "cast" or (value.op in POINTWISE and POINTWISE[value.op].jumps) for value in fusion.values
    )


def _comparable(tensor: Tensor) -> Tensor:
    """torch has no arithmetic for float8, and none with a sign for bools and bytes."""
    return tensor.half() if tensor.element_size() == 1 else tensor


def largest(tensor: Tensor) -> float:
    """The largest magnitude; NaN if any element is."""
    in_memory_order = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    low, high = torch.aminmax(_comparable(in_memory_order))
    return float(torch.maximum(-low, high))


def mismatch(name: str, result: Tensor, expected: Tensor, scale: float, jumps: bool = False) -> str | None:
    """What is wrong with `result`, if anything. `scale` is the magnitude that errors are measured against."""
    difference = _comparable(result.reshape(expected.shape)) - _comparable(expected)
    error, share = largest(difference), TOLERANCES.get(result.dtype, 0)
    allowed = scale * (max(share, STRAY_TOLERANCE) if jumps and share else share)
    if error != error:
        return f"{name} holds NaN, or was left unwritten"
    if error <= allowed or (jumps and (difference.abs() > allowed).sum() <= STRAY_SHARE * difference.numel()):
        return None
    return f"{name} differs from the float64 reference by {error:.3g}, and {allowed:.3g} is allowed"
