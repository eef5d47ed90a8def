"""Keeps a stage out of the excluded layers. It sees their ops as unknown ones, which it must leave alone."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.pre_autograd import dynamo_nodes
from schedulers.fuser.reporting import origins
from schedulers.fuser.reporting.decisions import Finding
from schedulers.fuser.visit import Visit


class _Hidden:
    __name__ = "excluded"

    def __init__(self, node: Node) -> None:
        self.target: Any = node.target
        # Inductor still fuses it with its neighbours, which matters to costs and to roundings.
        self.tags = (torch.Tag.pointwise,) if aten.is_inlining(node) else ()

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.target(*arguments, **named)


def _is_excluded(node: Node, visit: Visit) -> bool:
    layers = visit.settings.excluded_layers
    return bool(layers) and node.op in ("call_function", "call_method") and origins.layer_of(node) in layers


def _matters_to_others(node: Node) -> bool:
    """Whether it changes or exposes memory, or switches a mode, so that the stages must know of it."""
    is_alias = aten.is_view(node) or dynamo_nodes.name_of(node) == "getitem"
    return is_alias or "as_strided" in str(node.target) or dynamo_nodes.has_an_effect(node)


@contextmanager
def excluded_layers_hidden(visit: Visit) -> Iterator[None]:
    for node in visit.graph.nodes:
        if _is_excluded(node, visit) and not _matters_to_others(node):
            node.target = _Hidden(node)
    try:
        yield
    finally:
        for node in visit.graph.nodes:
            if isinstance(node.target, _Hidden):
                node.target = node.target.target


def findings(reductions: Iterable[Node], visit: Visit) -> dict[str, Finding]:
    """For those in excluded layers, by their nodes' names. The reductions of one call share one."""
    found = {
        node.name: origins.finding([node], reason="its layer is excluded")
        for node in reductions
        if _is_excluded(node, visit)
    }
    of_call = {each.call: each for each in reversed(found.values()) if each.call}
    return {name: of_call.get(each.call, each) for name, each in found.items()}
