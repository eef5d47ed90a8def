"""Second sums in two steps: blocks leave partial sums, and a small reduction, the tail, adds those up."""

from dataclasses import replace
from math import prod
from typing import NamedTuple

from heuristics import Operand, Problem, ReductionParams
from heuristics.arithmetic import cdiv, ceil_pow2, clamp
from heuristics.device import LINE_BYTES, WARP_SIZE
from heuristics.model.geometry import Geometry
from heuristics.problem.axes import dense_strides
from heuristics.problem.body import Body
from heuristics.problem.operand import ANY_ITEMSIZE
from schedulers.ir.fusion import Fusion, reducer_of, summand
from schedulers.ir.graph import substituted
from schedulers.ir.types import Types
from schedulers.ir.value import Value, reduce, tensor

# A tail inside the main kernel has one block, which keeps this many loads of each partial in flight.
MOST_TAIL_LOADS = 8


class Buffer(NamedTuple):
    name: str
    dtype: str
    elements: int

    @property
    def padded_bytes(self) -> int:
        """Whole cache lines, so that the next buffer is aligned."""
        return cdiv(self.elements * ANY_ITEMSIZE[self.dtype], LINE_BYTES) * LINE_BYTES


class Split(NamedTuple):
    main: Fusion
    """In place of the summed outputs, it has one for each buffer: a second sum, or a value a result."""
    partials: list[Buffer]
    tails: list[tuple[Fusion, Problem]]


def split_off_tails(fusion: Fusion, types: Types, geometry: Geometry) -> Split:
    """Outputs that lie alike share a tail."""
    outputs = {name: value for name, value in fusion.outputs.items() if name not in fusion.summed}
    alike: dict[object, list[Operand]] = {}
    for operand in (*geometry.problem.summed, *geometry.whole.result_sums):
        alike.setdefault((operand.early, *map(bool, operand.strides)), []).append(operand)
    partials, tails = list[Buffer](), list[tuple[Fusion, Problem]]()
    for operands in alike.values():
        problem = geometry.whole if operands[0].early else geometry.problem
        parts, axes = _partial_axes(operands[0], geometry)
        shape = [parts, *(problem.extents[axis] for axis in axes)]
        sums, inputs = dict[Value, Value](), []
        for total in dict.fromkeys(total for o in operands for total in fusion.summed[o.name]):
            name = f"partial{len(partials)}"
            while name in (*fusion.inputs, *fusion.outputs, *fusion.scalars):
                name += "_"
            partials.append(Buffer(name, types.held(total), prod(shape)))
            inputs.append(Operand(name, types.held(total), dense_strides(shape, range(len(shape)))))
            outputs[name] = summand(total) if operands[0].early else total
            sums[total] = reduce(reducer_of(total), tensor(name))[0]
        results = [
            replace(o, strides=(0, *(o.strides[axis] for axis in axes)), summed=False, early=False)
            for o in operands
        ]
        name = f"{fusion.name}_sums{len(tails) or ''}"
        tail = Fusion(name, **substituted({o.name: fusion.outputs[o.name] for o in operands}, sums))
        dims = [axis for axis, stride in enumerate(results[0].strides) if not stride]
        body = Body(state_itemsize=max(ANY_ITEMSIZE[operand.dtype] for operand in inputs))
        tails.append(
            (tail, Problem.fused(shape, dims, inputs + results, tail.accumulators, op=name, body=body))
        )
    return Split(Fusion(fusion.name, **outputs) if tails else fusion, partials, tails)


def _partial_axes(output: Operand, geometry: Geometry) -> tuple[int, list[int]]:
    """Partial sums lie as [part, *axes]. Returns the number of parts, and those axes of the problem."""
    problem = geometry.whole if output.early else geometry.problem
    kept = [axis for axis, reduced in enumerate(problem.reduced) if not reduced]
    if output.early:
        return 1, kept
    if not problem.sums_across:
        return geometry.blocks // geometry.groups, kept  # one for each split
    reduced = [axis for axis in range(len(problem.reduced)) if axis not in kept]
    return geometry.groups // geometry.period, [*problem.unsummed_axes, *reduced]


def one_block_params(problem: Problem, num_warps: int) -> ReductionParams:
    """For a tail that the main kernel's last block runs: few, wide tiles, since each is a trip to L2."""
    vector = problem.max_vectorize_factor()
    elements = num_warps * WARP_SIZE * vector
    along = problem.reduce_size if problem.fastest_dim else problem.keep_size
    width = clamp(ceil_pow2(along), vector, elements)
    steps = cdiv(problem.reduce_size, width if problem.fastest_dim else elements // width)
    return ReductionParams(
        fastest_dim=problem.fastest_dim,
        vectorize_factor=vector,
        tile_width=width,
        num_warps=num_warps,
        reentrant=True,
        unroll_factor=min(ceil_pow2(steps), cdiv(MOST_TAIL_LOADS, problem.state_size)),
    )
