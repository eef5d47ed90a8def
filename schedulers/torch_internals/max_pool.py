"""Max pooling and its gradient, as ops that Inductor works out element by element.

An offset says where in its window a maximum was found, counted row by row. Inductor's own gradient turns
each offset into a 64-bit index first, and that arithmetic takes several times as long as its memory traffic.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._inductor import inductor_prims, ir, lowering
from torch._inductor.virtualized import ops
from torch._prims_common import suggest_memory_format
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

Pair = Sequence[int]
UNDILATED = [1, 1]

_library = torch.library.Library("schedulers", "FRAGMENT")


def _define(schema: str, meaning: Callable[..., Any], lowered: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, meaning, "CompositeExplicitAutograd")
    op = getattr(torch.ops.schedulers, name).default
    torch.library.register_fake(op, meaning, lib=_library)
    lowering.register_lowering(op, type_promotion_kind=None)(lowered)
    return op


def _pool(x: Tensor, kernel: Pair, stride: Pair, padding: Pair, ceil_mode: bool) -> Any:
    return inductor_prims._low_memory_max_pool_with_offsets(x, kernel, stride, padding, UNDILATED, ceil_mode)


def differentiable_unpool(
    dy: Tensor, offsets: Tensor, image: Pair, kernel: Pair, stride: Pair, padding: Pair, ceil_mode: bool
) -> Tensor:
    window = (stride, padding, UNDILATED)
    indices = inductor_prims._low_memory_max_pool_offsets_to_indices(offsets, kernel, image, *window)
    x = dy.new_empty((*dy.shape[:-2], *image)).to(memory_format=suggest_memory_format(offsets))
    dx: Tensor = torch.ops.aten.max_pool2d_with_indices_backward(dy, x, kernel, *window, ceil_mode, indices)
    return dx


def _winners(
    x: Tensor, offsets: Tensor, kernel: Pair, stride: Pair, padding: Pair, ceil_mode: bool
) -> Tensor:
    """The element of `x` at each window's offset."""
    window = (stride, padding, UNDILATED)
    indices = inductor_prims._low_memory_max_pool_offsets_to_indices(offsets, kernel, x.shape[-2:], *window)
    picked = x.flatten(-2).gather(-1, indices.flatten(-2))
    return torch.empty_like(offsets, dtype=x.dtype).copy_(picked.view(offsets.shape))


def _within(places: Sequence[Any], extents: Sequence[Any]) -> Any:
    found = ops.constant(True, torch.bool)
    for place, extent in zip(places, extents, strict=True):
        number, first, end = (ops.index_expr(sympy.sympify(n), torch.int32) for n in (place, 0, extent))
        found = ops.logical_and(found, ops.logical_and(ops.ge(number, first), ops.lt(number, end)))
    return found


def _read(tensor: Any, index: Sequence[Any], wanted: Any, otherwise: float) -> Any:
    return ops.masked(wanted, lambda: tensor.make_loader()(index), otherwise)


def _each(like: Any, dtype: torch.dtype, image: Sequence[Any], function: Callable[..., Any]) -> Any:
    shape = [*like.get_size()[:-2], *image]
    result = ir.Pointwise.create(device=like.get_device(), dtype=dtype, inner_fn=function, ranges=shape)
    result.realize()  # it is too long to be repeated in each user
    return result


def _lower_pool(x: Any, kernel: Pair, stride: Pair, padding: Pair, ceil_mode: bool) -> Any:
    image = x.get_size()[-2:]
    pooled = [lowering.pooling_size(image[n], n, kernel, stride, padding, ceil_mode)[0] for n in (0, 1)]

    def best(index: Sequence[Any]) -> tuple[Any, Any]:
        """As in torch, the first of equal values wins, or else the last NaN. The padding never does."""
        peak, offset = ops.constant(-math.inf, x.get_dtype()), ops.constant(-1, torch.int32)
        for number, steps in enumerate(product(*map(range, kernel))):
            places = [index[n - 2] * stride[n] + steps[n] - padding[n] for n in (0, 1)]
            inside = _within(places, image)
            value = _read(x, [*index[:-2], *places], inside, -math.inf)
            wins = ops.logical_or(ops.gt(value, peak), ops.ne(value, value))
            if steps[0] <= padding[0] and steps[1] <= padding[1]:  # it may be the window's first
                is_first = ops.logical_and(inside, ops.lt(offset, ops.constant(0, torch.int32)))
                wins = ops.logical_or(wins, is_first)
            peak = ops.where(wins, value, peak)
            offset = ops.where(wins, ops.constant(number, torch.int32), offset)
        return peak, ops.to_dtype(offset, torch.int8)

    return (
        _each(x, x.get_dtype(), pooled, lambda index: best(index)[0]),
        _each(x, torch.int8, pooled, lambda index: best(index)[1]),
    )


def _lower_winners(x: Any, offsets: Any, kernel: Pair, stride: Pair, padding: Pair, ceil_mode: bool) -> Any:
    def winner(index: Sequence[Any]) -> Any:
        found, offset = (
            ops.constant(0, x.get_dtype()),
            ops.to_dtype(offsets.make_loader()(index), torch.int32),
        )
        for number, steps in enumerate(product(*map(range, kernel))):
            places = [index[n - 2] * stride[n] + steps[n] - padding[n] for n in (0, 1)]
            value = _read(x, [*index[:-2], *places], _within(places, x.get_size()[-2:]), 0.0)
            found = ops.where(ops.eq(offset, ops.constant(number, torch.int32)), value, found)
        return found

    return _each(x, x.get_dtype(), offsets.get_size()[-2:], winner)


def _lower_unpool(
    dy: Any, offsets: Any, image: Pair, kernel: Pair, stride: Pair, padding: Pair, ceil_mode: bool
) -> Any:
    dy.realize_hint()

    def gradient(index: Sequence[Any]) -> Any:
        """Adds up the windows that hold this element, counting back from the last."""
        total, padded = ops.constant(0, torch.float32), [index[n - 2] + padding[n] for n in (0, 1)]
        for back in product(*(range(-(-kernel[n] // stride[n])) for n in (0, 1))):
            window = [FloorDiv(padded[n], stride[n]) - back[n] for n in (0, 1)]
            steps = [ModularIndexing(padded[n], 1, stride[n]) + back[n] * stride[n] for n in (0, 1)]
            holds, place = _within([*window, *steps], [*dy.get_size()[-2:], *kernel]), [*index[:-2], *window]
            own = ops.index_expr(steps[0] * kernel[1] + steps[1], torch.int32)
            won = ops.eq(ops.to_dtype(_read(offsets, place, holds, 0), torch.int32), own)
            share = ops.to_dtype(_read(dy, place, holds, 0.0), torch.float32)
            total = ops.add(total, ops.where(won, share, ops.constant(0, torch.float32)))
        return ops.to_dtype(total, dy.get_dtype())

    return _each(dy, dy.get_dtype(), image, gradient)


_WINDOW = "int[] kernel, int[] stride, int[] padding, bool ceil_mode"
POOL = _define(f"max_pool(Tensor x, {_WINDOW}) -> (Tensor, Tensor)", _pool, _lower_pool)
WINNERS = _define(
    f"max_pool_winners(Tensor x, Tensor offsets, {_WINDOW}) -> Tensor", _winners, _lower_winners
)
UNPOOL = _define(
    f"max_pool_backward(Tensor dy, Tensor offsets, SymInt[] image, {_WINDOW}) -> Tensor",
    differentiable_unpool,
    _lower_unpool,
)
