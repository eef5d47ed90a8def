"""Work out a size that varies from the graph's inputs. Asking a tensor for it would count as a use of it."""

from collections.abc import Iterator

from torch.fx import Node

from schedulers.fuser.aten import aten, value_of
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import compiling


def take_from_inputs(visit: Visit) -> Iterator[Node]:
    graph, sizes = visit.graph, compiling.SizeNodes(visit.graph)
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        tensor = node.all_input_nodes[0]
        if tensor.op == "placeholder" or visit.settings.wrong_device(value_of(tensor).device):
            continue
        try:
            build = sizes.builder(compiling.expression(value_of(node)))
        except ValueError:  # it depends on data
            continue
        with graph.inserting_before(node):
            size = build()
        if isinstance(size, Node):
            yield node
            node.replace_all_uses_with(size)
            graph.erase_node(node)
