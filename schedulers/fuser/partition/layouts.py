"""The layouts that a region's tensors should have once Inductor has chosen those of the convolutions."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Node

from heuristics.problem.axes import dense_strides
from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, value_of
from schedulers.fuser.lower import region_op
from schedulers.fuser.lower.call import Call, dim_order
from schedulers.fuser.lower.turning import Strides, Turn, takes_any_order
from schedulers.planning.tensors import TensorSpec
from schedulers.torch_internals import compiling

Orders = list[Sequence[int]]


def as_traced(call: Call, inputs: Sequence[Node]) -> tuple[list[TensorSpec], Orders]:
    """The inputs, and the order of each output's dimensions."""
    return [region_op.spec_of(value_of(node)) for node in inputs], [output.order for output in call.outputs]


def beside_channels_last(call: Call, inputs: Sequence[Node]) -> tuple[list[TensorSpec], Orders]:
    """As `as_traced`, for a graph whose convolutions give channels-last results."""
    traced, fixed = as_traced(call, inputs)[0], list(map(_fixed_strides, inputs))
    turn, specs = Turn(call, traced, fixed), []
    for node, dims, spec, strides in zip(inputs, call.inputs, traced, fixed, strict=True):
        if strides is None and turn and all(spec.strides or ()):
            strides = tuple(
                dense_strides(
                    spec.shape, turn.order_for(dims, dim_order(spec.strides), takes_any_order(node))
                )
            )
        specs.append(replace(spec, strides=strides or spec.strides))
    return specs, [turn.order_for(output.dims, output.order, output.free) for output in call.outputs]


def _fixed_strides(node: Node) -> Strides | None:
    if aten.is_inlining(aten.available_from(node)):
        return None
    return tuple(map(compiling.size_hint, _laid_out(node).stride()))


def _laid_out(node: Node) -> Any:
    """Its fake tensor, with the strides that it should get."""
    traced: Tensor = value_of(node)
    with compiling.faking(traced):
        if op_of(node) is aten.aten.convolution and traced.dim() == 4:
            return traced.contiguous(memory_format=torch.channels_last)
        if op_of(node) is operator.getitem and (region := node.all_input_nodes[0]).target in region_op.OPS:
            number: Any = node.args[1]
            order = region_op.taken_of(region).orders[number]
            return traced.new_empty_strided(traced.shape, dense_strides(traced.shape, order))
        if aten.is_view(node) and len(node.all_input_nodes) == 1:
            source, view = _laid_out(node.all_input_nodes[0]), cast(Any, node.target)
            if op_of(node) in aten.RESHAPES:  # a `view` may refuse the new strides
                return source.reshape(traced.shape)
            return view(source, *node.args[1:], **node.kwargs)
    return traced
