"""Keeps a backward from writing over a tensor of the user's.

Inductor drops copies from the graph that has both the forward and the backward. A view of a dropped copy is
then a view of the original, but its fake tensor still has the copy's storage. By those storages, autograd
decides which saved tensors a backward may write over.
"""

import operator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.utils._pytree import tree_map_only


def refresh_views(graph: fx.Graph) -> None:
    """Gives each view's fake tensor the storage of the tensor that it now reads."""
    for node in graph.nodes:
        # A split gives a list of views, and `getitem` takes out one of them.
        view = node.all_input_nodes[0] if node.target is operator.getitem else node
        is_view = getattr(view.target, "is_view", False) or view.target is torch.ops.aten._unsafe_view.default
        if is_view and "val" in node.meta and _is_dense(source := view.all_input_nodes[0].meta.get("val")):
            node.meta["val"] = tree_map_only(_is_dense, partial(_moved, source=source), node.meta["val"])


def _is_dense(value: Any) -> bool:
    return isinstance(value, FakeTensor) and value.layout is torch.strided


def _moved(view: Any, source: Any) -> Any:
    """Its sizes and strides stay. Running the op again could change them, or fail on a source's new ones."""
    if view.untyped_storage() is source.untyped_storage():
        return view
    moved, sizes = view.detach(), view.fake_mode.shape_env
    with in_kernel_invocation_manager(view.fake_mode), sizes.suppress_guards() if sizes else nullcontext():
        return moved.set_(source.untyped_storage(), view.storage_offset(), view.shape, view.stride())
