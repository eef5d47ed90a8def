"""The host's time for an eager op beside torch's own, and for a region beside Inductor's. Needs a GPU."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from schedulers import functional, fuser
from shmoo.terminal import table_text

# Few enough that the launch queue never fills, which would make the host wait for the GPU.
CALLS = 200
ROUNDS = 25
# A compiled function has this many regions, so that entering it counts for little.
REGIONS_A_CALL = 25

# Each with its input's shape. Inductor runs the first two as one kernel each. Our last needs a workspace.
REGIONS: dict[str, tuple[Callable[..., torch.Tensor], tuple[int, ...]]] = {
    "softmax": (lambda x, weight: x.softmax(-1), (64, 768)),
    "layer_norm": (lambda x, weight: F.layer_norm(x, weight.shape, weight), (64, 768)),
    "long sum": (lambda x, weight: x.sum(0), (8192, 64)),
}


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


def compiled(name: str, **how: Any) -> Callable[[], object]:
    region, shape = REGIONS[name]
    # Inductor would fuse regions that shared a weight.
    inputs = [(torch.rand(shape).cuda(), torch.rand(shape[-1]).cuda()) for _ in range(REGIONS_A_CALL)]
    return torch.compile(lambda: [region(x, weight) for x, weight in inputs], dynamic=False, **how)


def row(name: str, kind: str, sides: Sequence[Callable[[], object]], each: int = 1) -> tuple[str, ...]:
    """Ours and then torch's, which take turns. A call holds `each` of what is timed."""
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(ROUNDS):
        for call, own in zip(sides, times, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS // each):
                call()
            own.append((time.perf_counter() - start) / CALLS * 1e6)
    ours, torchs = map(statistics.median, times)
    return name, kind, f"{ours:.1f}", f"{torchs:.1f}", f"{ours / torchs:.2f}"


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    rows = []
    for gradients in (False, True):
        torchs, kind = calls(F, torch, gradients), "with autograd" if gradients else "no gradients"
        rows += [
            row(name, kind, (call, torchs[name]))
            for name, call in calls(functional, functional, gradients).items()
        ]
    for name in REGIONS:
        sides = compiled(name, backend=fuser.backend, options={"schedulers.force": True}), compiled(name)
        rows.append(row(name, "as a region", sides, REGIONS_A_CALL))
    print(table_text(rows, ("", "", "ours, µs", "torch, µs", "ratio"), words=(0, 1)))


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    main()
