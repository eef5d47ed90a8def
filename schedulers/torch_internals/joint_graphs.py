"""torch's private API for the graph that has both the forward and the backward."""

from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from schedulers.torch_internals import compiling


def after_gradients(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that depend on a gradient from outside, and so can only be in the backward."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        is_gradient = node.op == "placeholder" and node.name.startswith("tangents")
        if is_gradient or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def is_from_a_pattern(node: fx.Node) -> bool:
    """Whether one of Inductor's own rewrites put it in. Every node that was traced has a number."""
    return "seq_nr" not in node.meta


def is_part_of(node: fx.Node, op: Any) -> bool:
    """Whether it comes from decomposing that ATen op."""
    return getattr(node.meta.get("original_aten"), "overloadpacket", None) is op


def work_out_again(node: fx.Node) -> None:
    """In backward, unless a checkpoint's policy has a say."""
    node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)


def save_from_the_forward(node: fx.Node) -> None:
    """Has the forward work it out and save it, even if none of the forward's results needs it.

    Only a node with an effect keeps it there. Inductor drops this one before it lowers the graph.
    """
    compiling.save_for_backward(node)
    check = torch.ops.aten._assert_tensor_metadata.default
    with node.graph.inserting_before(node.graph.output_node()):
        node.graph.call_function(check, (node, None, None, node.meta["val"].dtype)).meta["val"] = None
