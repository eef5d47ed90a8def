"""Refuses the gathers that would need two lengths along one axis, where a plan has only one shape."""

from collections.abc import Iterable, Mapping, Sequence

from schedulers.ir.fusion import Fusion, axis_set
from schedulers.ir.graph import operand_of, walk
from schedulers.ir.value import Value
from schedulers.planning.shape_rewrites import Resolver, Shape, indexed_axes


def check_gathers(
    fusion: Fusion,
    resolver: Resolver,
    spread: Mapping[str, Shape],
    outputs: Mapping[str, Shape],
    sets: Sequence[Sequence[int]],
) -> None:
    """`spread` is from `broadcast_shapes`, `outputs` are those given, and `sets` the second sums' axes."""
    gathers = [value for value in fusion.values if value.op == "gather"]
    indices = set(walk(gather.args[1] for gather in gathers))
    shown = _axes_shown_by_outputs(fusion, outputs, resolver.dims, sets)
    for gather in gathers:
        along = _Axis(gather.detail, resolver)
        lengths = along.source_lengths(gather.args[0])
        place = list(walk([gather.args[1]], through_reductions=False))
        if along.axis in shown or not any(along.axis in along.indexed(value) for value in place):
            continue
        # The index uses `index(axis)`, as in a flip. Some tensor must give that a length, and one that is
        # only another gather's index does not count.
        others = (value for value in fusion.values if value not in indices)
        if along.long_tensors([*place, *others], spread):
            continue
        for name, length in lengths.items():
            if length != resolver.shape[along.axis]:
                raise ValueError(
                    f"nothing gives the length of index({along.axis}), since {name} is only gathered from "
                    "along that axis: put a tensor with the length that you mean among tensors. It can be "
                    "an output that is not reduced along that axis, or an input that is read as it is"
                )


def _axes_shown_by_outputs(
    fusion: Fusion, outputs: Mapping[str, Shape], dims: Sequence[int], sets: Sequence[Sequence[int]]
) -> set[int]:
    """Those whose length an output states. A length of 1 says nothing where it may be a reduction's."""
    shown = set()
    for name, shape in outputs.items():
        collapsed = {*(dims if fusion.stages else ())}
        collapsed.update(*(sets[axis_set(total) - 1] for total in fusion.summed.get(name, ())))
        shown |= {axis for axis, length in enumerate(shape) if length > 1 or axis not in collapsed}
    return shown


class _Axis:
    """The axis of one gather."""

    def __init__(self, axis: int, resolver: Resolver) -> None:
        self._resolver, self._rank = resolver, len(resolver.shape)
        self.axis = axis % self._rank

    def indexed(self, value: Value) -> list[int]:
        return [axis % self._rank for axis in indexed_axes(value)]

    def long_tensors(self, values: Iterable[Value], shapes: Mapping[str, Shape]) -> dict[str, int]:
        """The lengths above 1, of the tensors among `values`."""
        names = (name for name in map(operand_of, values) if name and name in shapes)
        return {name: shapes[name][self.axis] for name in names if shapes[name][self.axis] > 1}

    def source_lengths(self, source: Value) -> dict[str, int]:
        """The lengths of the tensors in `source`. They must agree: the index is checked only against them."""
        moves = {value for value in walk([source], through_reductions=False) if self._moves(value)}
        if not all(map(self._picks_one, moves)):
            raise ValueError(
                f"a value is rolled or gathered along axis {self.axis}, and then gathered from again: "
                "work out the final index, and gather once"
            )
        values = list(walk([source], through_reductions=False, leaves=moves))
        tensors = self.long_tensors(values, self._resolver.shapes)
        lengths = dict(tensors)
        if any(self.axis in self.indexed(value)[1:] for value in values):  # earlier axes step by its length
            lengths["an index over several axes"] = self._resolver.shape[self.axis]
        if len(set(lengths.values())) > 1:
            told = " and ".join(f"{name} has {length}" for name, length in lengths.items())
            raise ValueError(f"what is gathered from needs one length along axis {self.axis}, but {told}")
        return tensors

    def _moves(self, value: Value) -> bool:
        axis = value.detail if value.op == "gather" else value.detail[1] if value.op == "roll" else None
        return axis is not None and axis % self._rank == self.axis

    def _picks_one(self, move: Value) -> bool:
        """Whether it is a gather whose index is the same all along the axis."""
        place = list(walk(move.args[1:], through_reductions=False))
        counts = any(self.axis in self.indexed(value) for value in place)
        return move.op == "gather" and not counts and not self.long_tensors(place, self._resolver.shapes)
