"""Where in the user's model a node came from."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from heuristics import ReductionParams
from schedulers.fuser import aten
from schedulers.fuser.pre_autograd.dynamo_nodes import IN_PLACE_OPERATORS
from schedulers.fuser.reporting.decisions import Decision, Finding
from schedulers.torch_internals import compiling

# What torch adds to an op's name to tell its own versions apart.
_AFFIXES = re.compile(
    r"^_*(native_|cudnn_|fused_)?|(_legit|_functional|_no_stats|_forward|_backward|_data|_)+$"
)
# How Dynamo reached a model: by a variable, which may be another file's, a closure's or among the `*args`.
_WAY_TO_THE_MODEL = re.compile(
    r"^(.*\.(cell_contents|__self__|__globals__\['\w+'\])|G\['__import_\w+'\]\.\w+"
    r"|L\['(args|arguments|kwargs|named)'\]\[[\w']+\]|\w\['\w+'\])"
)
# These say nothing of what a region computes.
_CASTS = {"to", "float", "half", "bfloat16", "type", "type_as"}
_PLUMBING = _CASTS | {"contiguous", "clone", "getitem", "view", "reshape", "transpose", "permute", "flatten"}


def op_name(node: Node) -> str:
    """Of the function that the user called, such as "layer_norm"; for a backward node, of its forward."""
    name = _AFFIXES.sub("", compiling.source_name(node))
    return IN_PLACE_OPERATORS.get(name, name).removesuffix("_")


def kernel_name(seed: Node) -> str:
    name = re.sub(r"\W", "", op_name(seed), flags=re.ASCII)
    return f"fused_{name}_backward" if compiling.is_backward(seed) else f"fused_{name}"


def layer_of(node: Node) -> str:
    """Such as "layer1.0.bn1". Outside any module, the op's name."""
    return module_of(node) or op_name(node)


def module_of(node: Node) -> str:
    """Empty outside any module, and in the graph's own."""
    path = _WAY_TO_THE_MODEL.sub("", compiling.module_path(node).replace("getattr(", ""))
    path = re.sub(r"\._modules|\.__dict__|[)\]']", "", path)
    path = re.sub(r"\[|, ", ".", path)
    return re.sub(r"\._modules|\._orig_mod", "", path).strip(".")


def source_line(node: Node) -> str:
    """Such as "model.py:12": the innermost line of the call that is not in torch itself."""
    frames = re.findall(r'File "(.*?)", line (\d+)', compiling.stack_trace(node))
    libraries = (Path(torch.__file__).parent, Path(compiling.__file__).parent)
    users = [frame for frame in frames if not any(map(Path(frame[0]).is_relative_to, libraries))]
    return next((f"{Path(file).name}:{line}" for file, line in reversed(users)), "in torch")


def within(outer: str, layer: str) -> str:
    return f"{outer}.{layer}" if outer else layer


class Place(NamedTuple):
    """Of a graph in the whole model."""

    prefix: str
    """The name of the graph's own module."""
    modules: frozenset[str]
    """Those that it calls, by the graph's own names."""

    def name_of(self, layer: str) -> str:
        """In the whole model. An op that lies in none of the `modules` belongs to the graph's own."""
        return within(self.prefix, layer) if layer in self.modules else self.prefix or layer


def same_op(first: Node, second: Node) -> bool:
    return _identity(first) == _identity(second)


def _identity(node: Node) -> str:
    return compiling.source_call(node) or node.name


def finding(reductions: Sequence[Node], **decided: Any) -> Finding:
    """For the reductions of one call in the user's model."""
    first = reductions[0]
    source = aten.value_of(next(iter(first.all_input_nodes), None))  # another pass may have left it none
    shape, name = list(map(compiling.size_hint, getattr(source, "shape", ()))), op_name(first)
    if name in ("group_norm", "instance_norm") and len(shape) > 3:  # as the user has it, with whole channels
        shape[1:3] = [shape[1] * shape[2]]
    decision = Decision(layer_of(first), name, tuple(shape), taken="params" in decided, **decided)
    return Finding(decision, compiling.source_call(first))


def findings_of(
    members: Sequence[Node], params: ReductionParams, note: str, region: str, us: float, inductor_us: float
) -> dict[Node, Finding]:
    """For the reductions of a region that is taken. Its predicted times go to the first call alone."""
    calls: dict[Any, list[Node]] = {}
    for node in filter(aten.is_reduction, members):
        calls.setdefault(_identity(node), []).append(node)
    # Under autocast, a cast counts as part of the layer that wants it, such as a linear one.
    working = [
        n for n in members if not aten.is_view(n) and aten.op_of(n) is not aten.prims.convert_element_type
    ]
    others = {_identity(n): op_name(n) for n in working if compiling.source_call(n)}
    found: dict[Node, Finding] = {}
    for call, nodes in calls.items():
        fused = dict.fromkeys(
            name for other, name in others.items() if other != call and name not in _PLUMBING
        )
        times = {} if found else {"predicted_us": us, "predicted_inductor_us": inductor_us}
        taken = finding(nodes, fused=tuple(fused), reason=note, params=params, **times)
        found |= dict.fromkeys(nodes, taken._replace(region=region))
    return found


def inherited(node: Node) -> dict[str, Any]:
    """What a node that replaces this one keeps of it, for the report and for Inductor's logs."""
    kept = (
        "stack_trace",
        "nn_module_stack",
        "fwd_nn_module_stack",
        "from_node",
        "custom",
        "partitioner_tag",
        "source_fn_stack",
        "fwd_source_fn_stack",
    )
    return {key: node.meta[key] for key in kept if key in node.meta}
