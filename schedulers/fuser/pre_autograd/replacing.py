"""How the stages before autograd find calls, and put others in their place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from schedulers.digest import source_digest
from schedulers.fuser.lower.turning import traced_order
from schedulers.fuser.pre_autograd.dynamo_nodes import enters_forward_mode, reshaped_in_place, tensor_of
from schedulers.fuser.settings import Settings
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling, example_of, set_example

_library = torch.library.Library("schedulers", "FRAGMENT")


def define(name: str, arguments: str, function: Callable[..., Tensor]) -> Any:
    """An op that autograd traces through. `insert` gives it the library's digest as a last argument.

    torch's caches know a graph by its text, and not by what its ops trace to. So the text must change too.
    """
    _library.define(f"{name}({arguments}, str digest) -> Tensor")
    _library.impl(name, lambda *given: function(*given[:-1]), "CompositeImplicitAutograd")
    return getattr(torch.ops.schedulers, name).default


def replaceable(visit: Visit, wanted: Callable[[Node], object]) -> list[Node]:
    """Those of the wanted calls that may be spelled another way."""
    found = [node for node in visit.graph.nodes if wanted(node) and _is_ours(node, visit.settings)]
    if not found or any(map(enters_forward_mode, visit.graph.nodes)):  # that needs torch's own derivatives
        return []
    reshaped = reshaped_in_place(visit.graph)
    return [node for node in found if node not in reshaped]


def _is_ours(node: Node, settings: Settings) -> bool:
    """Whether it takes and gives plain tensors with elements, where the kernels run."""
    result = tensor_of(node)
    if result is None or settings.wrong_device(result.device):
        return False
    tensors = [tensor for tensor in map(tensor_of, (node, *node.all_input_nodes)) if tensor is not None]
    return all(compiling.is_plain_fake(t) and all(map(compiling.size_hint, t.shape)) for t in tensors)


def insert(like: Node, function: Any, *arguments: Any) -> Node:
    """A node before `like`, which counts as part of the same call in the user's model."""
    if compiling.last_argument_of(function) == "digest":
        arguments = (*arguments, source_digest())
    with like.graph.inserting_before(like):
        node = like.graph.call_function(function, arguments)
    node.meta = dict(like.meta)
    examples = torch.fx.map_arg(arguments, example_of)
    with torch.no_grad(), compiling.faking(examples):
        result = function(*examples)
    # Autograd reads this off the results of a nested graph.
    set_example(node, result.requires_grad_(example_of(like).requires_grad and result.is_floating_point()))
    return node


def swap(old: Node, new: Node) -> Node:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
    return new


def order_of(node: Node) -> list[int]:
    """The dimensions of its result, from the outermost in memory."""
    return traced_order(example_of(node))


def turned_back(y: Tensor, order: list[int]) -> Tensor:
    """Undoes `permute(order)`. It copies, as torch's own result is no view. Inductor drops that copy."""
    return y.permute([order.index(dim) for dim in range(y.dim())]).clone()
