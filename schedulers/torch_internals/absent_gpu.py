"""Lets torch.compile work for a GPU that is not there. Importing this takes seconds.

Tracing on the CPU gives other graphs than CUDA's: autocast, attention and the layouts all differ. Here the
tensors are fake CUDA tensors, and a stand-in answers what torch would ask the driver. Graphs go through all
of Inductor, but the code that it writes is never compiled. A compiled graph returns blank tensors.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch import Tensor, fx
from torch._dynamo import device_interface
from torch._dynamo import utils as dynamo_utils
from torch._functorch import config as functorch_config
from torch._inductor import config
from torch._inductor.fx_passes import joint_graph
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import proxy_tensor
from torch.nn import functional as F
from torch.utils import _pytree as pytree
from torch.utils import _triton
from torch.utils._python_dispatch import _disable_current_modes

from heuristics import Device
from heuristics.device import WARP_SIZE
from schedulers.torch_internals.value_guessing import Guessing

aten: Any = torch.ops.aten

# A `Device` does not say these. Nothing that is traced depends on them.
MEMORY_BYTES, BUS_BITS, MOST_THREADS_PER_BLOCK = 80 << 30, 5120, 1024
# What CUDA's attention kernels take: the widest head, and what must divide it and the rows of a mask.
WIDEST_HEAD, ATTENTION_ALIGNMENT = 256, 8
# torch prefers cuDNN's attention on Hopper and Blackwell, and its own before them.
CUDNN_ATTENTION_MAJORS = (9, 10)
FIRST_BFLOAT16_MAJOR = 8
# A C++ class's table has two words before its methods. In torch's AcceleratorHooksInterface.h,
# `hasPrimaryContext` follows the two forms of the destructor, `isBuilt` and `isAvailable`.
TABLE_HEADER, HAS_CONTEXT_SLOT, TABLE_WORDS = 2, 4, 128


@contextmanager
def absent_gpu(card: Device) -> Iterator[None]:
    """Inside, torch sees one GPU like `card`, and all new tensors are fake. Make them on "cuda".

    Backward is compiled with forward, and must not be run. This changes the whole process, and torch keeps
    some of the answers afterwards. So use it only where no real GPU is visible.
    """
    settings: list[Any] = [config, functorch_config]
    with ExitStack() as stack:
        for target, name, value in [*_driver(card), *_cudnn(card), *_inductor()]:
            stack.enter_context(patch.object(target, name, value, create=True))
        stack.callback(_forget_the_card)
        _forget_the_card()
        # Whether to pad a matrix product is decided by timing it.
        stack.enter_context(settings[0].patch(fx_graph_cache=False, shape_padding=False, compile_threads=1))
        stack.enter_context(
            settings[1].patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True)
        )
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for key in ("AutogradCUDA", "CUDA"):
            library.impl("scaled_dot_product_attention", _attention, key)
        stack.enter_context(_with_a_context())
        stack.enter_context(Guessing())
        yield


@contextmanager
def _with_a_context() -> Iterator[None]:
    """Autograd's engine asks torch's CUDA hooks whether the card has a context, and they fail with no driver.

    Python has no way in there, so the hooks get a copy of their table of methods in which that one says yes.
    """
    get_hooks = ctypes.CDLL("libtorch_cpu.so")["_ZN2at6detail12getCUDAHooksEv"]
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, words = get_hooks(), ctypes.c_void_p * TABLE_WORDS
    own, header = hooks[0], TABLE_HEADER * ctypes.sizeof(ctypes.c_void_p)
    table = words.from_buffer_copy(words.from_address(own - header))
    yes = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(_answer(True))
    table[TABLE_HEADER + HAS_CONTEXT_SLOT] = ctypes.cast(yes, ctypes.c_void_p)
    hooks[0] = ctypes.addressof(table) + header
    try:
        yield
    finally:
        hooks[0] = own


def _forget_the_card() -> None:
    device_interface.caching_worker_device_properties.clear()
    for remembered in (DeviceProperties.create, _triton.has_triton):
        remembered.cache_clear()


def _answer(value: Any) -> Callable[..., Any]:
    return lambda *arguments, **options: value


class _Properties(SimpleNamespace):
    """Dynamo takes it for a constant, as it does torch's own."""

    __hash__ = object.__hash__  # type: ignore[assignment]


