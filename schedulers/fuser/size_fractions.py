"""Floats that a graph works out from its symbolic sizes, such as a batch norm's 1 / n."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.ir.value import Value, constant
from schedulers.torch_internals import compiling

_STEPS = (operator.add, operator.sub, operator.mul, operator.truediv)
_TAKERS = (aten.aten.add, aten.aten.sub, aten.aten.mul, aten.aten.div)


def is_fraction(number: Node, user: Node) -> bool:
    """Whether a kernel can work it out for that user."""
    takes_it = aten.op_of(user) in _TAKERS and number in user.args
    return takes_it and isinstance(aten.value_of(number), torch.SymFloat) and _is_plain(number)


def _is_plain(number: Any) -> bool:
    if not isinstance(aten.value_of(number), torch.SymFloat):
        return isinstance(number, float) or compiling.is_known_integer(aten.value_of(number))
    return number.target in _STEPS and all(map(_is_plain, number.args))


def spelled(number: Any, whole: Callable[[Any], Value], dtype: str) -> Value:
    """`whole` gives the value of a size."""
    if not isinstance(number, Node):
        return constant(float(number))
    if not isinstance(aten.value_of(number), torch.SymFloat):
        return whole(compiling.expression(aten.value_of(number))).to(dtype)
    step: Any = number.target
    result: Value = step(*(spelled(argument, whole, dtype) for argument in number.args))
    return result
