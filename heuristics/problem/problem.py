"""The question: a fused reduction as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from math import gcd, prod
from typing import NamedTuple

from heuristics.arithmetic import floor_pow2
from heuristics.caching import cached_property
from heuristics.device import MAX_ACCESS_BYTES
from heuristics.params import varied
from heuristics.problem.axes import Axis, canonical, checked_dims, checked_shape, layout_strides
from heuristics.problem.body import Body
from heuristics.problem.named_ops import WELFORD_STATE, describe, has_wide_state
from heuristics.problem.operand import Operand

# The elements that kernels can move through shared memory.
COPIED_ITEMSIZES = (2, 4)


class Slab(NamedTuple):
    """For a second sum that keeps some kept axes: a stretch of results that no tile may cross."""

    length: int
    apart: bool
    """Whether each of its results has sums of its own. Otherwise they all add to the same."""


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Axes sorted by stride, outermost first, with neighbours merged. Build one with `of` or `fused`."""

    extents: tuple[int, ...]
    reduced: tuple[bool, ...]
    operands: tuple[Operand, ...]
    accumulators: tuple[int, ...]
    """Values of running state in each link of a chain of reductions: 1 for a sum, 3 for a variance."""
    op: str = field(default="fusion", compare=False)
    group_size: int = 1
    """Only in a `grouped_view`: this many neighbouring results merge into one."""
    peeled: bool = False
    """Only in a `peeled_view`: each row's aligned middle is read apart from its two ends."""
    body: Body = Body()  # noqa: RUF009

    @classmethod
    def of(
        cls,
        op: str,
        shape: Sequence[int],
        dtype: str,
        *,
        dims: int | Sequence[int] | None = None,
        layout: str | None = None,
        strides: Sequence[int] | None = None,
        alignment: int = MAX_ACCESS_BYTES,
        groups: int | None = None,
    ) -> "Problem":
        """A named op on an input with this shape, type, layout (or strides) and alignment in bytes."""
        shape = checked_shape(shape)
        if strides is None:
            strides = layout_strides(shape, layout or "contiguous")
        elif layout is not None:
            raise ValueError("give layout or strides, not both")
        x = Operand("x", str(dtype).removeprefix("torch."), tuple(strides), alignment)
        _check_rank(x, shape)
        body = Body(state_itemsize=8) if has_wide_state(op, x.dtype) else None
        return cls.fused(*describe(op, shape, x, dims, groups), op=op, body=body)

    @classmethod
    def fused(
        cls,
        shape: Sequence[int],
        dims: Sequence[int],
        operands: Sequence[Operand],
        accumulators: Sequence[int] = (1,),
        *,
        op: str = "fusion",
        body: Body | None = None,
    ) -> "Problem":
        """Any fusion that reduces `dims` of `shape`. The first operand is its main input.

        With no `body`, it is taken for a plain normalization, and three values of state for a variance.
        """
        shape = checked_shape(shape)
        dims = checked_dims(dims, len(shape))
        if not operands or not operands[0].is_read:
            raise ValueError("the first operand must be an input")
        if any(type(count) is not int or count < 1 for count in accumulators):
            raise ValueError(f"accumulators must be positive counts, not {accumulators!r}")
        for operand in operands:
            _check_rank(operand, shape)
        given = [Axis(n, i in dims, tuple(o.strides[i] for o in operands)) for i, n in enumerate(shape)]
        axes = _in_slabs(_crosswise(canonical(given, len(operands)), operands), operands)
        extents, reduced, strides = zip(*axes, strict=True)
        merged = (replace(o, strides=s) for o, s in zip(operands, zip(*strides, strict=True), strict=True))
        return cls(
            extents=extents,
            reduced=reduced,
            operands=tuple(merged),
            accumulators=tuple(accumulators),
            op=op,
            body=body or Body(variance=max(accumulators, default=1) >= WELFORD_STATE),
        )

    @property
    def fastest_dim(self) -> bool:
        """Whether the innermost axis is reduced."""
        return self.reduced[-1]

    @cached_property
    def reduce_size(self) -> int:
        """Elements that go into one result."""
        return prod(compress(self.extents, self.reduced))

    @cached_property
    def keep_size(self) -> int:
        """Results of each reduction."""
        return self.elements // self.reduce_size

    @property
    def elements(self) -> int:
        """Those that go into all results together."""
        return prod(self.extents)

    @cached_property
    def state_size(self) -> int:
        """The most values of running state at any one time."""
        return max(self.accumulators, default=1)

    @cached_property
    def summed(self) -> tuple[Operand, ...]:
        """The second sums that add up every element, and so take registers in the last pass."""
        return tuple([o for o in self.operands if o.summed and not o.early])

    @cached_property
    def result_sums(self) -> tuple[Operand, ...]:
        """The second sums that add up one value for each result, as the mean of a loss does."""
        return tuple([o for o in self.operands if o.summed and o.early])

    @cached_property
    def tiled(self) -> tuple[Operand, ...]:
        """The operands that vary along a reduced axis, summed ones aside. The rest have a value a result."""
        return tuple([o for o in self.operands if not o.summed and any(compress(o.strides, self.reduced))])

    @cached_property
    def full_size(self) -> tuple[Operand, ...]:
        """The main input, and every tensor that is broadcast along no axis."""
        main, *others = self.operands
        long = [extent > 1 for extent in self.extents]
        return (main, *[o for o in others if all(compress(o.strides, long)) and not (o.virtual or o.summed)])

    @cached_property
    def broadcast_inputs(self) -> tuple[Operand, ...]:
        """The tiled inputs that are not full-size, such as a layer norm's weight."""
        return tuple([o for o in self.tiled if o.is_read and o not in self.full_size])

    @cached_property
    def passes(self) -> int:
        """Times that the data is used: once for each chained reduction, and once for an epilogue."""
        epilogue = any(o.output and not o.early for o in (*self.tiled, *self.summed))
        return max(1, len(self.accumulators) + epilogue)

    @cached_property
    def itemsize(self) -> int:
        """Bytes in an element of the widest full-size operand."""
        return max(o.itemsize for o in self.full_size)

    @cached_property
    def accumulator_itemsize(self) -> int:
        """All state shares one workspace, so an index or an integer sum of 64 bits widens the rest too."""
        wide = [o.itemsize for o in self.operands if o.is_index or o.dtype == "float64"]
        return max([4, self.body.state_itemsize, *wide])

    @property
    def accumulator_dtype(self) -> str:
        return f"float{8 * self.accumulator_itemsize}"

    @cached_property
    def _loaded(self) -> tuple[Operand, ...]:
        return tuple(o for o in self.tiled if o.is_read and not o.late)

    @cached_property
    def large_inputs(self) -> tuple[Operand, ...]:
        """The full-size inputs, late ones aside: what is worth keeping in shared memory."""
        return tuple(o for o in self._loaded if o in self.full_size and not (o.table or o.virtual))

    @cached_property
    def loaded_itemsizes(self) -> tuple[int, ...]:
        """Bytes that each input, late ones aside, adds to an element of a tile."""
        return tuple(o.itemsize for o in self._loaded for _ in range(o.loads)) or (self.itemsize,)

    @property
    def has_several_inputs(self) -> bool:
        """Whether each element takes more than one load, those of late inputs aside."""
        return len(self.loaded_itemsizes) > 1

    @cached_property
    def kept_itemsizes(self) -> tuple[int, ...]:
        """Bytes of each value that a block holds of an element, from one pass to the next."""
        return self.body.kept_itemsizes or self.loaded_itemsizes

    @cached_property
    def transposed(self) -> tuple[Operand, ...]:
        """Full-size operands whose neighbours in memory are not the main input's. They set no vector."""
        if self.operands[0].strides[-1] != 1:
            return ()
        return tuple([o for o in self.full_size if o.strides[-1] > 1])

    @cached_property
    def turned_inputs(self) -> tuple[Operand, ...]:
        """The inputs that are `transposed`, and broadcast ones that lie like those."""
        if self.operands[0].strides[-1] != 1:
            return ()
        return tuple([o for o in self.tiled if o.strides[-1] > 1 and o.is_read])

    @cached_property
    def input_bytes(self) -> int:
        """What a pass reads from DRAM, late inputs aside."""
        each = sum(o.element_bytes for o in self._loaded if o in self.full_size) or self.itemsize
        return round(self.elements * max(1, each))

    @cached_property
    def moved_bytes(self) -> int:
        """Every operand, each time that it is read or written."""
        return sum(
            round((o.is_read + o.output) * o.element_bytes * prod(compress(self.extents, o.strides)))
            for o in self.operands
        )

    @cached_property
    def foldable(self) -> bool:
        """Whether this is [reduce, keep] with no gaps, so that several rows can be read as one."""
        dense = (self.keep_size, 1)
        return (
            self.reduced == (True, False)
            and self.group_size == 1
            and not self.summed
            and self.operands[0] in self.tiled
            and all(o.strides == dense and not o.table for o in self.tiled)
        )

    @cached_property
    def sums_across(self) -> bool:
        """Whether a second sum keeps every reduced axis, as a layer norm's weight gradient does."""
        long = [reduced and extent > 1 for extent, reduced in zip(self.extents, self.reduced, strict=True)]
        return self.group_size == 1 and any(all(compress(o.strides, long)) for o in self.summed)

    @cached_property
    def unsummed_axes(self) -> tuple[int, ...]:
        """The kept axes that some sum across results keeps too, as a per-sample scale keeps the batch."""
        kept = [axis for axis, reduced in enumerate(self.reduced) if not reduced and self.sums_across]
        return tuple([axis for axis in kept if any(o.strides[axis] for o in self.summed)])

    @cached_property
    def slab(self) -> Slab | None:
        if not self.unsummed_axes:
            return None
        unsummed = prod(self.extents[axis] for axis in self.unsummed_axes)
        apart = all(self.reduced[self.unsummed_axes[-1] + 1 :])
        return Slab(unsummed if apart else self.keep_size // unsummed, apart)

    @property
    def is_elementwise(self) -> bool:
        """Whether nothing at all is reduced."""
        return not self.accumulators and not self.summed

    @cached_property
    def can_peel(self) -> bool:
        """Whether rows are contiguous, and have their aligned middle at one place in most large operands."""
        one_run = self.fastest_dim and sum(self.reduced) == 1 and self.operands[0].strides[-1] == 1
        contiguous = all(o.strides[-1] == 1 and not o.table for o in self.full_size)
        most = 2 * sum(map(self.is_peeled_alike, self.full_size)) > len(self.full_size)
        wide = self.peeled_view.max_vectorize_factor() > 1
        return one_run and contiguous and most and wide and not self.summed

    def is_peeled_alike(self, operand: Operand) -> bool:
        """Whether its rows are as far from alignment as the first operand's. Padding may set them apart."""
        vector, main = self.peeled_view.max_vectorize_factor(), self.operands[0].strides
        gaps = (own - first for own, first in zip(operand.strides, main, strict=True))
        return operand in self.full_size and not any(gap % vector for gap in gaps)

    @cached_property
    def peeled_view(self) -> "Problem":
        return replace(self, peeled=True)

    @cached_property
    def can_realign(self) -> bool:
        """Whether one pass only reads contiguous rows, of 16 or of 32 bits, and at least a vector long."""
        full, widest = self.full_size, self.realigned_view.max_vectorize_factor()
        is_plain = all(o.strides[-1] == 1 and not (o.table or o.output or o.in_place) for o in full)
        one_run = self.fastest_dim and sum(self.reduced) == self.passes == 1 and not self.summed
        return (
            one_run and is_plain and widest > 2 and {o.itemsize * widest for o in full} == {MAX_ACCESS_BYTES}
        )

    @cached_property
    def realigned_view(self) -> "Problem":
        aligned = (
            replace(o, alignment=MAX_ACCESS_BYTES) if o in self.full_size else o for o in self.operands
        )
        return replace(self, peeled=True, operands=tuple(aligned))

    @cached_property
    def in_runs(self) -> tuple[Operand, ...]:
        """The tensors that can be `staged`: aligned ones of 16 or 32 bits, whose rows leave no gaps."""
        if not self.fastest_dim or self.reduced != tuple(sorted(self.reduced)):
            return ()
        dense = {axis: prod(self.extents[axis + 1 :]) for axis, n in enumerate(self.extents) if n > 1}
        copied = (o for o in self.full_size if o.itemsize in COPIED_ITEMSIZES and o in self.tiled)
        aligned = (o for o in copied if o.alignment == MAX_ACCESS_BYTES and not o.table)
        return tuple(o for o in aligned if all(o.strides[axis] == dense[axis] for axis in dense))

    @cached_property
    def group_axes(self) -> tuple[int, ...]:
        """The reduced axes that a `grouped` schedule lays along a tile's results, and merges afterwards."""
        return _group_axes(self)

    @cached_property
    def needs_groups(self) -> bool:
        return bool(_required_axes(self))

    @cached_property
    def grouped_view(self) -> "Problem":
        return _grouped_view(self)

    @cached_property
    def register_demands(self) -> dict[tuple[int, int], tuple[int, int]]:
        """Where `resources.register_demand` remembers its answers, for which a pick asks again and again."""
        return {}

    @cached_property
    def _run_start(self) -> int:
        """From this axis on, each full-size operand is one run: only broadcast ones tell the axes apart."""
        axis = len(self.extents) - 1
        while self.reduced[axis - 1] == self.reduced[axis] and all(
            o.strides[axis - 1] == o.strides[axis] * self.extents[axis]
            for o in self.full_size
            if o not in self.transposed
        ):
            axis -= 1
        return axis

    @cached_property
    def run_length(self) -> int:
        return prod(self.extents[self._run_start :])

    def tiled_length(self, vector: int) -> int:
        """The positions of a reduction that tiles must cover. A peeled row's middle is whole vectors."""
        return max(1, self.reduce_size // vector * vector) if self.peeled else self.reduce_size

    def max_vectorize_factor(self, row_fold: int = 1) -> int:
        """The most elements in one access that every full-size operand allows."""
        return self._widest_vector(row_fold) if row_fold > 1 and self.foldable else self._unfolded_vector

    @cached_property
    def _unfolded_vector(self) -> int:
        return self._widest_vector(1)

    def _widest_vector(self, row_fold: int) -> int:
        folded, start = row_fold > 1, self._run_start
        # After folding, a vector may cross from one row into the next, but not past the tensor's end.
        contiguous = self.run_length * gcd(row_fold, self.reduce_size)
        # Each element of a vector has state of its own, so even bytes come at most eight at a time.
        factor = MAX_ACCESS_BYTES // max(2, self.itemsize)
        if self.peeled:
            factor = min(factor, floor_pow2(self.reduce_size))
            return gcd(factor, *(o.alignment // o.itemsize for o in self.full_size))
        factor = gcd(factor, contiguous, self.slab.length if self.slab and not self.fastest_dim else 0)
        for operand in self.full_size:
            if operand in self.transposed:
                continue
            outer, inner = () if folded else operand.strides[:start], operand.strides[-1]
            if inner > 1:
                return 1
            if inner == 1:
                factor = gcd(factor, operand.alignment // operand.itemsize, *outer)
        return factor

    def __str__(self) -> str:
        axes = zip(self.extents, self.reduced, strict=True)
        shape = ", ".join(f"{'reduce' if reduced else 'keep'} {extent}" for extent, reduced in axes)
        return f"{self.op} {self.operands[0].dtype} [{shape}]"


def _check_rank(operand: Operand, shape: Sequence[int]) -> None:
    if len(operand.strides) != len(shape):
        raise ValueError(f"{operand.name} has strides {operand.strides}, but the shape is {tuple(shape)}")


def _crosswise(axes: list[Axis], operands: Sequence[Operand]) -> list[Axis]:
    """A tile's rows follow the last kept axis. So one along which a large tensor is contiguous goes last."""
    kept = [axis for axis in axes if not axis.reduced]
    large = [n for n, o in enumerate(operands) if not o.virtual and all(axis.strides[n] for axis in axes)]
    order = iter(sorted(kept, key=lambda axis: any(axis.strides[n] == 1 for n in large)))
    return [axis if axis.reduced else next(order) for axis in axes] if axes[-1].reduced else axes


def _in_slabs(axes: list[Axis], operands: Sequence[Operand]) -> list[Axis]:
    """For sums across results, sorts the kept axes into those that a sum keeps and those that all add up.

    The innermost stays innermost, so a tile reads the same memory.
    """
    summed = [n for n, operand in enumerate(operands) if operand.summed and not operand.early]
    if not any(all(axis.strides[n] for axis in axes if axis.reduced and axis.extent > 1) for n in summed):
        return axes
    kept = [axis for axis in axes if not axis.reduced]
    unsummed = [any(axis.strides[n] for n in summed) for axis in kept]
    order = iter(sorted(range(len(kept)), key=lambda n: unsummed[n] == unsummed[-1]))
    return [axis if axis.reduced else kept[next(order)] for axis in axes]


def _required_axes(problem: Problem) -> tuple[int, ...]:
    """The reduced axes that a summed output keeps, as a group norm's weight gradient keeps its channels."""
    if not problem.summed or problem.sums_across:
        return ()
    reduced = compress(range(len(problem.extents)), problem.reduced)
    return tuple([axis for axis in reduced if any(o.strides[axis] for o in problem.summed)])


def _group_axes(problem: Problem) -> tuple[int, ...]:
    """Those that are required; else the innermost run, if a kept axis parts it from other reduced ones."""
    plain = bool(problem.accumulators) and problem.passes == 1
    if plain or problem.sums_across or problem.group_size > 1:
        return ()
    rank = len(problem.extents)
    first = rank - problem.reduced[::-1].index(False)
    apart = any(problem.reduced[axis] and problem.extents[axis] > 1 for axis in range(first))
    run = tuple(range(first, rank))
    return _required_axes(problem) or (run if apart else _parting_axes(problem, run))


def _parting_axes(problem: Problem, run: tuple[int, ...]) -> tuple[int, ...]:
    """Where two orders are both contiguous within `run`, the shorter of its parts that each lie in one."""
    cut = next((n + 1 for o in problem.transposed for n, axis in enumerate(run) if o.strides[axis] == 1), 0)
    parts = (run[cut:], run[:cut]) if cut else ((),)
    return min(parts, key=lambda axes: prod(problem.extents[axis] for axis in axes))


def _grouped_view(problem: Problem) -> Problem:
    """The same tensors, with the group's axes as the last kept ones."""
    axes, grouped = range(len(problem.extents)), problem.group_axes
    if not grouped:
        return problem
    columns = [*(axis for axis in axes if not problem.reduced[axis] and problem.extents[axis] > 1), *grouped]
    # None stands for an axis of extent 1, where no reduced one is left.
    rows: list[int | None] = [axis for axis in axes if problem.reduced[axis] and axis not in grouped]
    order = [*columns, *rows] if axes[-1] in rows else [*(rows or [None]), *columns]

    def ordered(values: Sequence[int], filler: int) -> tuple[int, ...]:
        return tuple([filler if axis is None else values[axis] for axis in order])

    return replace(
        problem,
        extents=ordered(problem.extents, 1),
        reduced=tuple(axis not in columns for axis in order),
        operands=tuple(varied(o, {"strides": ordered(o.strides, 0)}) for o in problem.operands),
        group_size=prod(problem.extents[axis] for axis in grouped),
    )