dynamo_utils.common_constant_types.add(_Properties)


def _driver(card: Device) -> list[tuple[Any, str, Any]]:
    """The lowest calls that Python can replace, since torch holds the public ones in many tables."""
    major, minor = card.compute_capability
    properties = _Properties(
        name=card.name,
        gcnArchName=card.name,
        major=major,
        minor=minor,
        multi_processor_count=card.sm_count,
        total_memory=MEMORY_BYTES,
        L2_cache_size=card.l2_bytes,
        memory_bus_width=BUS_BITS,
        memory_clock_rate=card.dram_bandwidth * 8 // (2000 * BUS_BITS),  # in kHz, and both edges move data
        warp_size=WARP_SIZE,
        regs_per_multiprocessor=card.registers_per_sm,
        max_threads_per_block=MOST_THREADS_PER_BLOCK,
        max_threads_per_multi_processor=card.max_threads_per_sm,
        shared_memory_per_multiprocessor=card.shared_memory_per_sm,
        shared_memory_per_block_optin=card.shared_memory_per_sm,
    )
    with _disable_current_modes():
        random_state = torch.zeros(16, dtype=torch.uint8)
    return [
        (torch._C, "_cuda_getDeviceCount", _answer(1)),
        (torch._C, "_cuda_getDevice", _answer(0)),
        (torch._C, "_cuda_setDevice", _answer(None)),
        (torch._C, "_cuda_synchronize", _answer(None)),
        (torch.cuda.graphs, "_cuda_isCurrentStreamCapturing", _answer(False)),
        (torch.cuda, "_lazy_init", _answer(None)),
        (torch.cuda, "_cached_device_count", 1),
        (torch.cuda, "_exchange_device", _answer(0)),
        (torch.cuda, "_maybe_exchange_device", _answer(0)),
        (torch.cuda, "_get_device_properties", _answer(properties)),
        (torch.cuda, "get_rng_state", _answer(random_state)),
        (torch.cuda, "set_rng_state", _answer(None)),
        (FakeTensorMode, "avoid_device_init", True),
        (fake_tensor, "init_gpu_context", _answer(None)),
        # Tracing would carry a small constant's real value along, also onto the card.
        (proxy_tensor, "CONSTANT_NUMEL_LIMIT", 0),
        (_triton, "triton_hash_with_backend", _answer("ABSENT")),
    ]


def _cudnn(card: Device) -> list[tuple[Any, str, Any]]:
    """C++ asks the driver whether cuDNN takes bfloat16. If not, convolutions give contiguous results."""
    select = torch._C._select_conv_backend

    def as_float16(value: Any) -> Any:
        is_bfloat16 = isinstance(value, Tensor) and value.dtype == torch.bfloat16
        return value.view(torch.float16) if is_bfloat16 else value

    def select_as_for_float16(*arguments: Any, **named: Any) -> Any:
        return select(*map(as_float16, arguments), **{name: as_float16(each) for name, each in named.items()})

    takes_bfloat16 = card.compute_capability[0] >= FIRST_BFLOAT16_MAJOR
    return [(torch._C, "_select_conv_backend", select_as_for_float16)] if takes_bfloat16 else []


def _inductor() -> list[tuple[Any, str, Any]]:
    folder: Any = joint_graph.UniformValueConstantFolder
    deduce = folder._deduce_value

    def deduce_on_cpu(self: Any, node: fx.Node) -> Any:
        """Inductor folds constants by computing one real element of each."""
        with _OnCpu():
            return deduce(self, node)

    return [(GraphLowering, "compile_to_module", _write_code), (folder, "_deduce_value", deduce_on_cpu)]


