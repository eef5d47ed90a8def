"""Before autograd: spell a few ops another way, where the usual spelling makes backward save too much.

Regions are found in the results later, as in any other ops.

| Op | torch saves | This spelling saves |
|---|---|---|
| group and instance norm | a contiguous copy of the input | the input as it lies |
| ReLU after a norm | its result, one more tensor to read | nothing: it follows from the norm's input |
| max pool after those | its whole input | a byte for each result |
| a convolution | its result with the bias, which takes a pass to add | its result alone |
| `contiguous` before a channels-last convolution | a copy, to be turned back in each direction | no copy |

Upsampling by repetition is respelled too. Its gradient is then a sum, where torch's adds with atomics.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from schedulers.digest import source_digest
from schedulers.fuser import op, policy, spellings
from schedulers.fuser.calls import dim_order
from schedulers.fuser.dynamo_nodes import (
    arguments_of,
    enters_forward_mode,
    is_in_place,
    name_of,
    overwritten_inputs,
    reading_exposed_memory,
    reshaped_in_place,
    share_grad_mode,
    tensor_of,
)
from schedulers.torch_internals import compiling, example_of, set_example

# Those of torch.nn.functional. The builtins of the same names take the running statistics second.
_CHANNEL_ARGUMENTS = "input running_mean running_var weight bias use_input_stats momentum eps"
_BUILTIN_CHANNEL_ARGUMENTS = "input weight bias running_mean running_var use_input_stats momentum eps"
_NORMS = ("batch_norm", "instance_norm", "group_norm")
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
# These give their result the layout of their input, and do not care which it is.
_ELEMENTWISE = """add sub mul div truediv relu relu6 leaky_relu silu gelu mish elu sigmoid tanh hardtanh
    hardswish dropout to float""".split()  # noqa: SIM905
_POOL_ARGUMENTS = "input kernel_size stride padding dilation ceil_mode return_indices"
# A window's loads are written out one by one, so a larger one would make a very long kernel.
LARGEST_WINDOW = 16
_INTERPOLATE_ARGUMENTS = "input size scale_factor mode align_corners recompute_scale_factor antialias"
# torch finds each source through the scale's reciprocal, and only a power of two has an exact one.
EXACT_SCALES = (1, 2, 4, 8)


def respell(graph: Graph, settings: policy.Settings) -> None:
    if any(map(enters_forward_mode, graph.nodes)):  # it needs torch's own derivatives
        return
    reshaped, overwritten = reshaped_in_place(graph), overwritten_inputs(graph)
    exposed = reading_exposed_memory(graph)
    chosen = [node for node in graph.nodes if node not in reshaped and _is_ours(node, settings)]
    for node in chosen:
        name = name_of(node)
        if name in _CONVOLUTIONS:
            _part_from_bias(node)
        elif name == "contiguous" and node not in exposed:
            _keep_channels_last(node)
        elif name == "interpolate":
            _respell_upsampling(node)
        elif given := _norm_arguments(node):
            if name != "batch_norm":
                node = _respell_group_norm(node, given, overwritten)
            for user in list(_respell_relu(node).users):
                _respell_max_pool(user)


def _is_ours(node: Node, settings: policy.Settings) -> bool:
    """Whether it takes and gives plain tensors with elements, where the kernels run."""
    result = tensor_of(node)
    if result is None or policy.wrong_device(result.device, settings, runs=not op.observers):
        return False
    tensors = [tensor for tensor in map(tensor_of, (node, *node.all_input_nodes)) if tensor is not None]
    return all(compiling.is_plain_fake(t) and all(map(compiling.size_hint, t.shape)) for t in tensors)


def _norm_arguments(node: Node) -> dict[str, Any] | None:
    """For a norm that takes its statistics from its input."""
    name, home = name_of(node), getattr(node.target, "__module__", "")
    if name not in _NORMS or home not in ("torch", "torch.nn.functional"):
        return None
    names = _BUILTIN_CHANNEL_ARGUMENTS if home == "torch" else _CHANNEL_ARGUMENTS
    given = arguments_of(
        node, ("input num_groups weight bias eps" if name == "group_norm" else names).split()
    )
    trains = given.get("training", given.get("use_input_stats", name != "batch_norm"))
    return given if trains is True and "input" in given else None


def _insert(like: Node, function: Callable[..., Any], *arguments: Any) -> Node:
    """A node before `like`, which counts as part of the same call in the user's model."""
    with like.graph.inserting_before(like):
        node = like.graph.call_function(function, arguments)
    node.meta = dict(like.meta)
    examples = torch.fx.map_arg(arguments, example_of)
    with torch.no_grad(), compiling.faking(examples):
        set_example(node, function(*examples))
    return node


def _swap(old: Node, new: Node) -> Node:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
    return new


def _part_from_bias(node: Node) -> None:
    convolve: Any = node.target
    if len(node.args) < 3 or tensor_of(node.args[2]) is None:
        return
    if example_of(node).dim() != int(name_of(node)[4]) + 2:  # it has no batch
        return
    with node.graph.inserting_before(node):
        bare = node.graph.call_function(convolve, (*node.args[:2], None, *node.args[3:]), node.kwargs)
    bare.meta = dict(node.meta)
    added = _insert(node, spellings.ADD_BIAS, bare, node.args[2], source_digest())
    compiling.rename_source(added, "bias")
    _swap(node, added)


