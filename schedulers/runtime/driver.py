"""The CUDA driver, without Triton's launcher in between.

That launcher converts every argument in every call. In Triton 3.6 it is also a C file for each signature,
which takes about as long to build as a kernel does, and in the user's own process.
"""

import re
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from cuda.bindings import driver as cuda

from heuristics.device import WARP_SIZE
from schedulers.codegen.program import Code, Program
from schedulers.runtime.compiler import Unrunnable, compile_for
from schedulers.runtime.probe import probe_device

# The driver's words for a kernel that it will not load or start. Unlike a fault, this harms no later call.
# Under MPS or in a green context, for one, a process has fewer SMs than the card reports.
_REFUSAL = re.compile(
    "too many (blocks|resources)|cluster misconfiguration|invalid argument|not supported$|kernel image"
)

# It takes a configuration, a function, the address of its arguments' addresses, and 0.
launch_kernel = cuda.cuLaunchKernelEx


class Loaded(NamedTuple):
    """A kernel on one card."""

    compiled: Any
    function: Any
    registers: int


@cache
def load(code: Code, phases: tuple[int, int], device: int) -> Loaded:
    kernel = compile_for(probe_device(device), code, phases)
    try:
        with torch.cuda.device(device):
            _, function, registers, _, most_threads = triton.runtime.driver.active.utils.load_binary(
                kernel.name, kernel.kernel, kernel.metadata.shared, device
            )
    except RuntimeError as error:
        if is_refusal(error):
            raise Unrunnable(f"the driver cannot load {code.name}: {error}") from error
        raise
    if code.num_warps * WARP_SIZE > most_threads:
        raise Unrunnable(f"{code.name} has registers for only {most_threads} threads in a block")
    return Loaded(kernel, cuda.CUfunction(function), registers)


def configuration(program: Program, shared_bytes: int) -> Any:
    """How the kernel starts. Its stream is the default one, until `hStream` is set."""
    code, attributes = program.code, []

    def add(name: str) -> Any:
        attributes.append(attribute := cuda.CUlaunchAttribute())
        attribute.id = getattr(cuda.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        return attribute.value

    if code.overlapped:
        add("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
    if code.cooperative:
        add("COOPERATIVE").cooperative = 1
    if code.cluster > 1:
        cluster = add("CLUSTER_DIMENSION").clusterDim
        cluster.x, cluster.y, cluster.z = code.cluster, 1, 1
        spread = cuda.CUclusterSchedulingPolicy.CU_CLUSTER_SCHEDULING_POLICY_SPREAD
        add("CLUSTER_SCHEDULING_POLICY_PREFERENCE").clusterSchedulingPolicyPreference = spread
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = *program.grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = code.num_warps * WARP_SIZE, 1, 1
    config.sharedMemBytes, config.attrs, config.numAttrs = shared_bytes, attributes, len(attributes)
    return config


def attach_thread(device: int) -> None:
    """A thread has no context until it calls CUDA, and torch's allocator can serve it without a call."""
    (context,) = checked(*cuda.cuCtxGetCurrent())
    if not int(context):
        (card,) = checked(*cuda.cuDeviceGet(device))
        checked(*cuda.cuCtxSetCurrent(*checked(*cuda.cuDevicePrimaryCtxRetain(card))))


def capture_id(stream: int) -> int:
    """Unique to one capture for the life of the process. torch does not expose it."""
    return int(checked(*cuda.cuStreamGetCaptureInfo(stream))[1])


def checked(status: Any, *results: Any) -> tuple[Any, ...]:
    if status:
        raise RuntimeError(f"CUDA error: {cuda.cuGetErrorString(status)[1].decode()}")
    return results


def is_refusal(error: RuntimeError) -> bool:
    return bool(_REFUSAL.search(str(error)))