class _OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(torch.device, _answer(torch.device("cpu")), (args, kwargs or {}))
        return func(*args, **kwargs)


def _write_code(lowering: Any) -> Any:
    """Takes the place of writing a graph's module and loading it."""
    graph = lowering.module.graph
    inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    results = fx.map_arg(graph.output_node().args[0], lambda node: node.meta.get("val"))
    lowering.codegen()
    lowering.cache_key, lowering.cache_path, lowering.cache_linemap = "", None, None

    def call(arguments: list[Any]) -> list[Any]:
        known = {
            size.node._expr: found
            for traced, given in zip(inputs, arguments, strict=True)
            for size, found in zip(_sizes(traced), _sizes(given), strict=False)
            if isinstance(size, torch.SymInt)
        }
        return [_result(result, known) for result in results]

    return SimpleNamespace(call=call)


def _sizes(value: Any) -> list[Any]:
    return [*value.shape, *value.stride()] if isinstance(value, Tensor) else [value]


def _result(traced: Any, known: dict[Any, int]) -> Any:
    """What was traced, at the sizes of this call."""
    if isinstance(traced, Tensor):
        shape, strides = ([_result(n, known) for n in sizes] for sizes in (traced.shape, traced.stride()))
        return torch.empty_strided(shape, strides, dtype=traced.dtype, device=traced.device)
    if isinstance(traced, torch.SymInt):
        value = sympy.sympify(traced.node.expr.xreplace(known))
        return int(value) if value.is_number else traced.node.hint or 1  # or else it depends on data
    return traced.node.hint if isinstance(traced, torch.SymFloat | torch.SymBool) else traced


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """torch's choice among its attention kernels is C++ that asks the driver. These are its rules."""
    tensors, mask, width = (query, key, value), attn_mask, query.shape[-1]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -torch.inf)
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    major, widths = torch.cuda.get_device_capability()[0], (width, value.shape[-1])
    is_dense = all(t.dim() == 4 and t.stride(-1) == 1 and t.shape[0] == query.shape[0] for t in tensors)
    same_heads = is_dense and query.shape[1] == key.shape[1] == value.shape[1]
    is_aligned = all(n * query.element_size() % (2 * ATTENTION_ALIGNMENT) == 0 for n in widths)
    is_fast = is_dense and (same_heads or enable_gqa) and query.element_size() == 2
    is_fast = is_fast and major >= FIRST_BFLOAT16_MAJOR and max(widths) <= WIDEST_HEAD
    if (
        is_fast
        and is_aligned
        and major in CUDNN_ATTENTION_MAJORS
        and not (mask is not None and mask.requires_grad)
    ):
        cudnn = aten._scaled_dot_product_cudnn_attention
        return cudnn(*tensors, mask, trains, dropout_p, is_causal, scale=scale)[0]
    if is_fast and mask is None and width == value.shape[-1]:
        padded = [t if is_aligned else F.pad(t, (0, -width % ATTENTION_ALIGNMENT)) for t in tensors]
        flash = aten._scaled_dot_product_flash_attention
        result = flash(*padded, dropout_p, is_causal, scale=width**-0.5 if scale is None else scale)[0]
        return result if is_aligned else result[..., :width]
    if same_heads and is_aligned and query.dtype != torch.float64:
        if mask is not None:
            length = mask.shape[-1]
            if mask.stride(-1) != 1 or any(n % ATTENTION_ALIGNMENT for n in mask.stride()[:-1]):
                mask = F.pad(mask, (0, ATTENTION_ALIGNMENT - length % ATTENTION_ALIGNMENT))[..., :length]
            mask = mask.expand(*query.shape[:-1], key.shape[-2])
        efficient = aten._scaled_dot_product_efficient_attention
        return efficient(*tensors, mask, trains, dropout_p, is_causal, scale=scale)[0]
    math = aten._scaled_dot_product_attention_math
    return math(*tensors, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
