"""Leaves one form of a softmax whose logits are scaled, where newer releases of Inductor work out two.

They choose between `(x - x.amax()) * scale` and the model's own form, by whether a whole row is finite. That
takes two more reductions. Under an exponential, the first form alone gives what the model gives in float64.
"""

from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from schedulers.fuser.aten import aten, op_of, prims, value_of
from schedulers.fuser.building import erase_unused
from schedulers.fuser.visit import Visit
from schedulers.torch_internals import joint_graphs


def keep_one_form(visit: Visit) -> Iterator[Node]:
    for choice in visit.graph.find_nodes(op="call_function", target=aten.where.self):
        if _chooses_a_form(choice) and not visit.settings.wrong_device(value_of(choice).device):
            yield choice
            choice.replace_all_uses_with(choice.all_input_nodes[1])
            erase_unused([choice])


def _chooses_a_form(choice: Node) -> bool:
    finite, stable, written = tuple[Any, ...](choice.args)
    if not joint_graphs.is_from_a_pattern(finite) or not _is_less_its_peak(written):
        return False
    is_whole_row = op_of(finite) is aten.logical_not and op_of(finite.args[0]) is aten.any
    is_stable = op_of(stable) in (aten.mul, aten.div) and _is_less_its_peak(stable.args[0])
    is_alike = value_of(stable).dtype == value_of(choice).dtype
    return is_whole_row and is_stable and is_alike and _feeds_an_exponential(choice)


def _is_less_its_peak(node: Any) -> bool:
    if (
        not isinstance(node, Node)
        or op_of(node) is not aten.sub
        or not isinstance(peak := node.args[1], Node)
    ):
        return False
    return op_of(peak) is aten.amax and peak.args[0] is node.args[0]


def _feeds_an_exponential(node: Node) -> bool:
    return any(
        op_of(user) is aten.exp or (op_of(user) is prims.convert_element_type and _feeds_an_exponential(user))
        for user in node.users
    )
