"""The tensors in a module's arguments and results."""

from collections import UserDict
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

TABLES = (dict, UserDict)
# A cache has layers, and those have the tensors.
DEEPEST_OBJECT = 2


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, TABLES):
        return leaves(list(tree.values()))
    if isinstance(tree, list | tuple):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree]


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def mapped(tree: Any, kind: type | tuple[type, ...], function: Callable[[Any], Any]) -> Any:
    """A copy, with the function applied to each leaf of that kind."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, TABLES):
        return {name: mapped(branch, kind, function) for name, branch in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)([mapped(branch, kind, function) for branch in tree])
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*[mapped(branch, kind, function) for branch in tree])
    return tree


def hides_tensors(leaf: Any, depth: int = DEEPEST_OBJECT) -> bool:
    """Whether it is an object with tensors that `mapped` would not reach."""
    if not depth or isinstance(leaf, Tensor | nn.Module):
        return False
    parts = leaves(getattr(leaf, "__dict__", {}))
    return any(isinstance(part, Tensor) or hides_tensors(part, depth - 1) for part in parts)
