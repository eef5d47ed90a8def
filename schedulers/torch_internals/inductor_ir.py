"""Inductor's private API for turning a graph into buffers and calls. Importing this takes seconds."""

import os
from collections.abc import Callable, Mapping, Sequence
from math import gcd
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import TracingContext, detect_fake_mode
from torch._inductor import compile_fx, ir, lowering
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.cache_dir_utils import triton_cache_dir
from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree

from heuristics.device import MAX_ACCESS_BYTES
from schedulers.torch_internals.compiling import expression, is_backward_graph, is_training_forward, size_hint

_ir: Any = ir
_compile_fx: Any = compile_fx


def lower_with(op: Any, function: Callable[..., Any]) -> None:
    lowering.register_lowering(op, type_promotion_kind=None)(function)


def current_node() -> Any:
    """The one that is being lowered."""
    return V.graph.current_node


def returned_results(node: fx.Node) -> dict[int, int]:
    """The bytes of each of its results that only the caller of the compiled function gets, by number."""
    returned = V.graph.user_visible_output_strides
    found: Any = {
        part.args[1]: part.meta["val"] for part in node.users if part in returned and len(part.users) == 1
    }
    return {number: size_hint(value.numel()) * value.element_size() for number, value in found.items()}


def turns_convolutions(graph: fx.Graph) -> bool:
    """Whether Inductor will run channels-last a convolution that was not traced so."""
    if all(map(_is_channels_last, _convolutions(graph))):
        return False
    infers = not (is_training_forward(graph) or is_backward_graph(graph))
    module: Any = graph.owning_module
    return bool(GraphLowering.decide_layout_opt(module, is_inference=infers))


def _convolutions(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default))


def _is_channels_last(node: fx.Node) -> bool:
    return size_hint(node.meta["val"].stride(1)) == 1


def keep_layouts_of_channels_last_graph() -> None:
    """Near a convolution, Inductor saves every 4-D tensor for backward as channels-last NCHW.

    A model that was traced channels-last gains nothing by that, and a tensor that it has permuted to NHWC,
    such as a layer norm's mean, would get its height and width swapped.
    """
    graph: Any = V.graph
    if not graph.nodes_prefer_channels_last:
        return
    convolutions = _convolutions(graph.module.graph)
    if all(map(_is_channels_last, convolutions)):
        graph.nodes_prefer_channels_last &= {arg for node in convolutions for arg in node.all_input_nodes}


def fixed_strides(tensor: Any) -> tuple[int, ...] | None:
    """None if Inductor has yet to choose them."""
    if not _ir.is_storage_and_layout(tensor):
        return None
    _, layout = _ir.as_storage_and_layout(tensor, freeze=False)
    return None if isinstance(layout, _ir.FlexibleLayout) else tuple(map(size_hint, layout.stride))


def in_memory(tensor: Any, order: Sequence[int] | None) -> Any:
    """As a buffer or a view of one: as it lies, or else with its dimensions in `order`, outermost first."""
    if order and not _ir.is_storage_and_layout(tensor):
        tensor.realize()
    if order and _ir.is_storage_and_layout(tensor) and fixed_strides(tensor) is None:
        ranks = [len(order) - 1 - order.index(dim) for dim in range(len(order))]
        tensor = _ir.ExternKernel.require_stride_order(tensor, ranks)
    tensor = _ir.ExternKernel.realize_input(tensor)
    _ir.as_storage_and_layout(tensor, freeze=True)
    return tensor


def with_strides(tensor: Any, strides: Sequence[Any]) -> Any:
    """As a buffer or a view of one. It is copied only if it already lies in another way."""
    return _ir.ExternKernel.require_exact_strides(tensor, list(map(expression, strides)), allow_padding=False)


def stored_by_rows(tensor: Any) -> Any:
    """As a buffer or a view of one, with its dimensions in their own order in memory."""
    return _ir.ExternKernel.require_stride_order(tensor, [*reversed(range(len(tensor.get_size())))])


