"""Spares a loss's backward some of its exponentials, which would take longer than its reads and writes."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, shape_of, value_of
from schedulers.fuser.building import Builder, erase_unused
from schedulers.fuser.visit import Visit
from schedulers.fuser.with_autograd.rows import MOST_FOLLOWED, reached, sums_of_long_rows
from schedulers.torch_internals import compiling, joint_graphs

_ATEN = aten.aten
_LINEAR = aten.VIEWS | {_ATEN.add, _ATEN.sub, _ATEN.neg, _ATEN.mul, _ATEN.where, _ATEN.clone, _ATEN.div}
_LINEAR |= {aten.prims.fma, aten.prims.convert_element_type}


class _Softmax(NamedTuple):
    logits: Node
    scale: tuple[Any, float] | None
    """The op that applies a temperature, and its number."""
    dim: int


def work_out_once(visit: Visit) -> Iterator[Node]:
    """A logsumexp beside a softmax of the same logits takes that one's results, and so does its gradient."""
    totals = [total for total in sums_of_long_rows(visit) if aten.is_part_of_a_softmax(total)]
    for total in totals:
        if (result := _logsumexp_from(total)) is not None:
            alike = [each for each in totals if aten.reduced_dims(each) == aten.reduced_dims(total)]
            _skip_normalizing(result, _gaps_of(total).all_input_nodes[0], alike)
    softmaxes = {_softmax_of(total): total for total in reversed(totals) if _is_in_the_forward(total)}
    for total in totals:
        if (result := _logsumexp_from(total)) is None:
            continue
        logits = _gaps_of(total).all_input_nodes[0]
        if other := softmaxes.get(_Softmax(*_unscaled(logits), aten.reduced_dims(total)[0])):
            yield total
            _share(result, logits, other)


def _skip_normalizing(logsumexp: Node, logits: Node, totals: list[Node]) -> None:
    """The softmax of logits less their logsumexp, as in a `Categorical`, is that of the logits themselves."""
    for total in filter(_is_in_the_forward, totals):
        gaps, softmax = _gaps_of(total), _softmax_of(total)
        if (
            softmax
            and not softmax.scale
            and softmax.logits is gaps.args[0]
            and softmax.logits in _differences(logsumexp, logits, shape_of(total))
        ):
            build = Builder(gaps)
            peak = build.call(_ATEN.amax.default, logits, [softmax.dim], True)
            gaps.replace_all_uses_with(build.call(_ATEN.sub.Tensor, logits, peak))
            erase_unused([gaps])


def _share(logsumexp: Node, logits: Node, total: Node) -> None:
    """`total` is the softmax's sum of exponentials."""
    gaps, build = _gaps_of(total), Builder(logsumexp)
    peak = _unscaled(gaps)[0].all_input_nodes[1]
    for node in sorted(
        reached([total], lambda each: (arg for arg in each.all_input_nodes if logsumexp < arg))
    ):
        if logsumexp < node:
            logsumexp.prepend(node)
    logarithm = build.call(_ATEN.log.default, total)
    for node in filter(
        compiling.is_backward, _users(_differences(logsumexp, logits, shape_of(total)), _ATEN.exp)
    ):
        old, node.args = node.all_input_nodes, (Builder(node).call(_ATEN.sub.Tensor, gaps, logarithm),)
        erase_unused(old)
    if gaps is not _unscaled(gaps)[0]:
        peak = build.call(gaps.target, peak, gaps.args[1])
    is_infinite = build.call(_ATEN.eq.Scalar, build.call(_ATEN.abs.default, peak), math.inf)
    result = build.call(_ATEN.where.self, is_infinite, peak, build.call(_ATEN.add.Tensor, logarithm, peak))
    logsumexp.replace_all_uses_with(build.shaped(_ATEN.view.default, result, shape_of(logsumexp)))
    erase_unused([logsumexp])


