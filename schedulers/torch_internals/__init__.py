"""All that the project uses of torch's private API. The modules beside this one serve torch.compile."""

import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import fx
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad, profiler

_C: Any = torch._C
Result = TypeVar("Result")

# An `autograd.Function` without its slow checks for transforms. Under one, see `one_transform_at_a_time`.
PlainFunction = torch.autograd.function._SingleLevelFunction
AnyBatchNorm = torch.nn.modules.batchnorm._BatchNorm

# The ops that autocast runs in fp32 on a GPU. Releases of torch differ in this.
AUTOCAST_TO_FP32 = frozenset(
    name.partition(".")[0]
    for name in ("sum", "logsumexp", "group_norm", "layer_norm", "rms_norm", "softmax.int", "log_softmax.int")
    if _C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCUDA")
)

# An eager call has microseconds to spend, and the public forms of these take two or three times as long.
current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
is_capturing: Callable[[], bool] = getattr(_C, "_cuda_isCurrentStreamCapturing", bool)
# It takes a shape, strides and a type, and allocates on the current card.
empty_here: Callable[..., torch.Tensor] = _C._dynamo.guards._empty_strided_cuda
# The rest are missing from a torch without CUDA. This takes a card's index, and gives the driver's handle.
current_stream: Callable[[int], int] = getattr(_C, "_cuda_getCurrentRawStream", int)
# It takes a size and a stream, and gives an address on the current card, from the allocator of tensors.
allocate_bytes: Callable[..., int] = getattr(_C, "_cuda_cudaCachingAllocator_raw_alloc", int)
free_bytes: Callable[[int], object] = getattr(_C, "_cuda_cudaCachingAllocator_raw_delete", int)


