"""The host's time for one eager forward call, beside torch's own. Needs a GPU."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from schedulers import functional
from shmoo.terminal import table_text

# Few enough that the launch queue never fills, which would make the host wait for the GPU.
CALLS = 200
ROUNDS = 25


def calls(ops: Any, plain: Any, gradients: bool) -> dict[str, Callable[[], object]]:
    def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.rand(shape, dtype=dtype, device="cuda", requires_grad=gradients)

    rows, images = random(512, 768), random(8, 28, 28, 64).permute(0, 3, 1, 2)
    running = [random(64, dtype=torch.float32).detach() for _ in range(2)]
    affine = [random(64, dtype=torch.float32) for _ in range(2)]
    return {
        "sum": partial(plain.sum, rows, 0),
        "var_mean": partial(plain.var_mean, rows, 1),
        "softmax": partial(ops.softmax, rows, 1),
        "layer_norm": partial(ops.layer_norm, rows, (768,), random(768), random(768)),
        "rms_norm": partial(ops.rms_norm, rows, (768,), random(768)),
        "group_norm": partial(ops.group_norm, images, 8, random(64), random(64)),
        "batch_norm": partial(ops.batch_norm, images, *running, *affine, True),
    }


def host_us(call: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append((time.perf_counter() - start) / CALLS * 1e6)
    return statistics.median(times)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    rows = []
    for gradients in (False, True):
        torchs = calls(torch.nn.functional, torch, gradients)
        for name, call in calls(functional, functional, gradients).items():
            mode = "with autograd" if gradients else "no gradients"
            rows.append((name, mode, f"{host_us(call):.1f}", f"{host_us(torchs[name]):.1f}"))
    print(table_text(rows, ("", "", "ours, µs", "torch, µs"), words=(0, 1)))


if __name__ == "__main__":
    main()
