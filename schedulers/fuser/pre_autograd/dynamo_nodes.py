"""Read the nodes of a graph from Dynamo, in which one op has many spellings."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from schedulers.torch_internals import compiling, example_of, was_written

_OPERATORS = ("operator", "_operator")
IN_PLACE_OPERATORS = {"iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "truediv_"}
_FORWARD_MODE = ("enter_dual_level", "make_dual", "unpack_dual")
_GRAD_SWITCHES = ("_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode")


def _spelling(node: Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    home, name = getattr(node.target, "__module__", None) or "", getattr(node.target, "__name__", "")
    if node.op != "call_function" or not (home in _OPERATORS or home.partition(".")[0] == "torch"):
        return ""
    return IN_PLACE_OPERATORS.get(name, name)


def name_of(node: Node) -> str:
    """Such as "add" for `+`, `+=`, `torch.add` and `Tensor.add_`. Empty for what is not torch's."""
    return _spelling(node).removesuffix("_")


def is_in_place(node: Node) -> bool:
    """Whether the node writes into its first argument, and returns it."""
    if not node.args or (result := tensor_of(node)) is None or result is not tensor_of(node.args[0]):
        return False
    return node.kwargs.get("inplace", node.args[-1]) is True or _spelling(node).endswith("_")


def reshaped_in_place(graph: Graph) -> set[Node]:
    """Those that take or give a tensor which an op such as `squeeze_` changes.

    `tensor_of` knows only the last shape of such a tensor.
    """
    changed = {id(tensor_of(node)) for node in graph.nodes if _reshapes(node)} - {id(None)}
    givers = {node for node in graph.nodes if id(tensor_of(node)) in changed}
    return givers.union(*(node.users for node in givers))


def _reshapes(node: Node) -> bool:
    name = _spelling(node).partition(".")[0]
    packet: Any = getattr(torch.ops.aten, name, None) if name.endswith("_") and name[0] != "_" else None
    return packet is not None and any(
        torch.Tag.inplace_view in getattr(packet, overload).tags for overload in packet.overloads()
    )


def overwritten_inputs(graph: Graph) -> set[Node]:
    """Those that lie in an input of the graph which some node may write into."""
    inputs = graph.find_nodes(op="placeholder")
    written = _storages(node for node in inputs if _storages([node]) and was_written(example_of(node)))
    exposed = (arg for node in filter(_may_write_unseen, graph.nodes) for arg in node.all_input_nodes)
    written |= _storages(exposed) & _storages(inputs)
    return {node for node in graph.nodes if _storages([node]) & written}


def _may_write_unseen(node: Node) -> bool:
    """A user's Triton kernel, or an op from a library, need not count its writes."""
    packet: Any = node.target
    overloads = (
        [getattr(packet, name) for name in packet.overloads()] if hasattr(packet, "overloads") else [packet]
    )
    return any(map(compiling.is_effectful, overloads))


def has_an_effect(node: Node) -> bool:
    """Whether its op, whatever the arguments, writes into one of them or switches a mode."""
    name = _spelling(node).partition(".")[0]
    return (
        name.endswith("_") or name in _GRAD_SWITCHES or enters_forward_mode(node) or _may_write_unseen(node)
    )


def enters_forward_mode(node: Node) -> bool:
    return _spelling(node).partition(".")[0].lstrip("_") in _FORWARD_MODE


def reading_exposed_memory(graph: Graph) -> set[Node]:
    """Those with an argument that the graph's caller has too, and may write into before backward."""
    exposed = _storages([*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes])
    return {node for node in graph.nodes if _storages(node.all_input_nodes) & exposed}


def _storages(nodes: Iterable[Node]) -> set[int]:
    tensors = filter(compiling.is_plain_fake, map(example_of, nodes))
    return {id(tensor.untyped_storage()) for tensor in tensors}


def share_grad_mode(first: Node, last: Node) -> bool:
    """Whether no block such as `torch.no_grad()` begins or ends between the two."""
    while first is not last and _spelling(first) not in _GRAD_SWITCHES:
        first = first.next
    return first is last


def arguments_of(node: Node, names: Sequence[str]) -> dict[str, Any]:
    """Those that were given, whether by position or by name."""
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def tensor_of(argument: Any) -> Tensor | None:
    """The fake tensor that stood for an argument during tracing."""
    value = example_of(argument) if isinstance(argument, Node) else None
    return value if isinstance(value, Tensor) else None
