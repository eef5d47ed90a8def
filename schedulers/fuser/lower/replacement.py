"""The edit that puts one op in a region's place: as plain data, and then made."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from schedulers.fuser import aten, roundings
from schedulers.fuser.lower import region_op
from schedulers.fuser.lower.call import Call
from schedulers.fuser.lower.to_fusion import Lowering
from schedulers.fuser.regions.domain import Extent
from schedulers.fuser.reporting import origins
from schedulers.fuser.settings import Settings
from schedulers.planning.plans import Plan
from schedulers.torch_internals import compiling


@dataclass(frozen=True)
class Replacement:
    """Nodes are given by name, so that it applies to any copy of the graph."""

    call: Call
    plan: Plan
    orders: Sequence[Sequence[int]]
    """As for `region_op.Taken`."""
    sizes: tuple[Extent, ...]
    seed: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    copies: tuple[str, ...]
    """Those by which the graph updates an input. The kernel does that now."""
    members: tuple[str, ...]
    remaining: tuple[str, ...]
    ready: str
    """The op comes after this node."""
    latest: str
    """It comes just before this node, if that is late enough."""

    @staticmethod
    def of(lowering: Lowering, call: Call, plan: Plan, orders: Sequence[Sequence[int]]) -> "Replacement":
        region, boundary = lowering.region, lowering.boundary
        return Replacement(
            call,
            plan,
            orders,
            tuple(lowering.sizes),
            seed=region.seed.name,
            inputs=_names(node for node, _ in lowering.inputs),
            outputs=_names(node for node in boundary.outputs if node not in boundary.updates),
            copies=_names(boundary.updates.values()),
            members=_names(region.members),
            remaining=_names(boundary.remaining),
            ready=region.ready.name,
            latest=min(region.seed, *(use.first for use in boundary.outputs.values())).name,
        )


def _names(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(node.name for node in nodes)


class Editor:
    """Makes replacements in one graph. Each may name the nodes that earlier ones added."""

    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.graph, self._settings = graph, settings
        self.nodes: dict[str, Node] = {node.name: node for node in graph.nodes}
        self.sizes = compiling.SizeNodes(graph)
        self._count = len(region_op.regions_in(graph))

    def make(self, edit: Replacement) -> Node:
        """Returns the op's node."""
        graph, call, named = self.graph, edit.call, self.nodes.__getitem__
        ready, latest, name = named(edit.ready), named(edit.latest), f"schedulers_region_{self._count}"
        self._count += 1
        anchor = latest if ready < latest else ready.next
        while anchor is not latest and aten.is_view(anchor):  # it may be an input, or behind one
            anchor = anchor.next
        with graph.inserting_before(anchor):
            inputs = [self._brought_before(anchor, named(each)) for each in edit.inputs]
            roundings.round_behind(inputs)
            read = [node for number, node in enumerate(inputs) if number not in call.updated]
            sizes = [self.sizes.builder(size)() for size in edit.sizes]
            op = region_op.UPDATING_REGION if call.updated else region_op.REGION
            fused = self._add(name, op, (call.text, read, [inputs[n] for n in call.updated], sizes))
            assert all(node < fused for node in inputs), "the op comes before one of its inputs"
            fused.meta = origins.inherited(named(edit.seed)) | {"val": compiling.fake_result(fused)}
            region_op.describe(fused, region_op.Taken(call, edit.plan, edit.orders, self._settings))
            for number, old in enumerate(map(named, edit.outputs)):
                last = self._add(f"{name}_y{number}", operator.getitem, (fused, number))
                last.meta = origins.inherited(old) | {"val": fused.meta["val"][number]}
                old.replace_all_uses_with(last)
        for copy in map(named, edit.copies):
            graph.erase_node(copy)
        results_end = last
        for node in map(named, edit.remaining):  # which may now use the op's results
            if node < last and any(not arg < node for arg in node.all_input_nodes):
                last.append(node)
                last = node
        self._erase_unused(map(named, edit.members))
        # No later region reaches across a write, so what Inductor still works out goes after this one.
        for node in map(named, reversed(edit.remaining) if call.updated else ()):
            if node.users and node < fused and all(results_end < user for user in node.users):
                results_end.append(node)
        return fused

    def _add(self, name: str, target: Any, arguments: tuple[Any, ...]) -> Node:
        self.nodes[name] = self.graph.create_node("call_function", target, arguments, name=name)
        return self.nodes[name]

    def _brought_before(self, anchor: Node, node: Node) -> Node:
        """A slice may come later than the tensor that it is of."""
        if compiling.is_seed_lookup(node):  # as a view, it takes no kernel of its own
            if not (seeds := node.all_input_nodes[0]) < anchor:  # they are drawn just before their first use
                anchor.prepend(seeds)
            view = self.graph.call_function(aten.aten.select.int, (node.args[0], 0, node.args[1]))
            view.meta["val"] = compiling.fake_result(view)
            return view
        if not node < anchor:
            self._brought_before(anchor, node.all_input_nodes[0])
            anchor.prepend(node)
        return node

    def _erase_unused(self, nodes: Iterable[Node]) -> None:
        for node in sorted(nodes, reverse=True):
            if not node.users:
                sources = node.all_input_nodes
                self.graph.erase_node(node)
                self._erase_unused(s for s in sources if aten.is_constant(s) or compiling.is_seed_lookup(s))