def matcher(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Whether other tensors have the class, type, device, shape, strides and dispatch keys of these.

    The keys include this thread's, so they differ under autocast, a dispatch mode, a tracer or a transform.
    """
    guards = _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    matches: Callable[..., bool] = guards.check
    return matches


def is_watched() -> bool:
    """Whether a mode, a tracer, a transform or the profiler expects to see each op in the dispatcher."""
    in_dispatcher = (
        _C._len_torch_dispatch_stack() or _C._is_tracing() or _C._are_functorch_transforms_active()
    )
    return bool(in_dispatcher or is_watched_from_python())


def is_watched_from_python() -> object:
    """The part of `is_watched` that no dispatch key shows."""
    return _C._len_torch_function_stack() or forward_ad._current_level >= 0 or profiler._is_profiler_enabled


def is_transformed() -> bool:
    """Whether a transform of `torch.func` is active."""
    return bool(_C._are_functorch_transforms_active())


def one_transform_at_a_time() -> AbstractContextManager[None]:
    """Lets an autograd kernel record for the innermost transform alone, as torch's own kernels do."""
    guard: AbstractContextManager[None] = enable_single_level_autograd_function()
    return guard


def is_traced() -> bool:
    """Whether torch.compile or `make_fx` is recording a graph."""
    return torch.compiler.is_compiling() or _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, which must not be dropped in silence."""
    return bool(forward_ad._current_level >= 0)


def may_have_tangent(tensor: torch.Tensor) -> bool:
    """A graph from torch.compile enters forward mode unseen by Python, as when AOTAutograd traces it."""
    return in_forward_mode() or is_transformed() or isinstance(tensor, FunctionalTensor)


def below_autograd() -> AbstractContextManager[None]:
    guard: AbstractContextManager[None] = _C._AutoDispatchBelowAutograd()
    return guard


# The rest serves torch.compile. Its imports are local, since they take seconds that an eager user is spared.


def key_compile_caches(name: str, version: str) -> None:
    """Puts `version` in the key of each graph that AOTAutograd and Inductor cache from now on."""
    from torch._inductor import config

    # Despite its name, this is torch's way to tie its caches to outside code. Each thread has its own.
    versions = config.unsafe_marked_cacheable_functions
    if versions.get(name) != version:
        config.unsafe_marked_cacheable_functions = versions | {name: version}


def example_of(node: fx.Node) -> Any:
    """The fake tensor or symbolic number that Dynamo traced the node with."""
    return node.meta.get("example_value")


def set_example(node: fx.Node, value: torch.Tensor) -> None:
    node.meta["example_value"] = value


def was_written(example: torch.Tensor) -> bool:
    """Whether an op that counts its writes, as all of torch's do, wrote into this fake tensor or a view."""
    return not example.is_inference() and example._version > 0


def is_whole_frame(graph: fx.Graph) -> bool:
    """As opposed to the body of a checkpoint, a branch or the like."""
    return "dynamo_compile_id" in getattr(graph.owning_module, "meta", {})


def fake_tensors() -> AbstractContextManager[Any]:
    """Tensors made inside have no memory."""
    return FakeTensorMode(allow_non_fake_inputs=True)


def inductor_on(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Compiles a graph as the backend "inductor" does, for the sake of its caches."""
    from torch._inductor.compile_fx import compile_fx

    compile_fx(module, inputs)


def stock_compiled(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Callable[..., Any]:
    """By Inductor alone, for tensors like these. It may be called while a compiled graph runs."""
    from torch._inductor.compile_fx import compile_fx
    from torch.fx.experimental.proxy_tensor import make_fx

    plain = {"triton.cudagraphs": False, "pre_grad_custom_pass": None, "post_grad_custom_post_pass": None}
    # Casts round, and no product is fused into a sum. So a value that is worked out twice has the same bits.
    plain |= {"emulate_precision_casts": True}

    def build() -> Any:
        return compile_fx(make_fx(function, tracing_mode="fake")(*inputs), inputs, config_patches=plain)

    return cast(Callable[..., Any], outside_the_graph(build))


def outside_the_graph(work: Callable[[], Result]) -> Result:
    """Does it on another thread, with no gradients.

    A running graph has set modes and a memory pool for its own thread, under which torch can neither compile
    nor capture.
    """
    with ThreadPoolExecutor(1) as elsewhere:
        return elsewhere.submit(torch.no_grad()(work)).result()


def inductor(mode: str | None, options: Mapping[str, Any] | None) -> Callable[..., Callable[..., Any]]:
    """The backend that `torch.compile` itself makes of these arguments."""
    stock: Any = torch._TorchCompileInductorWrapper
    backend: Callable[..., Callable[..., Any]] = stock(mode, options, None)
    return backend


def drop_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


def compiling_backward_at_once() -> AbstractContextManager[Any]:
    """Otherwise a graph's backward is compiled when it first runs."""
    from torch._functorch import config

    patch: AbstractContextManager[Any] = cast(Any, config).patch(force_non_lazy_backward_lowering=True)
    return patch


def set_up_cpp_inside(decorator: Callable[[Any], Any]) -> None:
    """Wraps what Inductor does once, before its first CPU kernel: try the compiler, and precompile headers.

    That takes half a minute. A model on a GPU pays for it too, if any of its ops runs on the CPU.
    """
    from torch._inductor import codecache, cpu_vec_isa

    for owner, name in ((cpu_vec_isa.VecISA, "check_build"), (codecache, "_precompile_header")):
        setattr(owner, name, decorator(getattr(owner, name)))


def tune_while_holding(lock: AbstractContextManager[Any]) -> None:
    """Has Inductor time everything under `lock`, so that processes can share a GPU. It must be re-entrant.

    Call this before the first compile. Inductor times the variants of each kernel, and matrix products with
    and without padding.
    """
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def locked(time: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(time)
        def call(*arguments: Any, **options: Any) -> Any:
            with lock:
                return time(*arguments, **options)

        return call

    # A kernel's variants are timed in one hold, so that they meet the GPU in the same state.
    for name in ("benchmark_all_configs", "bench"):
        setattr(CachingAutotuner, name, locked(getattr(CachingAutotuner, name)))
    cast(Any, benchmarker).benchmark_gpu = locked(benchmarker.benchmark_gpu)
