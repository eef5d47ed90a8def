"""A fusion worked out in float64, a piece at a time."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from schedulers import Fusion, Value
from schedulers.ir.fusion import is_second_sum, reducer_of
from schedulers.ir.graph import walk
from schedulers.ir.reducers import SUM
from schedulers.runtime.evaluating import Dims, Evaluator, narrowed
from shmoo.measure.footprint import piece_axis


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
        total: (torch.sum if reducer_of(total) is SUM else torch.amax)(torch.stack(each), 0)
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
