"""Checks a graph after each of the backend's stages."""

import operator

import torch
from torch.utils._pytree import tree_leaves

from schedulers.torch_internals import compiling


def check_graph(stage, graph):
    try:
        graph.lint()
        for node in graph.nodes:
            _check_node(node)
    except (AssertionError, RuntimeError) as error:
        raise AssertionError(f"after the stage {stage}: {error}") from error


def _check_node(node):
    """A node's recorded result is what its op gives for its arguments' results."""
    if node.op != "call_function" or "example_value" in node.meta:  # Dynamo's nodes may have written in place
        return
    is_ours = getattr(node.target, "namespace", None) == "schedulers"
    assert "val" in node.meta or not is_ours, f"{node} has no value"
    assert node.users or not is_ours or node.is_impure(), f"nothing uses {node}"
    is_near_ours = is_ours or any(arg.name.startswith("schedulers_") for arg in node.all_input_nodes)
    can_run = node.target is operator.getitem or isinstance(node.target, torch._ops.OpOverload)
    is_view = getattr(node.target, "is_view", False)  # it may depend on strides, which Inductor may change
    if (
        is_near_ours
        and can_run
        and not is_view
        and all("val" in n.meta for n in (node, *node.all_input_nodes))
    ):
        found, recorded = _described(compiling.fake_result(node)), _described(node.meta["val"])
        assert found == recorded, f"{node} gives {found}, and not {recorded}"


def _described(value):
    tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
    return [(t.dtype, t.device, list(map(compiling.size_hint, t.shape))) for t in tensors]
