"""The tensors that a module or a function has of its own, besides its arguments."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from schedulers.torch_internals.trial import tables_of


def _function_in(model: Any) -> Any:
    """Behind a method or a decorator. None for a module."""
    function = getattr(model, "__func__", model)
    return inspect.unwrap(function) if inspect.isfunction(function) else None


def held_by(model: Any) -> list[Any]:
    """A module itself; or for a function or a method, all that it names."""
    if isinstance(model, partial):
        return [*held_by(model.func), *tree_leaves((model.args, model.keywords))]
    if not inspect.isfunction(function := _function_in(model)):
        return [model]
    variables = inspect.getclosurevars(function)
    return tree_leaves([getattr(model, "__self__", None), dict(variables.nonlocals), dict(variables.globals)])


def tables_in(value: Any) -> list[dict[str, Any]]:
    """Where a module and its layers keep their weights, buffers and other attributes."""
    modules = value.modules() if isinstance(value, nn.Module) else ()
    return [table for module in modules for table in tables_of(module)]


@contextmanager
def swapped(model: Any, twin_of: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Inside, the model has a twin in the place of each tensor, also in its lists and dicts."""

    def with_twins(value: Any) -> Any:
        has_tensors = any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))
        return tree_map_only(Tensor, twin_of, value) if has_tensors else value

    tables = {id(table): table for value in held_by(model) for table in tables_in(value)}
    with ExitStack() as stack:
        for table in tables.values():
            stack.callback(_put_back, table, dict(table))
            table.update({name: with_twins(v) for name, v in table.items() if id(v) not in tables})
        if inspect.isfunction(function := _function_in(model)):
            named = inspect.getclosurevars(function).globals
            stack.callback(function.__globals__.update, named)
            function.__globals__.update({name: with_twins(value) for name, value in named.items()})
            for cell in function.__closure__ or ():
                stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
                cell.cell_contents = with_twins(cell.cell_contents)
        yield


def _put_back(table: dict[str, Any], entries: dict[str, Any]) -> None:
    """What the model has added would be made of twins."""
    table.clear()
    table.update(entries)
