"""torch's private API for graphs that are being compiled. Importing this takes seconds."""

import inspect
import operator
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache, reduce
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import sympy
import torch
from torch import fx
from torch._guards import CompileContext, compile_context, detect_fake_mode
from torch._inductor import config, inductor_prims, lowering
from torch._inductor.codegen.triton import TritonOverrides
from torch._inductor.fx_passes import joint_graph, post_grad
from torch._inductor.runtime.autotune_cache import AutotuneCacheArtifact
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.compiler._cache import CacheArtifactManager
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.functions import FloorDiv
from torch.utils.checkpoint import CheckpointPolicy

from schedulers.torch_internals import max_pool

# The most nodes in a row that one of Inductor's patterns puts in: those of its softmax.
LONGEST_PATTERN = 8
# Inductor's options that promise more of a result's bits than our kernels do, each with its value when off.
_PROMISES = {
    "numerics": "default",
    "eager_numerics.division_rounding": False,
    "eager_numerics.disable_ftz": False,
    "eager_numerics.use_pytorch_libdevice": False,
}
_DRAWS_SINGLY = "schedulers_draws_singly"


def prims() -> Any:
    """With Inductor's own, which exist once it is imported."""
    return torch.ops.prims


def pooling_prims() -> list[Any]:
    return [inductor_prims._low_memory_max_pool_with_offsets.overloadpacket, max_pool.POOL.overloadpacket]


# Tensors and sizes


def is_plain_fake(tensor: Any) -> bool:
    return type(tensor) is FakeTensor and tensor.layout == torch.strided and not tensor.is_nested


def expression(number: Any) -> Any:
    """An int, or the sympy expression of a symbolic one."""
    value = number.node.expr if isinstance(number, torch.SymInt) else number
    return int(value) if isinstance(value, sympy.Integer) else value


def size_hint(number: Any) -> int:
    """Its value in the call being traced, with no guard on it. 0 if it depends on data."""
    if isinstance(number, torch.SymInt):
        return int(number.node.hint or 0)
    if isinstance(number, int) or number.is_number:
        return int(number)
    shape_env: Any = V.fake_mode.shape_env
    value = number.xreplace(shape_env.backed_var_to_val)
    return int(value) if value.is_number else 0


def is_known_integer(value: Any) -> bool:
    return isinstance(value.node.hint if isinstance(value, torch.SymInt) else value, int)


def without_modes() -> AbstractContextManager[Any]:
    """Tensors made inside are real, even while fake ones are being traced."""
    guard: AbstractContextManager[Any] = _disable_current_modes()
    return guard


def faking(examples: Any) -> Any:
    """The mode that these fake tensors belong to."""
    own = (leaf.fake_mode for leaf in pytree.tree_leaves(examples) if isinstance(leaf, FakeTensor))
    return next(own, None) or detect_fake_mode() or V.fake_mode


def fake_result(node: fx.Node) -> Any:
    arguments, named = fx.map_arg((node.args, node.kwargs), lambda arg: arg.meta["val"])
    with detect_fake_mode(arguments) or V.fake_mode:
        return cast(Any, node.target)(*arguments, **named)


def rounded_copy(node: fx.Node) -> fx.Node:
    """A new node with the value of a 16-bit one, which Inductor rounds even where it does not store it."""
    with node.graph.inserting_after(node):
        copy = node.graph.call_function(torch.ops.aten.mul.Tensor, (node, 1))
    copy.meta = {key: node.meta[key] for key in ("val", "custom") if key in node.meta}
    copy.meta["low_precision_pointwise_barrier"] = True
    return copy


class StandIns:
    """Gives each tensor a fake twin: on a GPU if there is one, else on the CPU, where autograd can run."""

    def __init__(self) -> None:
        self._mode = detect_fake_mode() or FakeTensorMode(allow_non_fake_inputs=True)
        self._twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._twins:
            device = "cpu" if not torch.cuda.is_available() else tensor.device if tensor.is_cuda else "cuda"
            with self._mode:
                length = tensor.untyped_storage().nbytes() // tensor.element_size()
                blank = torch.empty(length, dtype=tensor.dtype, device=device)
                twin = blank.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
                twin = torch.nn.Parameter(twin, False) if isinstance(tensor, torch.nn.Parameter) else twin
            self._twins[id(tensor)] = tensor, twin.requires_grad_(tensor.requires_grad)
        return self._twins[id(tensor)][1]