def _keep_channels_last(node: Node) -> None:
    """For a call of `contiguous`. A convolution with channels-last weights would only undo it."""
    x = example_of(node)
    if node.op != "call_method" or node.kwargs or len(node.args) > 1 or x.dim() != 4:
        return
    source = example_of(node.all_input_nodes[0])
    if source is x or not source.is_contiguous(memory_format=torch.channels_last):  # no copy, or a needed one
        return
    if all(_is_channels_last_convolution(user) and node not in user.args[1:] for user in node.users):
        # Still a copy, since the model may overwrite the original. Inductor drops it.
        node.target, node.kwargs = "clone", {"memory_format": torch.channels_last}


def _respell_upsampling(node: Node) -> None:
    given, y = arguments_of(node, _INTERPOLATE_ARGUMENTS.split()), example_of(node)
    scales, x = given.get("scale_factor"), tensor_of(given.get("input"))
    if x is None or given.get("mode", "nearest") != "nearest" or not y.requires_grad:
        return
    times: list[Any] = list(scales) if isinstance(scales, list | tuple) else [scales] * (x.dim() - 2)
    if all(isinstance(n, int | float) and n in EXACT_SCALES for n in times):
        order = dim_order(list(map(compiling.size_hint, y.stride())))
        arguments = (given["input"], [int(n) for n in times], y.dtype, order, source_digest())
        _swap(node, _insert(node, spellings.UPSAMPLE, *arguments))


def _respell_relu(norm: Node) -> Node:
    """Returns the new result, or else `norm`."""
    writes = [user for user in norm.users if is_in_place(user) and user.args[0] is norm]
    relu = min(norm.users, default=None)
    # After `y.relu_()` as a statement, later users still name `y`.
    if (
        relu is None
        or name_of(relu) not in ("relu", "leaky_relu")
        or (len(norm.users) > 1 and relu not in writes)
        or not share_grad_mode(norm, relu)  # under no_grad, `relu_` lets the whole gradient through
    ):
        return norm
    slope = arguments_of(relu, ("input", "negative_slope")).get("negative_slope", 0.01)
    result = tensor_of(relu)
    if result is None or not result.requires_grad or not isinstance(slope, int | float):
        return norm
    others = [user for user in norm.users if user is not relu]
    if name_of(relu) == "relu":
        chosen = _swap(relu, _insert(relu, spellings.RELU, norm, source_digest()))
    else:  # it saves its result only when it works in place
        chosen = _swap(relu, _insert(relu, torch.nn.functional.leaky_relu, norm, slope))
    for user in others:
        user.replace_input_with(norm, chosen)
    return chosen


def _respell_max_pool(node: Node) -> None:
    y = tensor_of(node)
    if name_of(node) != "max_pool2d" or y is None or not y.requires_grad or y.dtype == torch.float64:
        return
    given = arguments_of(node, _POOL_ARGUMENTS.split())
    kernel, padding = _pair(given.get("kernel_size")), _pair(given.get("padding", 0))
    stride, ceil_mode = _pair(given.get("stride") or kernel), given.get("ceil_mode", False)
    usual = _pair(given.get("dilation", 1)) == [1, 1] and isinstance(ceil_mode, bool) and "input" in given
    if usual and kernel and stride and padding and kernel[0] * kernel[1] <= LARGEST_WINDOW:
        window = (kernel, stride, padding, ceil_mode)
        _swap(node, _insert(node, spellings.MAX_POOL, given["input"], *window, source_digest()))


def _pair(given: Any) -> list[int] | None:
    """None for a size that is symbolic."""
    numbers = list(given) if isinstance(given, list | tuple) else [given]
    return [numbers[0], numbers[-1]] if all(isinstance(number, int) for number in numbers) else None


def _respell_group_norm(node: Node, given: dict[str, Any], overwritten: set[Node]) -> Node:
    x, y = example_of(given["input"]), example_of(node)
    groups, eps = given.get("num_groups", x.shape[1]), given.get("eps", 1e-5)
    if given.get("running_mean") is not None or not (isinstance(groups, int) and isinstance(eps, float)):
        return node
    tensors = [given.get(name) for name in ("input", "weight", "bias")]
    tensors = [_insert(node, spellings.SNAPSHOT, t) if t in overwritten else t for t in tensors]
    # torch's result is often contiguous whatever the input, and a later `view` may rely on that.
    free = compiling.size_hint(x.stride(1)) == 1 and _ends_in_convolutions(node)
    order = None if free else dim_order(list(map(compiling.size_hint, y.stride())))
    arguments = (*tensors, groups, eps, y.dtype, order, source_digest())
    return _swap(node, _insert(node, spellings.GROUP_NORM, *arguments))


def _ends_in_convolutions(node: Node) -> bool:
    """Whether only channels-last convolutions see the result, through any elementwise ops."""
    waiting, seen = list(node.users), set()
    while waiting:
        if (user := waiting.pop()) in seen:
            continue
        seen.add(user)
        if name_of(user) in _ELEMENTWISE:
            waiting += user.users
        elif not _is_channels_last_convolution(user):
            return False
    return True


def _is_channels_last_convolution(node: Node) -> bool:
    result = tensor_of(node)
    if name_of(node) not in _CONVOLUTIONS or result is None:
        return False
    return compiling.size_hint(result.stride(1)) == 1