def flush_the_tiniest(visit: Visit) -> Iterator[Node]:
    """A probability below 2**-126 may be 0 where it is only a factor in a sum. That takes half the work."""
    for total in filter(aten.is_part_of_a_softmax, sums_of_long_rows(visit)):
        for node in reached(total.users, _elementwise_users):
            is_whole = aten.elements_of(node) == aten.elements_of(total.all_input_nodes[0])
            if op_of(node) is _ATEN.exp and is_whole and _is_only_a_factor(node):
                node.meta[aten.MAY_FLUSH] = True
    return iter(())


def _elementwise_users(node: Node) -> list[Node]:
    return [user for user in node.users if aten.is_pointwise(user) or op_of(user) in aten.VIEWS]


def _is_only_a_factor(node: Node) -> bool:
    found = reached([node], lambda each: each.users if each is node or op_of(each) in _LINEAR else ())
    if any(
        user.op == "output"
        for each in found
        if not compiling.is_backward(each) and op_of(each) in (_ATEN.exp, *_LINEAR)
        for user in each.users
    ):
        return False  # the caller might take its logarithm
    divisors = (each.args[1] for each in found if op_of(each) is _ATEN.div)
    is_linear = all(
        op_of(each) in _LINEAR or op_of(each) is _ATEN.sum or each is node or _ends_backward(each)
        for each in found
    )
    return is_linear and len(found) < MOST_FOLLOWED and not any(each in found for each in divisors)


def _ends_backward(node: Node) -> bool:
    """Such as the matrix products that take the logits' gradient, or the graph's output after it."""
    if node.op == "output":
        return True
    return compiling.is_backward(node) and not aten.is_pointwise(node)


def _unscaled(node: Node) -> tuple[Node, tuple[Any, float] | None]:
    if (
        op_of(node) in (_ATEN.mul, _ATEN.div)
        and isinstance(number := node.args[1], int | float)
        and number > 0
    ):
        return node.all_input_nodes[0], None if number == 1 else (op_of(node), number)
    return node, None


def _gaps_of(total: Node) -> Node:
    return total.all_input_nodes[0].all_input_nodes[0]


def _is_in_the_forward(total: Node) -> bool:
    """And in fp32, with no checkpoint that would have a say in where it is worked out."""
    is_plain = value_of(total).dtype == value_of(_gaps_of(total)).dtype == torch.float32
    return is_plain and not compiling.is_backward(total) and not compiling.is_checkpointed(total)


def _softmax_of(total: Node) -> _Softmax | None:
    """If it adds up the exponentials of logits less their peak, perhaps at a temperature."""
    (plain, scale), dims = _unscaled(_gaps_of(total)), aten.reduced_dims(total)
    if op_of(plain) is not _ATEN.sub or len(plain.all_input_nodes) != 2 or plain.kwargs:
        return None
    logits, peak = plain.all_input_nodes
    if op_of(peak) is not _ATEN.amax or peak.args[0] is not logits or aten.reduced_dims(peak) != dims:
        return None
    if not value_of(peak).dim() == value_of(total).dim() == value_of(logits).dim():
        return None
    logits, own = _unscaled(logits)
    return None if own and scale else _Softmax(logits, own or scale, dims[0])


def _users(nodes: list[Node], op: Any) -> list[Node]:
    return [user for node in nodes for user in node.users if op_of(user) is op and not user.kwargs]


def _logsumexp_from(total: Node) -> Node | None:
    """If the sum is part of one call of `logsumexp`, that call's result."""
    ends = _users(_users([total], _ATEN.log), _ATEN.add)
    if len(ends) != 1 or op_of(_gaps_of(total)) is not _ATEN.sub or not _is_in_the_forward(total):
        return None
    return ends[0] if all(joint_graphs.is_part_of(n, _ATEN.logsumexp) for n in (total, ends[0])) else None


def _differences(logsumexp: Node, logits: Node, rows: list[Any]) -> list[Node]:
    """Each logits - logsumexp, where that has the shape `rows`."""
    views = reached([logsumexp], lambda node: (user for user in node.users if op_of(user) in aten.RESHAPES))
    found = _users([view for view in views if shape_of(view) == rows], _ATEN.sub)
    return [node for node in found if node.args[0] is logits]
