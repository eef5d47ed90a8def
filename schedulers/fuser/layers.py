"""The names that a graph's layers have in the whole model, and which of them the user has excluded."""

import warnings
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import accumulate
from weakref import WeakKeyDictionary

import torch
from torch import fx, nn

from schedulers.fuser.reporting import origins
from schedulers.torch_internals import compiling, frames

# For each value of `exclude`, the entries that have matched. A later graph need not have their layers.
_matched: dict[Sequence[str], set[str]] = {}


def matches(entry: str, layer: str) -> bool:
    """An entry is a name or a glob, of the layer or of one that it lies in."""
    names = accumulate(layer.split("."), lambda outer, part: f"{outer}.{part}")
    return any(name == entry or fnmatchcase(name, entry) for name in names)


def _names_by_id(module: nn.Module, nodes: Sequence[fx.Node]) -> dict[int, str]:
    """A layer with several names is left out if the graph has it under one of them."""
    named, used = frames.named_layers(module), set(map(origins.module_of, nodes))
    right = {id(layer) for name, layer in named if name in used}
    return {id(layer): name for name, layer in reversed(named) if id(layer) not in right}


class Layers:
    """Of the graph that Dynamo is compiling. The graph itself names them from its own function's module."""

    def __init__(self, graph: fx.GraphModule) -> None:
        self._graph, self._owner, self._calls = graph, frames.owner(), frames.calling_modules()
        nodes = [node for node in compiling.all_nodes(graph) if node.op.startswith("call")]
        called = {number for node in nodes for number in frames.modules_around(node).values()}
        # With no owner, it is a plain function, a decorator, or what is left of a method after a break.
        around = (each for each, _ in reversed(self._calls) if called <= set(map(id, each.modules())))
        self._module = self._owner.module if self._owner else next(around, None)
        if self._module is not None:
            frames.rename_modules(nodes, _names_by_id(self._module, nodes))
        self._in_graph = set(map(origins.layer_of, nodes))
        self._called = {
            (origins.layer_of(n), each) for n in nodes for each in frames.modules_around(n).values()
        }
        model = self._calls[0][0] if self._calls else self._module
        self._named = frames.named_layers(model) if model is not None else []
        self._is_whole = len(self._calls) == 1 and self._module is model and frames.is_a_whole_call(graph)
        prefix = next((name for name, layer in self._named if layer is self._module), "")
        self.place = origins.Place(prefix, frozenset(map(origins.module_of, nodes)))

    def excluded(self, entries: Sequence[str], stages: Sequence[str]) -> frozenset[str]:
        """By the graph's own names. An entry that names one of the `stages` means only that."""
        matched, modules, found = _matched.setdefault(entries, set()), set[nn.Module](), set[str]()
        for entry in (entry for entry in entries if entry not in stages):
            in_model = self._modules_matching(entry)
            in_graph = {name for name in self._in_graph if matches(entry, self.place.name_of(name))}
            ids = set(map(id, in_model))
            in_graph |= {name for name, number in self._called if number in ids}
            # If this graph is only a part of the model, another may have the layer.
            if in_graph or (in_model and not self._is_whole):
                matched.add(entry)
            elif in_model:
                warnings.warn(
                    f"excluding {entry!r} has no effect here: the model has that layer, but runs no op in it",
                    stacklevel=1,
                )
            elif entry not in matched:
                self._warn(entry, stages)
            modules |= in_model
            found |= in_graph
        inside = self._excluded_inside(modules) if modules else frozenset()
        return frozenset(found | {name for name in self._in_graph if "" in inside or name in inside})

    def _modules_matching(self, entry: str) -> set[nn.Module]:
        """By their names in the whole model, or failing that, in the parts of it that were compiled."""
        if found := {layer for name, layer in self._named if matches(entry, name)}:
            return found
        kinds = {type(module) for module, is_compiled in self._calls if is_compiled}
        parts = (frames.named_layers(part) for _, part in self._named if type(part) in kinds)
        return {layer for part in parts for name, layer in part if matches(entry, name)}

    def _excluded_inside(self, excluded: set[nn.Module]) -> frozenset[str]:
        """In the function's module. Others of its class share its compiled code if they agree in this."""
        if self._module is None:
            return frozenset()
        kin = {self._module, *(layer for _, layer in self._named if type(layer) is type(self._module))}
        inside = WeakKeyDictionary(
            {
                each: frozenset(n for n, layer in frames.named_layers(each) if layer in excluded)
                for each in kin
            }
        )
        own = inside[self._module]
        if not self._owner:  # nothing tells their calls apart
            return own.union(*inside.values())
        if len(set(inside.values())) > 1:
            frames.reuse_only_if(self._owner, lambda each: inside.get(each) == own, "schedulers.exclude")
        return own

    def _warn(self, entry: str, stages: Iterable[str]) -> None:
        if frames.ends_in_a_break(self._graph) and hasattr(torch, entry.rpartition(".")[2]):
            return  # an op outside any layer goes by its own name, and may be in the next graph
        layers = {name for name, _ in self._named} | set(map(self.place.name_of, self._in_graph))
        near = get_close_matches(entry, [*stages, *sorted(layers)], n=1)
        hint = f"Did you mean {near[0]!r}? " if near else ""
        warnings.warn(
            f"cannot exclude {entry!r}: what is being compiled has no such layer, and it is not a stage. "
            f"{hint}Layers are named as by `named_modules()`, and docs/compile.md lists the stages",
            stacklevel=1,
        )
