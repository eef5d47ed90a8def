"""Make the backward of a pooling need less of its input."""

from collections.abc import Iterator
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, shape_of, value_of
from schedulers.fuser.building import Builder, erase_unused
from schedulers.fuser.regions import moves
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling, joint_graphs, max_pool

_ATEN = aten.aten
# A norm and its activation take about a dozen nodes.
MOST_FOLLOWED = 32


def forget_averaged_inputs(visit: Visit) -> Iterator[Node]:
    """torch saves an average pool's input only for its shape and strides, which a blank tensor has too."""
    for node in visit.graph.find_nodes(op="call_function", target=_ATEN.avg_pool2d_backward.default):
        image, sizes = value_of(node.args[1]), compiling.SizeNodes(visit.graph)
        if not compiling.is_plain_fake(image) or visit.settings.wrong_device(image.device):
            continue
        try:
            lists = [
                [sizes.builder(compiling.expression(n)) for n in ns] for ns in (image.shape, image.stride())
            ]
        except ValueError:  # they do not follow from the graph's inputs
            continue
        with visit.graph.inserting_before(node):
            layout = [[build() for build in builders] for builders in lists]
        blank = Builder(node).call(
            _ATEN.empty_strided.default, *layout, dtype=image.dtype, device=image.device
        )
        node.update_arg(1, blank)
        yield node


def add_up_at_the_maxima(visit: Visit) -> Iterator[Node]:
    """Only the elements that won a max pool have a gradient, so a norm's sums in backward need only those.

    Backward picks them from the norm's input. It then works out each element's gradient once, not twice.
    """
    unpools = visit.graph.find_nodes(op="call_function", target=max_pool.UNPOOL)
    late = joint_graphs.after_gradients(visit.graph) if unpools else set()
    for unpool in unpools:
        offsets: Any = unpool.args[1]
        is_plain = moves.is_move(unpool) and not compiling.is_checkpointed(offsets)
        sums = _sums_of(unpool, late) if is_plain else []
        terms = _behind([total.all_input_nodes[0] for total in sums], unpool)
        images = [node for node in terms if node is not unpool and not _is_elementwise(node, unpool)]
        if len(images) != 1 or len(terms) > MOST_FOLLOWED or shape_of(image := images[0]) != shape_of(unpool):
            continue
        if image in late or not image < offsets or not value_of(image).is_floating_point():
            continue
        if compiling.size_hint(value_of(image).stride(-3)) != 1:  # each load would then be of one element
            continue
        # Saved by the forward, they would take memory that torch does not.
        winners = Builder(min(sums)).call(max_pool.WINNERS, image, offsets, *unpool.args[3:])
        for total in sums:
            total.update_arg(
                0, _pooled(total.all_input_nodes[0], {unpool: unpool.args[0], image: winners}, total)
            )
        erase_unused(node for node in terms if node is not image)
        yield winners


def _sums_of(unpool: Node, late: set[Node]) -> list[Node]:
    """The sums over whole images whose terms are the gradient times something of the forward."""
    linear, waiting, sums = {unpool}, set(unpool.users), []
    while waiting and len(linear) < MOST_FOLLOWED:
        waiting.remove(node := min(waiting))
        rank = value_of(unpool).dim()
        if op_of(node) is _ATEN.sum and {rank - 2, rank - 1} <= set(aten.reduced_dims(node)):
            sums.append(node)
        elif _is_linear(node, linear, late) and shape_of(node) == shape_of(unpool):
            linear.add(node)
            waiting.update(node.users)
    return sums


def _is_linear(node: Node, linear: set[Node], late: set[Node]) -> bool:
    if any(arg in late and arg not in linear for arg in node.all_input_nodes):
        return False
    if op_of(node) is _ATEN.where:
        return node.args[0] not in linear and all(arg in linear or _is_zero(arg) for arg in node.args[1:])
    scales = (
        op_of(node) in (_ATEN.mul, aten.prims.convert_element_type) and value_of(node).is_floating_point()
    )
    return scales and sum(arg in linear for arg in node.args) == 1


def _is_zero(node: Any) -> bool:
    return aten.is_constant(node) and node.args[-1] == 0


def _is_image(node: Node) -> bool:
    return aten.elements_of(node) > 0 and any(extent != 1 for extent in shape_of(node)[-2:])


def _is_elementwise(node: Node, like: Node) -> bool:
    return (aten.is_pointwise(node) or op_of(node) is _ATEN.alias) and shape_of(node) == shape_of(like)


def _behind(terms: list[Node], unpool: Node) -> set[Node]:
    """All that varies from pixel to pixel in them."""
    found, waiting = set[Node](), list(terms)
    while waiting and len(found) <= MOST_FOLLOWED:
        if (node := waiting.pop()) not in found and _is_image(node):
            found.add(node)
            waiting += node.all_input_nodes if _is_elementwise(node, unpool) else ()
    return found


def _pooled(node: Node, known: dict[Node, Any], before: Node) -> Node:
    """The same arithmetic, on one element for each window."""
    if node not in known and _is_image(node):
        arguments = map_arg(node.args, lambda arg: _pooled(arg, known, before))
        known[node] = Builder(before).call(node.target, *arguments, **node.kwargs)
    result: Node = known.get(node, node)
    return result
