"""The two sides of a benchmark, and whose each kernel is."""

import re
from collections.abc import Callable, Mapping, Sequence

STOCK, FUSED = SIDES = ("stock", "fused")
# What a region is also timed against.
LIMIT, LIGER = "limit", "liger"
ROUNDS = 7

OURS, INDUCTOR, LIBRARIES = OWNERS = ("ours", "inductor", "libraries")
# Some kernels of cuDNN and cuBLAS have a plain name that ends as ours do.
_OUR_KERNEL = re.compile(r"(?!sm\d+_|cudnn|cutlass|nvjet|_Z)\w+_kernel")
# Generated kernels are named after the ops around them, which may be products. cuDNN's changes of layout
# count as part of its convolutions.
_PRODUCT = re.compile(
    r"(?!triton_|fused_).*(gemm|gemv|nvjet|cublas|cutlass|cudnn|xmma|splitk|conv(?!ert)|fprop|[dw]grad|winograd"
    r"|fft|nchwtonhwc|nhwctonchw|nhwcaddpadding|tensortransform|flash|fmha|sdpa)",
    re.IGNORECASE,
)


def in_turns(
    time: Callable[[str], float | None], count: int = ROUNDS, sides: Sequence[str] = SIDES
) -> dict[str, list[float]]:
    """Each side's time in each round. They take turns to go first, so that a drift slows both alike."""
    rounds: dict[str, list[float]] = {side: [] for side in sides}
    for number in range(count):
        for side in reversed(sides) if number % 2 else sides:
            if (found := time(side)) is not None:
                rounds[side].append(found)
    return rounds


def owner(kernel: str) -> str:
    if kernel.startswith("triton_"):
        return INDUCTOR
    return OURS if _OUR_KERNEL.fullmatch(kernel) else LIBRARIES


def shares(kernel_times: Mapping[str, float]) -> dict[str, float]:
    """Each owner's part of the time inside kernels. Empty with no kernels."""
    total = sum(kernel_times.values())
    return {
        name: sum(time for kernel, time in kernel_times.items() if owner(kernel) == name) / total
        for name in (OWNERS if total else ())
    }


def outside_products(kernel_times: Mapping[str, float]) -> float:
    """The time in kernels that are no matrix product, convolution or attention."""
    return sum(time for kernel, time in kernel_times.items() if not _PRODUCT.match(kernel))
