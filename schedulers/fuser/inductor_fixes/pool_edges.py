"""Make the gradient of an average pool right where a window hangs over the padded edge.

With `ceil_mode`, the last window along an axis can be cut short, and torch then divides by what is left of
it. Inductor's backward divides by the whole window if padding counts.
"""

from collections.abc import Iterator
from math import prod

import torch
from torch.fx import Node

from schedulers.fuser.aten import aten, shape_of, value_of
from schedulers.fuser.building import Builder
from schedulers.fuser.regions import moves
from schedulers.fuser.regions.moves import Span
from schedulers.fuser.visit import Visit

_AXES = {aten.avg_pool2d_backward.default: 2, aten.avg_pool3d_backward.default: 3}


def scale_short_windows(visit: Visit) -> Iterator[Node]:
    """Enlarges their gradients beforehand, so that all windows have one divisor."""
    for target, axes in _AXES.items():
        for node in visit.graph.find_nodes(op="call_function", target=target):
            given = moves.named(node)
            if not (given["ceil_mode"] and given["count_include_pad"]) or given["divisor_override"]:
                continue
            spans, gradient, image = moves.spans_of(node, axes), given["grad_output"], given["input"]
            build, scaled = Builder(node), gradient
            for dim, span in enumerate(spans, -axes):
                if _may_be_short(span, shape_of(image)[dim]):
                    scaled = build.call(aten.div.Tensor, scaled, _shares(build, gradient, image, dim, span))
            if scaled is not gradient:
                node.update_arg(0, build.converted(scaled, value_of(gradient).dtype))
                node.update_arg(len(node.args) - 1, prod(span.length for span in spans))
                yield node


def _may_be_short(span: Span, length: object) -> bool:
    return not isinstance(length, int) or (length + 2 * span.padding - span.length) % span.stride != 0


def _shares(build: Builder, gradient: Node, image: Node, dim: int, span: Span) -> Node:
    """How much of each window along `dim` lies inside the padded image, from 0 to 1."""
    like = value_of(gradient)
    windows = build.arange(build.length_of(gradient, dim), like.device)
    room = build.call(aten.mul.Tensor, windows, -span.stride)
    for length in (build.length_of(image, dim), 2 * span.padding):
        room = build.call(aten.add.Tensor, room, length)
    inside = build.call(aten.clamp_max.default, room, span.length)
    inside = build.converted(inside, torch.promote_types(like.dtype, torch.float32))
    shares = build.call(aten.div.Tensor, inside, span.length)
    return build.call(aten.reshape.default, shares, [-1, *[1] * (-dim - 1)])
