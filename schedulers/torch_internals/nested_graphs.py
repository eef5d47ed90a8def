"""torch's private API for compiling one small graph in the middle of another's compile."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext, tracing
from torch._inductor import compile_fx, config, lowering
from torch._inductor.codecache import PyCodeCache
from torch._inductor.fx_passes import joint_graph
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils.checkpoint import CheckpointPolicy

from schedulers.torch_internals import compiling

_compile_fx: Any = compile_fx
_config: Any = config
_joint_graph: Any = joint_graph

# Autograd tells its graphs apart by these names of their inputs.
FORWARD_INPUT, GRADIENT_INPUT = "primals", "tangents"
_TAG = "partitioner_tag"
_OF_VALUES = ("val", "tensor_meta", "eager_input_vals", "unbacked_bindings", "example_value", "desc")


@cache
def before_pattern_passes(function: Callable[[fx.Graph], None]) -> None:
    """Has Inductor call it on every whole graph, with backward or for inference, before it pads products."""

    def apply(graph: fx.Graph) -> int:
        function(graph.graph if isinstance(graph, fx.GraphModule) else graph)
        return 1  # so that the graph's code is written anew

    _joint_graph.pass_patterns.insert(0, SimpleNamespace(apply=apply))


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """With the defaults of those that were not given."""
    target: Any = node.target
    declared = target._schema.arguments
    given = {each.name: value for each, value in zip(declared, node.args, strict=False)}
    return {each.name: each.default_value for each in declared} | given | dict(node.kwargs)


def tangents_of(graph: fx.Graph) -> list[fx.Node]:
    """The gradients that backward is given."""
    return [node for node in graph.find_nodes(op="placeholder") if node.name.startswith(GRADIENT_INPUT)]


def move_to_forward(node: fx.Node) -> None:
    """For a node that autograd made, in the joint graph."""
    if node.meta.get(_TAG) == "is_backward":
        node.meta[_TAG] = "is_forward"


def meta_without_values(node: fx.Node) -> dict[str, Any]:
    """What a twin of other sizes can keep: where it came from, and how it is to be rounded."""
    return {key: value for key, value in node.meta.items() if key not in _OF_VALUES}


def is_saved(node: fx.Node) -> bool:
    return node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE


def call_as_it_is(op: Any) -> None:
    """Has Inductor call the op through the dispatcher."""
    lowering.make_fallback(op, warn=False)


@contextmanager
def own_fake_mode() -> Iterator[Any]:
    """What is traced inside has its own symbols, so it adds no guard to the compile around it."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    with (
        compiling.without_modes(),
        tracing(TracingContext(mode)),
        V.set_fake_mode(mode),
        _config.patch(benchmark_harness=False),
    ):
        yield mode


def symbol(mode: Any, hint: int) -> Any:
    made = mode.shape_env.create_symbol(hint, ConstantSource("rows"), DimDynamic.DYNAMIC)
    return mode.shape_env.create_symintnode(made, hint=hint)


def run_joint_passes(module: fx.GraphModule, examples: Sequence[Any]) -> None:
    _propagate(module, examples)
    _joint_graph.joint_graph_passes(module)
    _propagate(module, examples)


def lowered(module: fx.GraphModule, is_inference: bool, last_pass: Callable[[fx.Graph], None]) -> Any:
    """Takes the graph as far as Inductor's buffers. Its results may get any strides."""
    examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    module.graph.output_node().meta["user_visible_output_idxs"] = []
    _compile_fx.view_to_reshape(module)
    _propagate(module, examples)
    _compile_fx.record_original_output_strides(module)
    _compile_fx._recursive_post_grad_passes(module, is_inference=is_inference)
    last_pass(module.graph)
    module.recompile()
    graph = GraphLowering(module, examples, shape_env=V.fake_mode.shape_env, is_inference=is_inference)
    with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
        graph.run(*examples)
    return graph


def code_of(graph: Any) -> str:
    """The Python module that Inductor writes for what `lowered` gave."""
    with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
        return str(graph.codegen()[0].value)


def load(code: str) -> Callable[[list[Any]], Sequence[torch.Tensor]]:
    """Compiles the module's kernels. The result empties the list that it gets."""
    call: Callable[[list[Any]], Sequence[torch.Tensor]] = PyCodeCache.load(code).call
    return call


def _propagate(module: fx.GraphModule, examples: Sequence[Any]) -> None:
    with torch.no_grad():
        _compile_fx.fake_tensor_prop(module, examples)
