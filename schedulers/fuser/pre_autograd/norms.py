"""Make backward save less of a norm, and of the ReLU and the max pool that follow it."""

from collections.abc import Iterator
from math import prod
from typing import Any

import torch
from torch.fx import Node

from schedulers.fuser.pre_autograd import norm_ops
from schedulers.fuser.pre_autograd.dynamo_nodes import (
    arguments_of,
    is_in_place,
    name_of,
    overwritten_inputs,
    share_grad_mode,
    tensor_of,
)
from schedulers.fuser.pre_autograd.layouts import free_to_turn
from schedulers.fuser.pre_autograd.replacing import insert, order_of, replaceable, swap
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling, example_of

# Those of torch.nn.functional. The builtins of the same names take the running statistics second.
_CHANNEL_ARGUMENTS = "input running_mean running_var weight bias use_input_stats momentum eps"
_BUILTIN_CHANNEL_ARGUMENTS = "input weight bias running_mean running_var use_input_stats momentum eps"
_NORMS = ("batch_norm", "instance_norm", "group_norm")
_POOL_ARGUMENTS = "input kernel_size stride padding dilation ceil_mode return_indices"
# A window's loads are written out one by one, so a larger one would make a very long kernel.
LARGEST_WINDOW = 16


def keep_layout(visit: Visit) -> Iterator[Node]:
    """For group and instance norms. torch saves a contiguous copy of the input, and this the input itself."""
    found = replaceable(visit, lambda node: name_of(node) != "batch_norm" and _norm_arguments(node))
    if not found:
        return
    overwritten, turnable = overwritten_inputs(visit.graph), free_to_turn(visit.graph)
    for node in found:
        given = _norm_arguments(node)
        x, y = example_of(given["input"]), example_of(node)
        groups, eps = given.get("num_groups", x.shape[1]), given.get("eps", 1e-5)
        if given.get("running_mean") is not None or not (isinstance(groups, int) and isinstance(eps, float)):
            continue
        if compiling.size_hint(x.stride(1)) == 1 and _has_gaps(
            x
        ):  # torch may trace other strides than it gives
            continue
        originals: list[Any] = [given.get(name) for name in ("input", "weight", "bias")]
        tensors = [insert(node, norm_ops.SNAPSHOT, t) if t in overwritten else t for t in originals]
        # torch's result is often contiguous whatever the input.
        free = compiling.size_hint(x.stride(1)) == 1 and node in turnable
        order = None if free else order_of(node)
        yield swap(node, insert(node, norm_ops.GROUP_NORM, *tensors, groups, eps, y.dtype, order))


def recompute_relu(visit: Visit) -> Iterator[Node]:
    """torch saves a ReLU's result. After a norm, backward can work that out from the norm's input."""
    for norm in replaceable(visit, _is_norm):
        writes = [user for user in norm.users if is_in_place(user) and user.args[0] is norm]
        relu = min(norm.users, default=None)
        # After `y.relu_()` as a statement, later users still name `y`.
        if (
            relu is None
            or name_of(relu) not in ("relu", "leaky_relu")
            or (len(norm.users) > 1 and relu not in writes)
            or not share_grad_mode(norm, relu)  # under no_grad, `relu_` lets the whole gradient through
        ):
            continue
        slope = arguments_of(relu, ("input", "negative_slope")).get("negative_slope", 0.01)
        result = tensor_of(relu)
        if result is None or not result.requires_grad or not isinstance(slope, int | float):
            continue
        others = [user for user in norm.users if user is not relu]
        if name_of(relu) == "relu":
            chosen = swap(relu, insert(relu, norm_ops.RELU, norm))
        else:  # it saves its result only when it works in place
            chosen = swap(relu, insert(relu, torch.nn.functional.leaky_relu, norm, slope))
        for user in others:
            user.replace_input_with(norm, chosen)
        yield chosen


def save_offsets(visit: Visit) -> Iterator[Node]:
    """torch saves a max pool's whole input. After a norm, a byte for each result will do."""
    for node in replaceable(visit, _pools_a_norm):
        y, given = example_of(node), arguments_of(node, _POOL_ARGUMENTS.split())
        kernel, padding = _pair(given.get("kernel_size")), _pair(given.get("padding", 0))
        stride, ceil_mode = _pair(given.get("stride") or kernel), given.get("ceil_mode", False)
        usual = _pair(given.get("dilation", 1)) == [1, 1] and isinstance(ceil_mode, bool) and "input" in given
        trains = y.requires_grad and y.dtype != torch.float64
        if usual and trains and kernel and stride and padding and kernel[0] * kernel[1] <= LARGEST_WINDOW:
            window = (kernel, stride, padding, ceil_mode)
            yield swap(node, insert(node, norm_ops.MAX_POOL, given["input"], *window))


def _has_gaps(x: torch.Tensor) -> bool:
    shape, strides = (list(map(compiling.size_hint, sizes)) for sizes in (x.shape, x.stride()))
    return sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) >= prod(shape)


def _pools_a_norm(node: Node) -> bool:
    if name_of(node) != "max_pool2d":
        return False
    source = node.all_input_nodes[0]
    is_relu = source.target in (norm_ops.RELU, torch.nn.functional.leaky_relu)
    return _is_norm(source.all_input_nodes[0] if is_relu else source)


def _is_norm(node: Node) -> bool:
    return node.target is norm_ops.GROUP_NORM or bool(_norm_arguments(node))


def _norm_arguments(node: Node) -> dict[str, Any]:
    """For a norm that takes its statistics from its input. Empty for any other node."""
    name, home = name_of(node), getattr(node.target, "__module__", "")
    if name not in _NORMS or home not in ("torch", "torch.nn.functional"):
        return {}
    names = _BUILTIN_CHANNEL_ARGUMENTS if home == "torch" else _CHANNEL_ARGUMENTS
    given = arguments_of(
        node, ("input num_groups weight bias eps" if name == "group_norm" else names).split()
    )
    trains = given.get("training", given.get("use_input_stats", name != "batch_norm"))
    return given if trains is True and "input" in given else {}


def _pair(given: Any) -> list[int] | None:
    """None for a size that is symbolic."""
    numbers = list(given) if isinstance(given, list | tuple) else [given]
    return [numbers[0], numbers[-1]] if all(isinstance(number, int) for number in numbers) else None
