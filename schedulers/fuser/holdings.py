"""The tensors that a module or a function has of its own, besides its arguments."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from schedulers.torch_internals.trial import tables_of


def _function_in(model: Any) -> Any:
    """Behind a method or a decorator. None for a module."""
    function = getattr(model, "__func__", model)
    return inspect.unwrap(function) if inspect.isfunction(function) else None


def held_by(model: Any) -> list[Any]:
    """A module itself; or for a function or a method, all that it names."""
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
    """Inside, the model has a twin in the place of each tensor."""
    tables = {id(table): table for value in held_by(model) for table in tables_in(value)}
    places = [(table, name) for table in tables.values() for name in table]
    with ExitStack() as stack:
        for table in tables.values():
            stack.callback(_put_back, table, dict(table))
        if inspect.isfunction(function := _function_in(model)):
            for name in inspect.getclosurevars(function).globals:
                stack.callback(function.__globals__.__setitem__, name, function.__globals__[name])
                places.append((function.__globals__, name))
            for cell in function.__closure__ or ():
                if isinstance(cell.cell_contents, Tensor):
                    stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
                    cell.cell_contents = twin_of(cell.cell_contents)
        for table, name in places:
            if isinstance(table[name], Tensor):
                table[name] = twin_of(table[name])
        yield


def _put_back(table: dict[str, Any], entries: dict[str, Any]) -> None:
    """What the model has added would be made of twins."""
    table.clear()
    table.update(entries)
