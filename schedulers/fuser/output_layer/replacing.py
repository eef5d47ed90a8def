"""The edit that puts one op in the place of an output layer, its loss and their gradients."""

import operator
from itertools import pairwise
from math import prod

import torch
from torch.fx import Node

from heuristics.slabs import slab_bounds
from schedulers.fuser import aten
from schedulers.fuser.aten import op_of, value_of
from schedulers.fuser.inductor_fixes.added_scatters import scatter_in
from schedulers.fuser.output_layer.around import Around, put_in_place_of
from schedulers.fuser.output_layer.maths import Writer
from schedulers.fuser.output_layer.members import Exit, Members, factors_of, reached, readers
from schedulers.fuser.output_layer.parts import Maths
from schedulers.fuser.output_layer.rows import shape_of, width_of
from schedulers.fuser.output_layer.scaling import Scaling
from schedulers.fuser.output_layer.slab_op import OUTPUT_LAYER, Layer, Wanted
from schedulers.ops.loss_operators import SCALED
from schedulers.runtime.slabs import sum_dtype
from schedulers.torch_internals import compiling, nested_graphs

MATHS = "schedulers_slab_maths"
_ATEN = aten.aten


def replace_with_slabs(members: Members, scaling: Scaling, slab_rows: int) -> Node:
    """Returns the op's node."""
    product = members.products[0]
    rows = prod(shape_of(product)[:-1])
    around, tensors = Around(product, min(members.exits)), dict[Node, int]()
    gradients, boost = _unscaled(members, scaling, around)
    writer = Writer(members, around, gradients)
    writer.graph.output(tuple(writer.value_for(*each) for each in members.exits.items()))

    def number(node: Node) -> int:
        return tensors.setdefault(node, len(tensors))

    products = []
    for left, matrix, bias in filter(None, map(factors_of, members.products)):
        factors = around.reshaped(left, [rows, shape_of(left)[-1]]), around.matrix(matrix), bias
        products.append([number(factor) for factor in factors if factor])
    inputs = [(number(node), by_rows) for node, by_rows in writer.given]
    wanted = []
    for node, exit in members.exits.items():
        transposed = exit.factor is not None and exit.factor is node.args[0]
        factor = (
            number(around.permuted(around.matrix(exit.factor), [1, 0] if transposed else [0, 1]))
            if exit.factor
            else None
        )
        wanted.append(_wanted(node, exit, members)._replace(factor=factor, transposed=transposed))
    lengths = (
        {b - a for a, b in pairwise(slab_bounds(rows, slab_rows))}
        if isinstance(rows, int)
        else {0, slab_rows}
    )
    maths = Maths(writer.graph, writer.inputs, max(lengths), len(lengths) == 1, members.depth)
    op = around.call(
        OUTPUT_LAYER, Layer(slab_rows, products, inputs, wanted, maths.digest).text, list(tensors)
    )
    op.meta[MATHS] = maths

    wholes = [around.call(operator.getitem, op, place) for place in range(len(wanted))]
    for node in reached(wholes, lambda node: node.all_input_nodes):
        nested_graphs.move_to_forward(node)

    for (node, exit), whole in zip(members.exits.items(), wholes, strict=True):
        around.move_to(node)
        if scaling.seed and node in scaling.scaled:
            scale = around.reshaped(around.widened(scaling.seed), [])
            scale = around.call(_ATEN.div.Tensor, scale, boost) if boost else scale
            if exit.kind == "columns" and not _is_returned(node):
                # Inductor would put this off until the gradient is used, and keep the wide sum.
                whole = around.call(SCALED.op, whole, scale, value_of(node).dtype, None, None)
            else:
                whole = around.call(_ATEN.mul.Tensor, around.widened(whole), scale)
        node.replace_all_uses_with(_finished(whole, node, exit, members, around))
    for node in members.nodes:
        for query in set(node.users) - set(readers(node)):  # the size of a tensor that will not exist
            around.move_to(query)
            put_in_place_of(query, around.size(compiling.expression(value_of(query))))
    product.graph.eliminate_dead_code()
    return op


def _unscaled(members: Members, scaling: Scaling, around: Around) -> tuple[dict[Node, Node], Node | None]:
    """The gradients that slabs get in place of backward's, and any factor that these have been given."""
    if scaling.seed is None:
        return {}, None
    twins = around.at_seed_one(scaling)
    gradients = {node: twins[node] for node in sorted(members.inputs) if node in twins}
    boost = None
    if any(getattr(value_of(node), "dtype", None) == torch.float16 for node in members.nodes):
        boost = around.boost_for(list(gradients.values()))
        for node, twin in gradients.items():
            boosted = around.call(_ATEN.mul.Tensor, around.widened(twin), boost)
            gradients[node] = around.converted(boosted, value_of(twin).dtype)
    return gradients, boost


def _wanted(node: Node, exit: Exit, members: Members) -> Wanted:
    kind, dtype = exit.kind, value_of(node).dtype
    width = aten.elements_of(node) if kind == "total" else width_of(exit.source, members.places[exit.source])
    dtype = dtype if kind in ("rows", "times") else sum_dtype(dtype)
    name = str(dtype).removeprefix("torch.")
    return Wanted("rows", 1, name) if kind == "reduced" else Wanted(kind, width, name)


def _finished(whole: Node, node: Node, exit: Exit, members: Members, around: Around) -> Node:
    """The value of `node`, from the op's result."""
    place = members.places[exit.source]
    if exit.kind == "rows":
        whole = around.from_rows(whole, place, shape_of(node))
    elif exit.kind == "reduced":
        shape = [n if dim in place.dims else 1 for dim, n in enumerate(shape_of(exit.source))]
        named = {name: value for name, value in node.kwargs.items() if name != "dtype"}
        whole = around.call(node.target, around.from_rows(whole, place, shape), *node.args[1:], **named)
    return around.converted(around.reshaped(whole, shape_of(node)), value_of(node).dtype)


def _is_returned(node: Node) -> bool:
    """Whether the graph only casts it, takes a view of it or scatters into it, on the way out."""

    def passes_on(user: Node) -> bool:
        return aten.is_view(user) or op_of(user) is aten.prims.convert_element_type or bool(scatter_in(user))

    return all(user.op == "output" or (passes_on(user) and _is_returned(user)) for user in node.users)
