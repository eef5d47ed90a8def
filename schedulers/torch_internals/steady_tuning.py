"""Makes Inductor's choice among a kernel's variants fit for a comparison. Importing this takes seconds."""

from functools import wraps
from typing import Any

from torch._inductor.runtime.triton_heuristics import CachingAutotuner

_tuner: Any = CachingAutotuner


def tune_steadily() -> None:
    """From now on, kernels that have the same code and sizes get the same variant, and it is the fast one.

    Each is still timed, so no compile gets shorter for having come second.
    """
    time, first_times = _tuner.bench, dict[tuple[Any, ...], float]()

    @wraps(time)
    def bench(kernel: Any, variant: Any, *arguments: Any, **options: Any) -> float:
        code = kernel.fn.src.partition("(")[2]  # its name has its number in the graph
        sizes = [argument for argument in arguments if isinstance(argument, int)]
        key = (code, str(kernel.triton_meta["signature"]), *sizes, str(variant.config))
        return first_times.setdefault(key, time(kernel, variant, *arguments, **options))

    _tuner.bench = bench
    # A kernel that works in place needs a fresh input for each timing. If a copy on the GPU would raise the
    # process's peak memory, Inductor sends one from the host, and times that too. It takes a hundred times as
    # long as the kernel, so chance picks the variant.
    _tuner.copy_args_to_cpu_if_needed = lambda *arguments, **options: {}
