"""What goes through memory only because Inductor cannot fuse its ops with our kernel."""

from torch.fx import Node

from schedulers.fuser import aten
from schedulers.fuser.aten import available_from
from schedulers.fuser.regions.boundary import Boundary
from schedulers.fuser.regions.region import Region
from schedulers.fuser.regions.repeating import MOST_RECOMPUTED, is_cheap_to_repeat


def inputs(boundary: Boundary) -> set[Node]:
    """Those that Inductor would work out inside its own reduction."""
    unstored = {
        available_from(node)
        for node, _ in boundary.inputs
        if not aten.is_stored(node) or _is_stored_in_parts(available_from(node))
    }
    return {node for node in unstored if not _is_made_earlier(node, boundary)}


def _is_stored_in_parts(node: Node) -> bool:
    """For a convolution of some of its channels, Inductor works out only those. Our kernel needs it whole."""
    others = [user for user in aten.final_users(node) if not aten.is_inlining(user)]
    return aten.is_pointwise(node) and bool(others) and all(_convolves_a_part(user, node) for user in others)


def _convolves_a_part(user: Node, whole: Node) -> bool:
    is_convolution = aten.op_of(user) is aten.aten.convolution
    return is_convolution and aten.elements_of(user.all_input_nodes[0]) < aten.elements_of(whole)


def _is_made_earlier(node: Node, boundary: Boundary) -> bool:
    """As a residual's gradient is: an earlier kernel stores a cast of it, and it is dear to repeat."""
    first = min(aten.final_users(node))
    is_for_another = first not in boundary.computed and aten.is_pointwise(first) and aten.is_stored(first)
    return is_for_another and not is_cheap_to_repeat(node)


def outputs(region: Region, boundary: Boundary) -> list[Node]:
    """Those that Inductor would use inside its own reduction's last pass, and never write."""
    return [
        node
        for node in boundary.outputs
        if region.is_normalized(node)
        and all(_follows(region, user) for user in aten.final_users(node) if user not in boundary.computed)
    ]


def leaves_a_pass(region: Region, boundary: Boundary) -> bool:
    """Whether a kernel of Inductor's must read the input again, to apply our statistics at once."""
    applied = [node for node in boundary.remaining if region.is_normalized(node) and not aten.is_view(node)]
    users = [user for node in applied for user in aten.final_users(node) if user not in region.members]
    return not any(region.is_normalized(n) for n in boundary.outputs) and any(
        _follows(region, u) for u in users
    )


def _follows(region: Region, user: Node) -> bool:
    """Whether Inductor could run it in the reduction's kernel, since it waits for nothing else."""
    if aten.op_of(user) is aten.aten.cat:  # each part is written straight into its place
        return True
    if not aten.is_pointwise(user):
        return False
    waiting, seen = list(user.all_input_nodes), set[Node]()
    while waiting and len(seen) < MOST_RECOMPUTED:
        node = available_from(waiting.pop())
        if node in seen or node in region.members or not region.ready < node or aten.is_constant(node):
            continue
        if aten.is_reduction(node) or not aten.is_inlining(node):
            return False
        seen.add(node)
        waiting += node.all_input_nodes
    return True