class SizeNodes:
    """Makes nodes that work out symbolic sizes from a graph's inputs."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph, self._sources = graph, dict[Any, tuple[fx.Node, int | None]]()
        for node in graph.find_nodes(op="placeholder"):
            value = node.meta.get("val")
            if isinstance(value, torch.SymInt):
                self._sources[expression(value)] = (node, None)
            for dim, extent in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
                self._sources.setdefault(expression(extent), (node, dim))

    def builder(self, size: Any) -> Callable[[], Any]:
        """What inserts the nodes. Raises a ValueError first if it could not."""
        if isinstance(size, int | sympy.Integer):
            return lambda: int(size)
        if size in self._sources:
            node, dim = self._sources[size]
            return lambda: node if dim is None else self._call(torch.ops.aten.sym_size.int, node, dim)
        parts, function = size.args, {sympy.Add: operator.add, sympy.Mul: operator.mul}.get(size.func)
        if isinstance(size, FloorDiv):
            function = operator.floordiv
        elif size.is_Pow and size.exp.is_Integer and size.exp > 0:
            parts, function = [size.base] * int(size.exp), operator.mul
        if function is None:
            raise ValueError(f"the size {size} does not follow from the graph's inputs")
        builders = list(map(self.builder, parts))
        return lambda: reduce(lambda a, b: self._call(function, a, b), [build() for build in builders])

    def _call(self, function: Any, *arguments: Any) -> fx.Node:
        node = self._graph.call_function(function, arguments)
        node.meta["val"] = fake_result(node)
        return node


# Nodes after autograd


def is_effectful(op: Any) -> bool:
    """Whether it writes to memory, or orders streams, so that no work may move across it."""
    if schema := getattr(op, "_schema", None):
        return bool(schema.is_mutable or schema.name.startswith("streams::"))
    name = getattr(op, "__name__", None)
    return name in ("with_effects", "triton_kernel_wrapper_mutation", "control_deps")


def last_argument_of(op: Any) -> str | None:
    """Its name, for an op with a schema."""
    schema = getattr(op, "_schema", None)
    return schema.arguments[-1].name if schema else None


def context_of(node: fx.Node) -> tuple[Any, Any]:
    """The stream that the user's code runs it on, and the memory pool that it allocates from."""
    custom = node.meta.get("custom") or {}
    return custom.get("stream"), custom.get("mempool")


def is_checkpointed(node: fx.Node) -> bool:
    policies = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
    return node.meta.get("recompute") in policies


def save_for_backward(node: fx.Node) -> None:
    """In the joint graph. If backward needs the node, it may not work it out again."""
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def is_uniform_random(node: fx.Node) -> bool:
    """Inductor's own random numbers: a function of a seed, and of each element's number."""
    usual = not getattr(config, "align_random_eager", False) and not node.kwargs.get("offset")
    return bool(node.target is inductor_prims.random and node.args[2] == "rand" and usual)


def draws_twice(graph: fx.Graph) -> bool:
    """Whether backward draws some of the forward's random numbers again: in a checkpoint, or from a seed."""
    draws = graph.find_nodes(op="call_function", target=inductor_prims.random)
    seeds = (inductor_prims.seed, inductor_prims.seeds, inductor_prims.lookup_seed)
    saves_a_seed = any(node.target in seeds for node in graph.output_node().all_input_nodes)
    return bool(draws) and (is_backward_graph(graph) or saves_a_seed or any(map(is_checkpointed, draws)))


def draw_singly(graph: fx.Graph) -> None:
    """Makes each random number depend only on its seed and its place, in all of Inductor's kernels too.

    Newer releases draw four at a time in some kernels, and get other numbers that way.
    """
    assert graph.owning_module is not None
    graph.owning_module.meta[_DRAWS_SINGLY] = True
    _heed_single_draws()


@cache
def _heed_single_draws() -> None:
    overrides: Any = TritonOverrides
    if in_fours := getattr(overrides, "_can_use_4x_random", None):
        overrides._can_use_4x_random = staticmethod(
            lambda: in_fours() and not cast(Any, V.graph).module.meta.get(_DRAWS_SINGLY)
        )


def is_seed_lookup(node: fx.Node) -> bool:
    return node.target is inductor_prims.lookup_seed


def is_users_cast(node: fx.Node) -> bool:
    """As opposed to one that a decomposition put in."""
    cast_op = torch.ops.prims.convert_element_type.default
    return node.target is cast_op and node.meta.get("original_aten") is torch.ops.aten._to_copy.default


def writes_python() -> bool:
    """Whether the code that calls Inductor's kernels is Python."""
    return not (config.cpp_wrapper or config.fx_wrapper)


def promise_in(options: Mapping[str, Any]) -> str | None:
    """The first such option that is on, in `options` or else in Inductor's settings."""
    given = {name.replace("-", "_"): value for name, value in options.items()}
    for name, off in _PROMISES.items():
        setting = reduce(lambda owner, part: getattr(owner, part, off), name.split("."), cast(Any, config))
        if given.get(name, setting) != off:
            return name
    return None


def is_batch_invariant(options: Mapping[str, Any]) -> bool:
    """Whether Inductor's option of that name is on, in `options` or else in its settings."""
    given = {name.replace("-", "_"): value for name, value in options.items()}
    return bool(given.get("batch_invariant", getattr(config, "batch_invariant", False)))


def rounds_every_result() -> bool:
    return bool(config.emulate_precision_casts)