def sum_written_out(most_terms: int, *arguments: Any) -> Any:
    """Takes a sum's arguments. Up to that many terms become additions, which fuse like other ones."""
    with _compile_fx.config.patch(unroll_reductions_threshold=most_terms + 1):
        return lowering.lowerings[torch.ops.aten.sum.dim_IntList](*arguments)


def written_side_by_side(parts: Sequence[Any], dim: int) -> Any:
    """A concatenation in which each part's own kernel writes its share."""
    return _ir.TensorBox(_ir.ConcatKernel.create(parts, dim))


def described(tensor: Any) -> tuple[tuple[int, ...], torch.dtype, tuple[int, ...], int]:
    """Its shape, type, strides and alignment."""
    layout = _ir.as_storage_and_layout(tensor)[1]
    alignment = gcd(size_hint(layout.offset) * layout.dtype.itemsize, MAX_ACCESS_BYTES)
    return tuple(map(size_hint, layout.size)), layout.dtype, tuple(map(size_hint, layout.stride)), alignment


def tuning_mode() -> str | None:
    """Of the graph that is being compiled, by torch.compile's name. None if it may not time kernels."""
    config = _compile_fx.config
    if not config.max_autotune or config.deterministic or torch.are_deterministic_algorithms_enabled():
        return None
    return "max-autotune" if config.triton.cudagraphs else "max-autotune-no-cudagraphs"


def compile_pool() -> Any:
    """Inductor's processes for compiling kernels, if it has any. They take seconds to start."""
    pool_has_started()  # which asks them for a sign of life, unless there may be none
    return (
        AsyncCompile.process_pool()
        if _compile_fx.config.compile_threads != 1 and AsyncCompile._ready_future
        else None
    )


def use_inductors_triton(device: torch.device) -> None:
    """Gives Triton the assembler and the cache that Inductor gives it in its workers, and later here.

    Otherwise what was compiled there would not be found here, and would be compiled again.
    """
    _set_triton_ptxas_path()
    os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(device.index))


def pool_has_started() -> bool:
    return bool(AsyncCompile.use_process_pool())


def lay_out(graph: fx.GraphModule, examples: Sequence[Any], **named: Any) -> list[tuple[Any, ...] | None]:
    """Takes a graph from autograd as far as Inductor's choice of layouts. Returns its results' strides."""
    kinds = {name: named.get(name, False) for name in ("is_inference", "is_backward")}
    _compile_fx.view_to_reshape(graph)
    with torch.no_grad():
        mode = _compile_fx.fake_tensor_prop(graph, examples)
    _compile_fx.record_original_output_strides(graph)
    with V.set_fake_mode(mode):
        _compile_fx._recursive_post_grad_passes(graph, is_inference=kinds["is_inference"])
        lowered = GraphLowering(graph, examples, shape_env=mode.shape_env, **kinds)
        with V.set_graph_handler(lowered), V.set_extern_kernel_nodes([]):
            lowered.run(*examples)
            strides = [
                tuple(map(size_hint, output.get_layout().stride))
                if isinstance(output, _ir.IRNode) and output.has_tensor_output()
                else None
                for output in lowered.graph_outputs
            ]
    # Backward is compiled for the layouts in which forward leaves what it saves.
    if (context := TracingContext.try_get()) and context.output_strides is not None:
        context.output_strides.extend(strides)
    return strides


def compile_without_code(module: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Goes as far as Inductor's choice of layouts. The result gives fake tensors, and computes nothing."""

    def lower(graph: fx.GraphModule, examples: Sequence[Any], **named: Any) -> Any:
        results = fx.map_arg(graph.graph.output_node().args[0], lambda node: node.meta.get("val"))
        lay_out(graph, examples, **named)

        def run(*arguments: Any) -> Any:
            with detect_fake_mode(arguments) or FakeTensorMode(allow_non_fake_inputs=True):
                return pytree.tree_map_only(torch.Tensor, _blank, list(results))  # type: ignore[arg-type]

        return make_boxed_func(run)

    return _compile_fx.compile_fx(module, inputs, inner_compile=lower, config_patches=dict(options))


def _blank(like: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
