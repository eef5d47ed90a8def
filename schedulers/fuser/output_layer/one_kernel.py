"""Has one kernel work out a slab's loss and its gradient, so that the logits are read once and not twice.

The gradient takes the logits' place while other threads still run. So a logit that is looked up by its index,
such as a target's, is copied beforehand.
"""

import copy
import operator
from dataclasses import replace
from functools import cache
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node, map_arg

from schedulers.fuser import aten, taking
from schedulers.fuser.aten import op_of, shape_of
from schedulers.fuser.buffers.overwriting import overwrite_inputs
from schedulers.fuser.building import Builder, erase_unused
from schedulers.fuser.inductor_fixes.one_hot_scatters import spell_as_choices
from schedulers.fuser.lower.region_op import taken_of
from schedulers.fuser.output_layer.members import reached
from schedulers.fuser.partition.inductor_time import dram_us
from schedulers.fuser.settings import Settings
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import nested_graphs

_GATHER, _RESHAPE = aten.aten.gather.default, aten.aten.reshape.default


def look_up_first(graph: Graph, most_narrow: int) -> list[Node]:
    """Moves each gather along a row back to the tensors that the row is made of. Returns the new gathers."""
    copies: list[Node] = []
    for gather in graph.find_nodes(op="call_function", target=_GATHER):
        source, dim, index = tuple[Any, ...](gather.args[:3])
        along_rows = dim in (-1, len(shape_of(source)) - 1) and shape_of(source)[:-1] == shape_of(index)[:-1]
        if aten.elements_of(source) > most_narrow and along_rows:
            gather.replace_all_uses_with(_looked_up(gather, copies))
            erase_unused([gather])
    return copies


def _looked_up(gather: Node, copies: list[Node]) -> Node:
    build, (source, _, indices) = Builder(gather), tuple[Any, ...](gather.args[:3])
    width, count = shape_of(source)[-1], shape_of(indices)[-1]

    @cache
    def at(node: Node, index: Node) -> Node:
        if not isinstance(aten.value_of(node), Tensor) or shape_of(node)[-1:] != [width]:
            return node  # it is the same all along a row
        if (whole := [*shape_of(index)[:-1], width]) == shape_of(node):
            if aten.is_pointwise(node):
                arguments, named = map_arg((node.args, node.kwargs), lambda arg: at(arg, index))
                found = build.call(node.target, *arguments, **named)
                found.meta = nested_graphs.meta_without_values(node) | {"val": aten.value_of(found)}
                return found
            if op_of(node) in aten.RESHAPES and shape_of(inner := node.all_input_nodes[0])[-1:] == [width]:
                turned = build.shaped(_RESHAPE, index, [*shape_of(inner)[:-1], count])
                return build.shaped(_RESHAPE, at(inner, turned), shape_of(index))
        copies.append(build.call(_GATHER, build.shaped(aten.aten.expand.default, node, whole), -1, index))
        return copies[-1]

    return at(source, indices)


def need_no_pass(copies: list[Node]) -> bool:
    """Whether they read only the elements that they look up."""
    behind = reached((arg for each in copies for arg in each.all_input_nodes), lambda n: n.all_input_nodes)
    cheap = {aten.prims.iota, *aten.CONSTANTS}
    return all(
        node.op == "placeholder" or aten.is_view(node) or aten.is_pointwise(node) or op_of(node) in cheap
        for node in behind
    )


def pays(part: Graph, copies: int, most_narrow: int, settings: Settings) -> bool:
    """Whether one region takes all that is wide, over the logits, in less time than two could.

    The last inputs are so many `copies`. That region must take them too, or it might round them differently.
    """
    visit = Visit(copy.deepcopy(part), replace(settings, make_region=None))
    list(spell_as_choices(visit))
    taking.take_regions(visit)
    visit.graph.eliminate_dead_code()
    wide = [node for node in visit.graph.nodes if aten.elements_of(node) > most_narrow]
    inputs = visit.graph.find_nodes(op="placeholder")
    touching = {user for node in (*wide, *inputs[len(inputs) - copies :]) for user in aten.final_users(node)}
    touching |= {node.args[0] if node.target is operator.getitem else node for node in wide}
    kernels = [node for node in touching if node.op == "call_function" and not aten.is_view(node)]
    if len(kernels) != 1 or kernels[0] not in list(overwrite_inputs(visit)):
        return False
    plan = taken_of(kernels[0]).plan
    twice = dram_us(plan.problem.moved_bytes + plan.problem.input_bytes, plan.device)
    return settings.force or plan.predicted_us < twice
