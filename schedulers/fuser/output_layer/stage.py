"""The stage `output_layer`: where slabs pay, and what else they need."""

from collections.abc import Iterator
from math import prod
from typing import Any

from torch import Tensor
from torch.fx import Node

from heuristics import slabs
from heuristics.device import MAX_ACCESS_BYTES
from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, value_of
from schedulers.fuser.output_layer import rows, slab_op
from schedulers.fuser.output_layer.maths import takes_a_number
from schedulers.fuser.output_layer.members import Members, Unsuited, factors_of, members_around
from schedulers.fuser.output_layer.parts import compile_parts
from schedulers.fuser.output_layer.replacing import MATHS, replace_with_slabs
from schedulers.fuser.output_layer.rows import has_tensors, shape_of
from schedulers.fuser.output_layer.scaling import scaling_of
from schedulers.fuser.reporting import origins
from schedulers.fuser.reporting.decisions import Decision, Finding
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling

NAME = "output_layer"
# The hidden states and their gradient stay whole, so slabs save memory only if logits are wider than both.
LEAST_WIDENING = 2


def put_in_slabs(visit: Visit) -> Iterator[Node]:
    """For the graph that has both the forward and the backward, or for one that needs no gradient."""
    seen: set[Node] = set()
    for product in [node for node in visit.graph.nodes if _may_give_logits(node, visit)]:
        if product in seen or not product.users:
            continue
        layer, card = _layer_of(product), visit.settings.card_for(value_of(product).device)
        count = prod(value_of(product).shape[:-1])
        if isinstance(count, int) and count <= slabs.wanted_rows(layer._replace(gradient_itemsize=0), card):
            continue
        try:
            if not (members := members_around(product)):
                continue
            seen.update(members.products)
            scaling, layer = scaling_of(members), _with_gradients(layer, members)
            _check(members)
            # With dynamic shapes this is a guard, so the graph is compiled again when a length crosses it.
            if count >= (fewest := slabs.fewest_rows(layer, card)):
                choose = slabs.slab_rows if isinstance(count, int) else slabs.wanted_rows
                yield replace_with_slabs(members, scaling, choose(layer, card))
                continue
            reason = f"with fewer than {fewest:,} rows, slabs would be slower or need more memory"
        except Unsuited as refusal:
            reason = str(refusal)
        if layer.rows > slabs.wanted_rows(layer, card):
            where = origins.layer_of(product), origins.op_name(product), (layer.rows, layer.width)
            left = Decision(*where, taken=False, reason=f"it does not run in slabs: {reason}")
            visit.findings[product.name] = Finding(left, "")


def compile_slabs(visit: Visit) -> Iterator[Node]:
    """After autograd, so that a hit in Inductor's cache skips it. It finishes what `put_in_slabs` began."""
    for node in visit.graph.find_nodes(op="call_function", target=slab_op.OUTPUT_LAYER):
        code, values = compile_parts(node.meta[MATHS], visit.settings)
        node.update_arg(0, slab_op.read(str(node.args[0]))._replace(code=code, values=values).text)
    return iter(())


def _may_give_logits(node: Node, visit: Visit) -> bool:
    if not factors_of(node) or compiling.is_backward(node) or not compiling.writes_python():
        return False
    if not compiling.is_plain_fake(value_of(node)) or visit.settings.wrong_device(value_of(node).device):
        return False
    layer = _layer_of(node)
    return (
        value_of(node).is_floating_point()
        and layer.rows > 1
        and layer.width > LEAST_WIDENING * layer.depth > 0
    )


def _layer_of(product: Node) -> slabs.OutputLayer:
    logits, matrix = value_of(product), value_of(product.args[-1])
    count, depth, width = map(compiling.size_hint, (prod(logits.shape[:-1]), *matrix.shape[-2:]))
    return slabs.OutputLayer(count, depth, width, logits.element_size())


def _with_gradients(layer: slabs.OutputLayer, members: Members) -> slabs.OutputLayer:
    kinds = [exit.kind for exit in members.exits.values() if exit.factor]
    weight: Any = members.products[0].args[-1]
    while aten.is_view(weight) or op_of(weight) is aten.prims.convert_element_type:
        weight = weight.all_input_nodes[0]
    # Under autocast, the weight is wider than the product's copy of it.
    itemsize = max(layer.itemsize, value_of(weight).element_size()) if "columns" in kinds else 0
    return layer._replace(products=len(members.products) + len(kinds), gradient_itemsize=itemsize)


def _check(members: Members) -> None:
    """Raises `Unsuited` for what the edit cannot do, or for what would then cost more memory."""
    product, nodes = members.products[0], members.nodes
    if any(map(compiling.is_checkpointed, members.products)):
        raise Unsuited("it is inside a checkpoint, which saves less than the weight's gradient")
    if any(compiling.context_of(node) != compiling.context_of(product) for node in nodes):
        raise Unsuited("its loss runs on another stream, or allocates from another pool")
    if any(_is_misaligned(value_of(each.args[-1])) for each in members.products):
        raise Unsuited("the weight's rows are not aligned, and Inductor pads it for cuBLAS")
    placed = [*members.places.items(), *(key for key, is_in in members.beside.items() if is_in)]
    sizes = compiling.SizeNodes(product.graph)
    for node, place in placed:
        try:
            for size in (*shape_of(node), *(number for cut in place.cuts for number in cut)):
                sizes.builder(size)
        except ValueError as error:
            raise Unsuited(str(error)) from None
        numbers = [value_of(arg) for arg in node.all_input_nodes if not has_tensors(arg)]
        if not takes_a_number(node) and not all(map(compiling.is_known_integer, numbers)):
            raise Unsuited(f"{origins.op_name(node)} takes a number that is only known as the graph runs")
        for arg, need in ({} if node in members.products else rows.needs_of(node, place) or {}).items():
            if not members.has(arg, need) and not _is_read_in_place(arg, need, members):
                raise Unsuited(
                    f"{origins.op_name(node)} would need a copy of a tensor as large as the logits"
                )


def _is_misaligned(matrix: Tensor) -> bool:
    row_bytes = max(map(compiling.size_hint, matrix.stride()[-2:])) * matrix.element_size()
    return matrix.is_cuda and row_bytes % MAX_ACCESS_BYTES > 0


def _is_read_in_place(node: Node, need: rows.Need, members: Members) -> bool:
    """Or is narrow, so that a copy costs nothing."""
    added = len(need.shape or ()) and len(need.shape or ()) - len(shape_of(node))
    if not members.is_wide(node, rows.Place(tuple(dim - added for dim in need.place.dims))):
        return True
    in_order = not need.shape and not need.place.cuts and need.place.dims[-1] < len(shape_of(node)) - 1
    return in_order and node.op == "placeholder" and bool(value_of(node).is_contiguous())
