"""Has autograd save only a loss's logits and a few values for each row, and work out all else again.

By itself it may save log-probabilities too, if many ops lie between them and the logits. The forward would
then need a second pass to write them.
"""

from collections.abc import Iterator

from torch.fx import Node
from torch.fx.node import map_arg

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of
from schedulers.fuser.visit import Visit
from schedulers.fuser.with_autograd.rows import MOST_FOLLOWED, reached, sums_of_long_rows
from schedulers.torch_internals import joint_graphs


def save_only_logits(visit: Visit) -> Iterator[Node]:
    totals = [total for total in sums_of_long_rows(visit) if aten.is_part_of_a_softmax(total)]
    backward = joint_graphs.after_gradients(visit.graph) if totals else set()
    for total in totals:
        if backward and total not in backward and (nodes := _worked_out_again(total, backward)):
            for node in nodes:
                joint_graphs.work_out_again(node)
            yield total


def _worked_out_again(total: Node, backward: set[Node]) -> list[Node]:
    size = aten.elements_of(total.all_input_nodes[0])

    def is_between(node: Node) -> bool:
        follows = aten.is_pointwise(node) or aten.is_view(node)
        return follows and node not in backward and aten.elements_of(node) >= size

    def is_stored(node: Node) -> bool:
        users = (user for user in aten.final_users(node) if user not in backward)
        return not all(
            aten.is_pointwise(u) or aten.is_reduction(u) or op_of(u) is aten.aten.gather for u in users
        )

    def source(node: Node) -> list[Node]:
        """The way back to the logits ends where it would cost more memory to go on."""
        large = [arg for arg in aten.tensor_arguments(node) if aten.elements_of(arg) >= size]
        goes_on = len(large) == 1 and is_between(large[0]) and not is_stored(large[0])
        return large if goes_on and _is_from_one_tensor(large[0], size) else []

    before = reached(total.all_input_nodes, source)
    after = reached(before, lambda node: filter(is_between, node.users))
    if len(after) >= MOST_FOLLOWED or any(map(is_stored, after)):  # such as an attention's probabilities
        return []
    read = [node for node in after if not backward.isdisjoint(node.users)]
    return _with_twins(
        reached(read, lambda node: (arg for arg in node.all_input_nodes if arg in after)), after
    )


def _with_twins(nodes: list[Node], among: list[Node]) -> list[Node]:
    """Autograd merges equal nodes into the first of them, and heeds only that one's mark."""
    firsts, twins = dict[str, Node](), dict[Node, Node]()
    for node in sorted(among):
        spelling = repr((node.target, map_arg(node.args, lambda arg: twins.get(arg, arg)), node.kwargs))
        twins[node] = firsts.setdefault(spelling, node)
    return list(dict.fromkeys([*nodes, *(twins[node] for node in nodes)]))


def _is_from_one_tensor(node: Node, size: int) -> bool:
    """And from one whose elements are no wider."""
    large = [arg for arg in aten.tensor_arguments(node) if aten.elements_of(arg) >= size]
    return len(large) == 1 and aten.value_of(large[0]).itemsize <= aten.value_of(node).itemsize
