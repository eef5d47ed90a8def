"""The ATen ops that a region can hold, and what each means in a fusion. Any other op ends a region."""

import math
import operator
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from heuristics.problem.operand import ANY_ITEMSIZE
from schedulers.fuser import largest
from schedulers.ir.value import Value, where
from schedulers.torch_internals import compiling, joint_graphs, max_pool

aten, prims = torch.ops.aten, compiling.prims()
DTYPES = frozenset(getattr(torch, name) for name in ANY_ITEMSIZE)
SIXTEEN_BITS = (torch.float16, torch.bfloat16)


def _method(name: str) -> Callable[..., Value]:
    return lambda first, *rest: getattr(first, name)(*rest)


def _times(a: Value, b: Value | float) -> Value:
    return a if (b.detail if isinstance(b, Value) and b.op == "constant" else b) == 1 else a * b


def _truth(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *args: function(*(arg.to("bool") for arg in args))


_SAME_NAME = """abs ceil cos eq erf exp exp2 expm1 floor isnan log log1p log2 maximum minimum ne round rsqrt
    sigmoid sign sin sqrt tanh trunc"""
# Each takes the op's own arguments, with every tensor and number as a value.
POINTWISE: dict[Any, Callable[..., Value]] = {
    getattr(aten, name): _method(name) for name in _SAME_NAME.split()
}
POINTWISE |= {getattr(aten, name): getattr(operator, name) for name in ("lt", "le", "gt", "ge", "neg")}
POINTWISE |= {
    aten.add: lambda a, b, alpha=1: a + _times(b, alpha),
    aten.sub: lambda a, b, alpha=1: a - _times(b, alpha),
    aten.mul: _times,
    aten.div: operator.truediv,
    aten.reciprocal: lambda a: 1 / a,
    aten.pow: lambda a, b: a ** (b.detail if b.op == "constant" else b),
    aten.addcmul: lambda a, b, c, value=1: a + _times(b * c, value),
    prims.fma: lambda a, b, c: a * b + c,
    aten.relu: lambda a: a.maximum(0),
    aten.clamp_min: Value.maximum,
    aten.clamp_max: Value.minimum,
    aten.isinf: lambda a: a.abs().eq(math.inf),
    aten.where: where,
    aten.bitwise_and: operator.and_,
    aten.bitwise_or: operator.or_,
    aten.bitwise_xor: operator.xor,
    aten.bitwise_not: operator.invert,
    aten.bitwise_left_shift: operator.lshift,
    aten.bitwise_right_shift: operator.rshift,
    aten.__lshift__: operator.lshift,
    aten.__rshift__: operator.rshift,
    aten.view.dtype: Value.view,
    aten.logical_and: _truth(operator.and_),
    aten.logical_or: _truth(operator.or_),
    aten.logical_xor: _truth(operator.xor),
    aten.logical_not: _truth(operator.invert),
    aten.clone: lambda a, memory_format=None: a,
    prims.convert_element_type: lambda a, dtype: a,  # each result is converted to its node's type
}
COMPARISONS = frozenset({aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge})
CHOICES = frozenset({aten.maximum, aten.minimum, aten.clamp_min, aten.clamp_max})
# A fusion spells each of these as several ops.
IN_STEPS = frozenset({aten.pow, aten.addcmul, prims.fma})
# These take an instruction or two, so it is no loss to repeat them for each element that they broadcast to.
LIGHT = COMPARISONS | {aten.add, aten.sub, aten.mul, aten.neg, aten.where, aten.bitwise_not, aten.logical_not}
LIGHT |= {prims.convert_element_type}

RESHAPES = frozenset({aten.reshape, aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.alias})
# Views that a region sees through, and those that it can only read.
VIEWS = RESHAPES | {aten.permute, aten.expand}
WINDOWS = frozenset({aten.slice, aten.select})
CONSTANTS = frozenset({aten.full, aten.scalar_tensor})

# In a node's meta: it is an exponential whose subnormal results may become 0.
MAY_FLUSH = "schedulers_may_flush"

# A tensor with more users is read from memory, so that the work for one region has a bound.
MOST_USERS = 64

Count = Callable[[], Value]


def _variance(x: Value, count: Count, correction: float | None = 1) -> tuple[Value, Value]:
    var, mean = x.var_mean()
    lost = 1 if correction is None else correction
    return var * (count() / (count() - lost).maximum(0)) if lost else var, mean


class Reducer(NamedTuple):
    results: Callable[..., tuple[Value, ...]]
    """Takes the input, what gives the number of elements, and any `correction` or `k`."""
    numbers_elements: bool = False


REDUCERS: dict[Any, Reducer] = {
    aten.sum: Reducer(lambda x, count: (x.sum(),)),
    aten.mean: Reducer(lambda x, count: (x.mean(),)),
    aten.prod: Reducer(lambda x, count: (x.prod(),)),
    aten.any: Reducer(lambda x, count: (x.any(),)),
    aten.amax: Reducer(lambda x, count: (x.amax(),)),
    aten.amin: Reducer(lambda x, count: (x.amin(),)),
    aten.max: Reducer(lambda x, count: (x.amax(), x.argmax()), numbers_elements=True),
    aten.min: Reducer(lambda x, count: (x.amin(), x.argmin()), numbers_elements=True),
    aten.argmax: Reducer(lambda x, count: (x.argmax(),), numbers_elements=True),
    aten.argmin: Reducer(lambda x, count: (x.argmin(),), numbers_elements=True),
    largest.OP: Reducer(lambda x, count, k: tuple(chain(*x.topk(k))), numbers_elements=True),
    aten.var: Reducer(_variance),
    aten.var_mean: Reducer(_variance),
    prims.prepare_softmax_online: Reducer(lambda x, count: (x.amax(), (x - x.amax()).exp().sum())),
}

# These can also run along other axes than their region's. A mean is that sum over its count.
SECOND_REDUCERS: dict[Any, Callable[..., Value]] = {
    aten.sum: Value.sum,
    aten.mean: Value.sum,
    aten.amax: Value.amax,
    aten.amin: Value.amin,
}

# Beside pointwise ops and reductions, Inductor works out the inputs of these inside their own kernels.
_INLINING = """cat constant_pad_nd index _unsafe_index gather embedding slice_scatter select_scatter flip
    repeat avg_pool2d _adaptive_avg_pool2d max_pool2d_with_indices copy copy_"""
INLINING = frozenset({*(getattr(aten, name) for name in _INLINING.split()), *compiling.pooling_prims()})
INLINING |= {max_pool.WINNERS.overloadpacket}
CONVOLUTIONS = frozenset({aten.convolution, aten.convolution_backward})
MATRIX_PRODUCTS = frozenset({aten.mm, aten.addmm, aten.bmm})


def op_of(node: Node) -> Any:
    """Such as `aten.add`, whatever the overload. None for an input or the output."""
    if node.op != "call_function":
        return None
    if node.target is aten.view.dtype:
        return aten.view.dtype if _only_reads_bits(node) else None
    return getattr(node.target, "overloadpacket", node.target)


def _only_reads_bits(view: Node) -> bool:
    """Whether it keeps each element's size, and nobody can tell that it shares its argument's memory."""
    given, wanted = value_of(view.args[0]).dtype, value_of(view).dtype
    is_plain = {given, wanted} <= DTYPES - {torch.bool} and given.itemsize == wanted.itemsize
    return is_plain and all(
        op_of(user) in POINTWISE and user.target is not view.target for user in view.users
    )


def value_of(node: Any) -> Any:
    """The fake tensor, symbolic number or tuple that stands for a node's result."""
    return node.meta.get("val") if isinstance(node, Node) else node


def shape_of(node: Node) -> list[Any]:
    return [compiling.expression(extent) for extent in value_of(node).shape]


def elements_of(node: Node) -> int:
    """In the call that is being compiled."""
    tensor = value_of(node)
    return math.prod(map(compiling.size_hint, tensor.shape)) if isinstance(tensor, Tensor) else 0


def bytes_of(node: Node) -> int:
    """In the call that is being compiled. Along a broadcast dimension there is one element."""
    tensor = value_of(node)
    if not isinstance(tensor, Tensor):
        return 0
    extents = (
        n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if compiling.size_hint(stride)
    )
    return math.prod(map(compiling.size_hint, extents)) * tensor.element_size()


def tensor_arguments(node: Node) -> list[Node]:
    """Without those that are one number everywhere, which a fusion holds as that number."""
    return [arg for arg in node.all_input_nodes if isinstance(value_of(arg), Tensor) and not is_constant(arg)]


def is_constant(node: Node) -> bool:
    return (
        op_of(node) in CONSTANTS and isinstance(node.args[-1], int | float) and value_of(node).dtype in DTYPES
    )


def is_pointwise(node: Node) -> bool:
    plain = not (node.kwargs.get("rounding_mode") or "decimals" in node.kwargs)
    return op_of(node) in POINTWISE and plain


def spelling(node: Node) -> Callable[..., Value]:
    """Of a pointwise op."""
    return (
        (lambda a: Value("quick_exp", (a,)))
        if MAY_FLUSH in node.meta and op_of(node) is aten.exp
        else POINTWISE[op_of(node)]
    )


def is_light(node: Node) -> bool:
    tensors = map(value_of, (node, *tensor_arguments(node)))
    return op_of(node) in LIGHT and all(tensor.dtype != torch.float64 for tensor in tensors)


def is_reduction(node: Node) -> bool:
    """`max` and `min` of two tensors are none."""
    return op_of(node) in REDUCERS and not any(isinstance(arg, Node) for arg in node.args[1:])


def can_be_second(node: Node) -> bool:
    """Whether a region can hold this reduction along other axes than its own."""
    adds = op_of(node) in (aten.sum, aten.mean)
    return op_of(node) in SECOND_REDUCERS and (adds or value_of(node).is_floating_point())


def is_part_of_a_softmax(node: Node) -> bool:
    """Whether it is a reduction that gives a row's largest logit, or its sum of exponentials."""
    if not is_reduction(node):
        return False
    is_total = op_of(node) is aten.sum and op_of(node.all_input_nodes[0]) is aten.exp
    return is_total or op_of(node) in (aten.amax, prims.prepare_softmax_online)


def belongs_to_a_softmax(node: Node) -> bool:
    """As `is_part_of_a_softmax`, or the sum in its gradient."""
    gradients = (aten._softmax_backward_data, aten._log_softmax_backward_data)
    is_gradient = op_of(node) is aten.sum and any(joint_graphs.is_part_of(node, op) for op in gradients)
    return is_gradient or is_part_of_a_softmax(node)


def reduced_dims(node: Node) -> list[int]:
    rank = value_of(node.args[0]).dim()
    given = node.kwargs.get("dim", node.args[1] if len(node.args) > 1 else None)
    dims: Any = [given] if isinstance(given, int) else given or range(rank)
    return sorted({dim % rank for dim in dims}) if rank else []


def first_result(node: Node) -> Tensor:
    results = value_of(node)
    result: Tensor = results if isinstance(results, Tensor) else results[0]
    return result


def is_view(node: Node) -> bool:
    return op_of(node) in VIEWS or op_of(node) in WINDOWS


def base_of(node: Node) -> Node:
    """The tensor in whose memory a view lies. Any other node is its own."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def available_from(node: Node) -> Node:
    """A slice of a tensor can be moved up to that tensor."""
    while is_view(node) and len(node.all_input_nodes) == 1:
        node = node.all_input_nodes[0]
    return node


def is_inlining(node: Node) -> bool:
    """Whether Inductor can work out this node's inputs on the fly, so that they need not be in memory."""
    pointwise = op_of(node) in POINTWISE or torch.Tag.pointwise in getattr(node.target, "tags", ())
    return pointwise or is_reduction(node) or op_of(node) in INLINING


def final_users(node: Node) -> list[Node]:
    """Its users, and for one that is a view, that view's."""
    return [last for user in node.users for last in (final_users(user) if is_view(user) else [user])]


def feeds_only_products(node: Node) -> bool:
    """Matrix products or convolutions, which neither write to it nor hand it on to the caller."""
    return all(op_of(user) in MATRIX_PRODUCTS | CONVOLUTIONS for user in final_users(node))


def is_stored(node: Node) -> bool:
    """Whether the result is in memory whatever the fuser does."""
    if is_view(node):
        return is_stored(node.all_input_nodes[0])
    if len(node.users) > MOST_USERS:
        return True
    return not is_inlining(node) or is_reduction(node) or not all(map(is_inlining, final_users(node)))


class Half(NamedTuple):
    dim: int
    which: int


def half_taken(node: Node) -> Half | None:
    """For a slice, or a scatter into one, that is the first or the second half of a dimension."""
    if op_of(node) not in (aten.slice, aten.slice_scatter):
        return None
    given: list[Any] = list(node.args[1 if op_of(node) is aten.slice else 2 :])
    dim, start, end, step = given + [0, None, None, 1][len(given) :]
    assert isinstance(dim, int)
    length = shape_of(node.all_input_nodes[0])[dim]
    if not all(isinstance(number, int | None) for number in (length, start, end, step)) or length % 2:
        return None
    halves = [range(length // 2), range(length // 2, length)]
    taken = range(length)[start:end:step]
    return Half(dim % value_of(node).dim(), halves.index(taken)) if taken in halves else None
