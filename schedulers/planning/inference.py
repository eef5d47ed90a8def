"""The layouts of a fusion's outputs, from those of its inputs; and the checks that need both."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any

from heuristics.problem.axes import checked_dims, dense_strides, memory_order
from heuristics.problem.operand import INDEX, ITEMSIZE
from schedulers.ir.fusion import Fusion, axis_set, summand
from schedulers.ir.graph import operand_of, walk
from schedulers.ir.types import FLOATS, Types
from schedulers.ir.value import SUM_HINT, Value, is_index
from schedulers.planning.gathers import check_gathers
from schedulers.planning.shape_rewrites import Resolver, broadcast_shapes, tensor_behind
from schedulers.planning.subject import Axes, Subject
from schedulers.planning.tensors import Layout, TensorSpec, layout_of

Dims = int | Sequence[int]
SecondDims = Dims | Sequence[Dims] | None


def infer_subject(
    fusion: Fusion, tensors: Mapping[str, Any], dims: Dims, second_dims: SecondDims, extents: Axes = ()
) -> Subject:
    """`tensors` has every input, and any of the outputs. They broadcast to `extents`, if that is given."""
    names = _checked_names(fusion, tensors)
    rank = max(len(layout_of(name, tensor).shape) for name, tensor in tensors.items() if name in names)
    given = {name: layout_of(name, tensor, rank) for name, tensor in tensors.items()}
    reduced, sets = checked_dims(dims, rank), _checked_sets(fusion, second_dims, rank)
    if fusion.stages and rank and not reduced:
        raise ValueError(f"{fusion.name} reduces, so dims must name at least one axis")
    shapes = {name: given[name].shape for name in names}
    spread = broadcast_shapes(fusion, shapes)
    read = Subject(fusion, reduced, tuple(given[name] for name in names))
    shown = _widened(read.shape, (t.shape for name, t in given.items() if name not in names))
    shape = extents or shown
    resolver = Resolver(shapes, shape, reduced)
    dtypes = {name: layout.dtype for name, layout in given.items()}
    resolved = resolver.resolve(fusion, dtypes)
    sizes = {name: prod(spread[name]) for name in names}
    for operand in resolved.inputs:
        if (name := tensor_behind(operand)[0]) in sizes:
            sizes[name] = max(sizes[name], prod(shape[axis] for axis in resolver.axes_of(operand)))
    ranks = {n: (sizes[n], prod(spread[n]), n not in fusion.late, -list(given).index(n)) for n in names}
    main = given[max(names, key=ranks.__getitem__)]
    inputs = tuple(dict.fromkeys([main, *read.layouts]))
    given_outputs = {name: t.shape for name, t in given.items() if name in fusion.outputs}
    if not extents:
        check_gathers(fusion, resolver, spread, given_outputs, sets)
    tiled = resolver.tiled(resolved.values)
    types = Types(fusion, dtypes)

    outputs = []
    for name, value in fusion.outputs.items():
        sums = resolved.summed.get(name, ())
        collapsed = sets[axis_set(sums[0]) - 1] if sums else ()
        widest = _without(shape, collapsed)
        varies = not tiled.isdisjoint(map(summand, sums) if sums else [resolved.outputs[name]])
        own = widest if varies else _without(widest, reduced)
        if name in given:
            is_counter = prod(given[name].shape) == 1 and _is_counter(fusion, name)
            own = given[name].shape if is_counter else own
            outputs.append(_checked_output(given[name], own, widest, is_index(value)))
        else:
            order = memory_order(main.strides) if own == shape else range(rank)
            spec = TensorSpec(own, _usual_type(value, types, inputs), dense_strides(own, order))
            outputs.append(layout_of(name, spec))
    _check_updates(resolved, fusion.inputs, [t.name for t in outputs if t.shape != shape])
    layouts = tuple(dict.fromkeys([*inputs, *outputs]))
    return Subject(fusion, reduced, layouts, sets, () if shape == shown else shape)


def _is_counter(fusion: Fusion, name: str) -> bool:
    """Whether it is updated from itself alone, and nothing else reads it. One thread can then do that."""
    own = {each.op if each.op == "reduce" else operand_of(each) for each in walk([fusion.outputs[name]])}
    others = walk(value for other, value in fusion.outputs.items() if other != name)
    return own - {None} == {name} and name not in map(operand_of, others)


def _checked_names(fusion: Fusion, tensors: Mapping[str, Any]) -> list[str]:
    if obstacle := fusion.obstacle():
        raise ValueError(f"cannot schedule {fusion.name}: {obstacle}")
    names = [name for name in fusion.inputs if not name.startswith(INDEX)]
    if not names:
        raise ValueError(f"{fusion.name} reads no tensor, so nothing gives it a shape")
    if missing := [name for name in names if name not in tensors]:
        raise ValueError(f"{fusion.name} reads {', '.join(missing)}, which tensors lacks")
    if unknown := [name for name in tensors if name not in names and name not in fusion.outputs]:
        hint = ": it is a scalar, which only run takes" if unknown[0] in fusion.scalars else ""
        raise ValueError(f"{fusion.name} has no tensor named {unknown[0]!r}{hint}")
    return names


def _checked_sets(fusion: Fusion, second_dims: Any, rank: int) -> tuple[Axes, ...]:
    if bool(fusion.summed) != (second_dims is not None):
        raise ValueError(f"second_dims gives the axes of sum(axis_set=1): give both or neither. {SUM_HINT}")
    if second_dims is None:
        return ()
    several = isinstance(second_dims, Sequence) and any(isinstance(each, Sequence) for each in second_dims)
    sets = tuple(checked_dims(each, rank) for each in (second_dims if several else [second_dims]))
    if (most := max(map(axis_set, fusion.second_sums))) > len(sets):
        raise ValueError(
            f"{fusion.name} has a sum(axis_set={most}), so second_dims must be a list of {most} tuples"
        )
    return sets


def _widened(shape: Axes, outputs: Iterable[Axes]) -> Axes:
    """An output may be long where no input is, as a one-hot encoding is."""
    for own in outputs:
        if len(own) == len(shape):
            shape = tuple(extent if extent > 1 else other for extent, other in zip(shape, own, strict=True))
    return shape


def _without(shape: Axes, axes: Sequence[int]) -> Axes:
    return tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))


def _usual_type(value: Value, types: Types, inputs: Sequence[Layout]) -> str:
    if value.op == "cast" or not types.counts_as_float(value):
        return types.stored[value]
    return next((layout.dtype for layout in inputs if layout.dtype in ITEMSIZE), "float32")


def _checked_output(given: Layout, shape: Axes, widest: Axes, holds_index: bool) -> Layout:
    """A value that does not vary along `dims` may be spread over them."""
    if given.shape not in (shape, widest):
        raise ValueError(f"the output {given.name} has shape {shape}, not {given.shape}")
    if holds_index and given.dtype in FLOATS:
        raise ValueError(
            f"the output {given.name} cannot be {given.dtype}: an index is int64, unless it is cast"
        )
    reach = 0
    for stride, extent in sorted(zip(given.strides, given.shape, strict=True)):
        if extent > 1 and stride <= reach:
            raise ValueError(
                f"elements of the output {given.name} may share memory: its strides are {given.strides}"
            )
        reach += stride * (extent - 1)
    return given


def _check_updates(fusion: Fusion, inputs: Sequence[str], small: Sequence[str]) -> None:
    """A block must not overwrite what another might still be reading."""
    for read in fusion.inputs:
        name, axes = tensor_behind(read)
        if axes and name in fusion.outputs:
            raise ValueError(f"{name} is gathered from or rolled, so it cannot be updated in place")
    shared = [value for name, value in fusion.outputs.items() if name not in small or name in fusion.summed]
    read_by_all = set(map(operand_of, walk([*shared, *(node for stage in fusion.stages for node in stage)])))
    for name in small:
        if name in inputs and name in read_by_all:
            raise ValueError(
                f"{name} is updated in place by one block, "
                "so no reduction, second sum or full-size output can read it"
            )