@cache
def rounds_compared_numbers() -> bool:
    """Whether Inductor rounds a number to a 16-bit tensor's type before it compares them. Newer ones do."""
    return "bfloat16" in inspect.getsource(lowering.promote_constants)


def is_backward(node: fx.Node) -> bool:
    return "fwd_source_fn_stack" in node.meta or node.meta.get("partitioner_tag") == "is_backward"


def is_backward_graph(graph: fx.Graph) -> bool:
    return any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))


def is_outermost(graph: fx.Graph) -> bool:
    """As opposed to a branch, a loop's body or the like."""
    return "user_visible_output_idxs" in graph.output_node().meta


def is_training_forward(graph: fx.Graph) -> bool:
    """Whether its outputs include what backward needs."""
    return not is_backward_graph(graph) and any(
        node.name.startswith("primals") for node in graph.find_nodes(op="placeholder")
    )


def _sources(node: fx.Node) -> list[Any]:
    return list(node.meta.get("source_fn_stack") or node.meta.get("fwd_source_fn_stack") or ())


def _origin(node: fx.Node) -> fx.Node:
    """A node that one of Inductor's patterns put in may know nothing of the model. Its nearest user does."""
    near = [node]
    for _ in range(LONGEST_PATTERN + 1):
        if known := next(filter(_sources, near), None):
            return known
        near = list(islice((user for each in near for user in each.users), LONGEST_PATTERN))
    return node


def source_call(node: fx.Node) -> str:
    """Dynamo's name for the call that the node is part of, or is the gradient of."""
    return ".".join(name for name, _ in _sources(_origin(node)))


def source_name(node: fx.Node) -> str:
    if sources := _sources(_origin(node)):
        return str(getattr(sources[-1][1], "__name__", sources[-1][1]))
    return str(getattr(getattr(node.target, "overloadpacket", node.target), "__name__", ""))


def stack_trace(node: fx.Node) -> str:
    """Of the call in the user's model, as Python prints one."""
    return node.stack_trace or _origin(node).stack_trace or ""


def rename_source(node: fx.Node, name: str) -> None:
    node.meta["source_fn_stack"] = [*_sources(node)[:-1], (node.name, name)]


def name_sources_by_function(module: fx.GraphModule) -> None:
    """Before autograd. Inside one of torch's own modules, Dynamo gives every call the name of that class."""
    for node in all_nodes(module):
        if (sources := _sources(node)) and isinstance(sources[-1][1], type) and node.op != "call_module":
            node.meta["source_fn_stack"] = [*sources[:-1], (sources[-1][0], node.target)]


def module_path(node: fx.Node) -> str:
    """The expression by which Dynamo reached the innermost module around the node."""
    meta = _origin(node).meta
    paths = [
        path for path, _ in (meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack") or {}).values()
    ]
    return str(paths[-1]) if paths else ""


# Passes


@cache
def after_pattern_passes(function: Callable[[fx.Graph], None], joint: bool = False) -> None:
    """Has Inductor call it on every graph after autograd, once its own patterns are done.

    With `joint`, it gets the graph that has both the forward and the backward, before that is cut in two.
    """

    def apply(graph: fx.Graph) -> None:
        function(graph.graph if isinstance(graph, fx.GraphModule) else graph)

    cast(Any, joint_graph if joint else post_grad).pass_patterns.append(SimpleNamespace(apply=apply))


def current_compile() -> CompileContext | None:
    """Of the frame that Dynamo is compiling. Its `attempt` counts how often it began anew."""
    return CompileContext.try_get()


def in_a_compile() -> AbstractContextManager[Any]:
    """For a backend that is called by other code than Dynamo's."""
    return compile_context(CompileContext.try_get() or CompileContext(None))


def all_nodes(module: fx.GraphModule) -> list[fx.Node]:
    """With those in checkpoints, branches and the like."""
    return [
        node for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes
    ]


def described(module: fx.GraphModule) -> str:
    """All that tells one of Dynamo's graphs from another: its code, its layers, its inputs and the modes."""
    nodes = all_nodes(module)
    examples: list[Any] = [node.meta.get("example_value") for node in nodes if node.op == "placeholder"]
    tensors = [
        (t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in examples if is_plain_fake(t)
    ]
    modes = [
        torch.is_grad_enabled(),
        *(torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")),
    ]
    code = [part.code for part in module.modules() if isinstance(part, fx.GraphModule)]
    return repr([code, [module_path(node) for node in nodes], tensors, modes])


def cache_folder() -> Path:
    return Path(cache_dir())


def add_to_cache_artifacts(name: str, content: Any) -> None:
    """Has `torch.compiler.save_cache_artifacts` take along a JSON file in the cache's folder.

    It goes as a kind that torch knows, so that a program can load it before it imports this library.
    """
    CacheArtifactManager.record_artifact(AutotuneCacheArtifact.type(), name, content)
