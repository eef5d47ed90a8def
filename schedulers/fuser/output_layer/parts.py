"""Compiles a slab's maths as two graphs, like any forward and backward.

The first reduces the logits to a few numbers for each row. The second writes the logits' gradient over them.
Both go through the backend's stages, so their kernels are ordinary regions. Where one kernel can do both,
the first only looks up a few logits for it.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from schedulers.fuser import aten
from schedulers.fuser.aten import value_of
from schedulers.fuser.lower.region_op import regions_in
from schedulers.fuser.output_layer import one_kernel
from schedulers.fuser.output_layer.around import put_in_place_of
from schedulers.fuser.output_layer.maths import Input
from schedulers.fuser.output_layer.members import reached
from schedulers.fuser.reporting import origins
from schedulers.fuser.settings import Settings
from schedulers.torch_internals import compiling, nested_graphs
from schedulers.torch_internals.inductor_call import HANDED_OVER


@dataclass(frozen=True)
class Maths:
    graph: Graph
    inputs: Sequence[Input]
    rows: int
    """Those of the longest slab."""
    is_static: bool
    """Whether every slab has as many."""
    depth: int

    @property
    def digest(self) -> str:
        described = [self.graph.python_code("self").src, self.inputs, self.rows, self.is_static]
        return sha256(repr(described).encode()).hexdigest()[:32]

    def __deepcopy__(self, memo: object) -> "Maths":
        return self


def compile_parts(maths: Maths, settings: Settings) -> tuple[list[str], list[int]]:
    """The `code` and `values` of a `Layer`."""
    with nested_graphs.own_fake_mode() as mode:
        # No guard on this symbol is ever checked. Those that an odd hint above every slab leads to all hold.
        rows = maths.rows if maths.is_static else nested_graphs.symbol(mode, maths.rows | 1)
        with mode:
            examples = [rows, *(_example(each, rows) for each in maths.inputs)]
        whole = Graph()
        whole.output(whole.graph_copy(maths.graph, {}))
        count = whole.find_nodes(op="placeholder")[0]
        if maths.is_static:
            put_in_place_of(count, rows)
        nested_graphs.run_joint_passes(GraphModule({}, whole), examples)
        count.meta["val"] = rows
        most_narrow, logits = (
            compiling.size_hint(rows) * maths.depth,
            sum(bool(i.row_stride) for i in maths.inputs),
        )
        parts = _results_of_parts(whole, most_narrow)
        if len(parts) > 1 and (joined := _joined(whole, most_narrow, logits, mode, settings)):
            whole, parts = joined
        known, values, code = whole.find_nodes(op="placeholder"), list[Any](whole.output_node().args[0]), []  # type: ignore[arg-type]
        for results in parts:
            part, spent = _part(whole, known, results, mode, logits if results is parts[-1] else 0)
            lowered = nested_graphs.lowered(
                part, not nested_graphs.tangents_of(whole), partial(_write_over, spent)
            )
            code.append("" if settings.on_plan else nested_graphs.code_of(lowered))
            known = [*known, *results]
    return code, list(map(known.index, values))


def _joined(
    whole: Graph, most_narrow: int, logits: int, mode: Any, settings: Settings
) -> tuple[Graph, list[list[Node]]] | None:
    """A graph with the same values, and the results of its parts, if one kernel should do the work."""
    if {"regions", "overwriting"} & set(settings.exclude) or settings.excluded_layers:
        return None
    twin = Graph()
    twin.output(twin.graph_copy(whole, {}))
    copies = one_kernel.look_up_first(twin, most_narrow)
    results = [node for node in twin.output_node().all_input_nodes if node not in copies]
    part, spent = _part(twin, [*twin.find_nodes(op="placeholder"), *copies], results, mode, logits)
    with mode:  # the gradient gets the gaps between its rows only in the end
        for node in spent:
            node.meta["val"] = value_of(node).contiguous()
    if one_kernel.need_no_pass(copies) and one_kernel.pays(part.graph, len(copies), most_narrow, settings):
        return twin, [each for each in (copies, results) if each]
    return None


def _example(described: Input, rows: Any) -> torch.Tensor:
    shape = [*[rows] * described.by_rows, *described.shape]
    kind: Any = {"dtype": described.dtype, "device": described.device}
    return (
        torch.empty_strided(shape, (described.row_stride, 1), **kind)
        if described.row_stride
        else torch.empty(shape, **kind)
    )


def _results_of_parts(whole: Graph, most_narrow: int) -> list[list[Node]]:
    """What is wide is worked out again in the second, as in any backward, unless it must be saved."""
    wide = {node for node in whole.nodes if aten.elements_of(node) > most_narrow}
    scaled, from_wide = (
        reached(start, lambda node: node.users) for start in (nested_graphs.tangents_of(whole), wide)
    )
    handed = {
        node
        for node in from_wide - scaled
        if node.op == "call_function"
        and aten.elements_of(node)
        and (node not in wide or nested_graphs.is_saved(node))
    }
    values = whole.output_node().all_input_nodes
    last = [node for node in values if node not in handed]
    read = reached(last, lambda node: () if node in handed else node.all_input_nodes)
    return [results for results in (sorted(handed & {*read, *values}), last) if results]


def _part(
    whole: Graph, known: Sequence[Node], results: Sequence[Node], mode: Any, spent: int
) -> tuple[GraphModule, list[Node]]:
    """With its inputs for the first `spent` logits, which it may overwrite. Only the last part has any."""
    graph, twins = Graph(), dict[Node, Node]()
    for number, node in enumerate(known):
        is_gradient = spent and node.name.startswith(nested_graphs.GRADIENT_INPUT)
        kind = nested_graphs.GRADIENT_INPUT if is_gradient else nested_graphs.FORWARD_INPUT
        twins[node], value = graph.placeholder(f"{kind}_{number}"), value_of(node)
        with mode:
            twins[node].meta["val"] = value if node.op == "placeholder" else value.new_empty(value.shape)
    for node in sorted(
        reached(results, lambda node: () if node in twins else node.all_input_nodes) - set(known)
    ):
        twins[node] = graph.node_copy(node, twins.__getitem__)
    graph.output(tuple(map(twins.__getitem__, results)))
    logits = graph.find_nodes(op="placeholder")[1 : 1 + spent]
    for node in logits:
        node.meta[HANDED_OVER] = True
    return GraphModule({}, graph), logits


def _write_over(logits: Sequence[Node], graph: Graph) -> None:
    """Has each gradient lie as the logits do. The stage `overwriting` has seen to a region's memory."""
    output, free, regions = graph.output_node(), list(logits), dict(regions_in(graph))
    for result in output.all_input_nodes:
        kind = (aten.shape_of(result), value_of(result).dtype)
        if not (
            room := next((each for each in free if (aten.shape_of(each), value_of(each).dtype) == kind), None)
        ):
            continue
        free.remove(room)
        source = aten.base_of(result)
        if source.target is operator.getitem and (region := regions.get(source.all_input_nodes[0])):
            outputs = [
                each._replace(multiplied=n == source.args[1]) for n, each in enumerate(region.call.outputs)
            ]
            region.call, region.pads = replace(region.call, outputs=tuple(outputs)), True
            result.meta["val"] = value_of(room)  # or Inductor would close the gaps between its rows
        elif source.op != "placeholder":
            with graph.inserting_before(output):
                copy = graph.call_function(aten.aten.copy_.default, (room, result))
            copy.meta = origins.inherited(result) | {"val": value_of(room)}
            output.replace_input_with(result, copy)
