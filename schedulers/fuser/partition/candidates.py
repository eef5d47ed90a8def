"""The regions that could be made around one node, the largest first, each with its cost or its refusal."""

import logging
from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch.fx import Graph, Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of
from schedulers.fuser.inductor_fixes import padded_rows
from schedulers.fuser.lower.replacement import Replacement
from schedulers.fuser.lower.to_fusion import Lowering
from schedulers.fuser.partition import layouts
from schedulers.fuser.partition.costs import Cost, cost_of
from schedulers.fuser.regions.boundary import Boundary, boundary_of
from schedulers.fuser.regions.growth import Limits, Reach, grow
from schedulers.fuser.regions.region import Region
from schedulers.fuser.reporting import origins
from schedulers.fuser.roundings import Mark
from schedulers.fuser.settings import Settings
from schedulers.planning.tensors import TensorSpec
from schedulers.torch_internals import compiling

log = logging.getLogger("schedulers.fuser")

# These read their input by the strides that were traced.
_BY_STRIDES = [getattr(aten.aten, f"as_strided{ending}") for ending in ("", "_", "_copy", "_scatter")]


class Candidate(NamedTuple):
    region: Region
    boundary: Boundary
    replacement: Replacement
    cost: Cost


class Refusal(NamedTuple):
    """Why a region cannot run."""

    reason: str

    @staticmethod
    def of(error: Exception) -> "Refusal":
        """Whatever goes wrong before the graph is changed, Inductor can still compile it."""
        log.debug("no region", exc_info=error)
        return Refusal(f"it cannot be scheduled: {error if isinstance(error, ValueError) else repr(error)}")


class Candidates:
    """Of one graph."""

    def __init__(self, graph: Graph, settings: Settings, turns: bool) -> None:
        """`turns` says that Inductor will make the results of its convolutions channels-last."""
        self._layouts = layouts.beside_channels_last if turns else layouts.as_traced
        self._graph, self._settings = graph, settings
        # A region reads memory at one moment, so it must not reach across a write.
        self._writes = [
            node for node in graph.nodes if compiling.is_effectful(node.target) or node.op == "output"
        ]
        self._start = next(reversed(graph.find_nodes(op="placeholder")), None) or next(iter(graph.nodes))
        self._strides_are_free = not any(op_of(node) in _BY_STRIDES for node in graph.nodes)
        self._trains = compiling.is_training_forward(graph)

    def forget(self, write: Node) -> None:
        """One that a region's kernel has taken over."""
        del self._writes[bisect(self._writes, write) - 1]

    def around(
        self, seed: Node, dims: Sequence[int], reaches: Sequence[Reach]
    ) -> Iterator[Candidate | Refusal]:
        """Each is grown only when it is asked for. One that is the same as an earlier one is skipped."""
        tried = []
        for reach in reaches:
            try:
                region, boundary = self._grown(seed, dims, reach)
                if (kernel := (boundary.computed, boundary.updates)) not in tried:
                    tried.append(kernel)
                    yield self._planned(region, boundary)
            except Exception as error:
                yield Refusal.of(error)

    def _grown(self, seed: Node, dims: Sequence[int], reach: Reach) -> tuple[Region, Boundary]:
        """Without any value that would be rounded in two ways."""
        position, barred = bisect(self._writes, seed), frozenset[Node]()
        after = self._writes[position - 1] if position else self._start
        in_place = reach <= Reach.NO_MOVES and compiling.is_outermost(self._graph)
        while True:
            region = grow(seed, dims, Limits(after, self._writes[position], barred, reach))
            boundary = boundary_of(region, in_place, self._trains)
            if not (twice := set(filter(Mark.ONCE.is_on, boundary.repeated)) - barred):
                break
            barred |= twice
        for node in (*boundary.outputs, *(node for node, _ in boundary.inputs)):
            if Mark.UNROUNDED.is_on(node) and not aten.is_stored(node):
                raise ValueError(
                    "it would round a softmax's input in only one of the forward and the backward"
                )
        if seed not in boundary.computed:
            raise ValueError("nothing uses its result")
        assert all(region.ready < use.first for use in boundary.outputs.values()), "it would be a cycle"
        return region, boundary

    def _planned(self, region: Region, boundary: Boundary) -> Candidate:
        settings, lowering = self._settings, Lowering(region, boundary)
        call = lowering.call(origins.kernel_name(region.seed), settings.cooperative)
        call = replace(call, batch_invariant=settings.batch_invariant)
        if not lowering.inputs:
            raise ValueError("it reads no tensor")
        sources = [node for node, _ in lowering.inputs]
        sizes, pads = list(map(compiling.size_hint, lowering.sizes)), padded_rows.NAME not in settings.exclude
        call = call.following(layouts.as_traced(call, sources)[0]) if self._strides_are_free else call
        inputs, orders = self._layouts(call, sources)
        outputs = [
            TensorSpec(tuple(shape), output.dtype, tuple(output.strides(shape, order, pads)))
            for output, shape, order in zip(call.outputs, call.output_shapes(sizes), orders, strict=True)
        ]
        plan = call.plan(sizes, inputs + outputs, settings.card_for(aten.first_result(region.seed).device))
        return Candidate(
            region, boundary, Replacement.of(lowering, call, plan, orders), cost_of(plan, region, boundary)
        )
