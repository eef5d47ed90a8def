"""Which values could be turned channels-last with nobody able to tell."""

from torch.fx import Graph, Node

from schedulers.fuser.pre_autograd.convolutions import ADD_BIAS
from schedulers.fuser.pre_autograd.dynamo_nodes import name_of, tensor_of
from schedulers.torch_internals import compiling

# These take any layout, and their result has their input's or the one that was traced.
_INDIFFERENT = """add sub mul div truediv relu relu6 leaky_relu silu gelu mish elu sigmoid tanh hardtanh
    hardswish dropout to float square pow clamp conv1d conv2d conv3d avg_pool2d max_pool2d adaptive_avg_pool2d
    mean sum batch_norm group_norm instance_norm""".split()  # noqa: SIM905


def free_to_turn(graph: Graph) -> set[Node]:
    """A `view`, or the graph's caller, may rely on the strides that were traced. So may any unknown op."""
    free: set[Node] = set()
    for node in reversed(graph.nodes):
        if all(_is_indifferent(user) and (user in free or _stays(user, node)) for user in node.users):
            free.add(node)
    return free


def _is_indifferent(node: Node) -> bool:
    return name_of(node) in _INDIFFERENT or node.target is ADD_BIAS


def _stays(user: Node, value: Node) -> bool:
    """Whether the user's result lies as it was traced, even if `value` is turned."""
    result, given = tensor_of(user), tensor_of(value)
    if result is None or given is None:
        return False
    if name_of(user) in ("mean", "sum"):  # torch lays those out afresh
        return result.is_contiguous()
    # It is channels-last already. With one channel, its strides would not say.
    has_channels = result.dim() == given.dim() > 2 and compiling.size_hint(result.shape[1]) > 1
    return has_channels and compiling.size_hint(result.stride(1)) == 1
