"""What the workers do on a GPU. Each keeps both sides of one slice, from `begin` to `end`."""

import gc
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from schedulers import Plan, fuser, torch_internals
from schedulers.runtime import driver
from schedulers.torch_internals.varying_sizes import forget_varying_sizes
from shmoo.backend_bench.sides import FUSED, SIDES
from shmoo.backend_bench.worker import compiling, sharing, timing
from shmoo.backend_bench.zoo import plan_times, stepping
from shmoo.backend_bench.zoo.slice_module import BuiltSlice
from shmoo.backend_bench.zoo.stepping import Step
from shmoo.backend_bench.zoo.tasks import cut_of


class _Sides:
    def __init__(self, draw: dict[str, Any], device: str, force: bool, gpu_lock: str) -> None:
        self.lock, self.device, self.force = sharing.join(gpu_lock), device, force
        self.cut = cut_of(draw)
        self.folder = Path(tempfile.mkdtemp(dir=Path(gpu_lock).parent))
        _empty_caches(self.folder / "start")
        _warm_up(device)
        torch.compiler.reset()
        driver.load.cache_clear()  # an earlier slice may have had some of the same kernels
        if device == "cuda":
            _load_library_kernels(self.made(exact=False))
            sharing.release(device)
        self.built = self.made(exact=False)
        self.steps: dict[str, list[Step]] = {}
        """Each side's, at each size."""
        self.timed: dict[str, Callable[[], object]] = {}
        self.plans: dict[str, Plan] = {}
        """Of our kernels, each once."""

    def note(self, plan: Plan) -> None:
        self.plans.setdefault(repr(plan.subject.to_data()), plan)

    def made(self, exact: bool) -> BuiltSlice:
        built = BuiltSlice(self.cut, self.device, exact)
        compiling.stop_dropout(built.module)
        return built


_sides: _Sides | None = None


def _current() -> _Sides:
    if _sides is None:
        raise RuntimeError("the process that compiled the slice is gone")
    return _sides


def _empty_caches(folder: Path) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")


@cache
def _warm_up(device: str) -> None:
    """A process's first compile takes seconds longer, which must not count for one side."""
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # a graph cannot be captured on the default stream
        module = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.Linear(64, 64), torch.nn.GELU()).cuda()
        compiling.compiled(module, FUSED, force=True)(torch.ones(64, 64, device=device)).sum().backward()


def _load_library_kernels(built: BuiltSlice) -> None:
    """cuBLAS and cuDNN take up to seconds to load or build a kernel, which must not count for one side."""
    with suppress(Exception):  # then both sides fail too, and say why
        for size in range(len(built.inputs)):
            Step(built, built.module, size)()
        if any(
            weight.dim() == 4 and built.draw.layout == "contiguous" for weight in built.module.parameters()
        ):
            # As Inductor may run its convolutions.
            Step(built, built.module.to(memory_format=torch.channels_last), 0)()


def begin(draw: dict[str, Any], device: str, force: bool, gpu_lock: str) -> str:
    """Returns the card."""
    global _sides
    end()
    _sides = _Sides(draw, device, force, gpu_lock)
    return timing.card(device)


def build(side: str) -> dict[str, Any]:
    """Compiles one side as its first user would, and runs it at each size."""
    sides = _current()
    _empty_caches(sides.folder / side)
    forget_varying_sizes()
    forward = compiling.compiled(
        sides.built.module, side, sides.force, sides.note if sides.device == "cuda" else None
    )
    steps = [Step(sides.built, forward, size) for size in range(len(sides.built.inputs))]
    with fuser.report() as report, torch_internals.compiling_backward_at_once():
        start = sides.lock.clock()
        steps[0]()
        seconds = sides.lock.clock() - start
        # A module that caches something compiles again in its second call.
        for step in [*steps[1:], steps[0]]:
            step()
    sharing.release(sides.device)
    sides.steps[side] = steps
    return {"compile_seconds": seconds, "decisions": compiling.described(report)}


def check() -> dict[str, Any]:
    """Each side's `errors`; or if there is no step in fp32 to compare with, a `note` on why."""
    sides = _current()
    errors: dict[str, dict[str, Any]] = {side: {} for side in SIDES}
    exact = sides.made(exact=True)
    with sides.lock:
        for size, suffix in zip(range(len(exact.inputs)), ("", " at the second size"), strict=False):
            try:
                # TF32 is no better than fp16.
                with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                    expected = Step(exact, exact.module, size).from_the_start()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                return {"errors": errors, "note": f"it does not run in eager fp32: {error}".splitlines()[0]}
            for side in SIDES:
                found = stepping.errors(sides.steps[side][size].from_the_start(), expected)
                errors[side] |= {group + suffix: tensors for group, tensors in found.items()}
    return {"errors": errors, "note": None}


def survey() -> dict[str, Any]:
    """Each side's `peak_bytes`, and whether both steps can be CUDA graphs."""
    sides = _current()
    steps = {side: sides.steps[side][0] for side in SIDES}
    sides.timed = dict(steps)
    with sides.lock:
        peaks = {side: step.given_bytes + timing.added_bytes(step) for side, step in steps.items()}
        return {"peak_bytes": peaks, "can_capture": not any(map(timing.waits_for_gpu, steps.values()))}


def capture(side: str) -> None:
    """From now on, that side is timed as one CUDA graph."""
    sides = _current()
    with sides.lock:
        sides.timed[side] = timing.captured(sides.steps[side][0]).replay


def rounds_us() -> dict[str, list[float]]:
    """A step's time in each of a side's turns."""
    sides = _current()
    timed, sides.timed = sides.timed, {}
    with sides.lock:
        rounds = timing.calm_rounds_us(timed)
    timed.clear()
    sharing.release(sides.device)
    return rounds


def kernels_us() -> dict[str, dict[str, float]]:
    """For each side, each kernel's time in a step, the longest first."""
    sides = _current()
    return {side: timing.kernel_us(sides.steps[side][0], sides.lock) for side in SIDES}


def plans_us() -> list[dict[str, Any]]:
    """For each of our kernels by itself, the time that was predicted and the one that is measured."""
    sides, found = _current(), []
    for plan in sides.plans.values():
        times = {"predicted_us": plan.predicted_us, "measured_us": plan_times.measured_us(plan, sides.lock)}
        found.append({"name": plan.fusion.name, "shape": list(plan.subject.shape), **times})
    return found


def end() -> None:
    """Leaves the GPU's memory to the other workers."""
    global _sides
    if _sides is not None:
        device, folder, _sides = _sides.device, _sides.folder, None
        torch.compiler.reset()
        gc.collect()
        sharing.release(device)
        shutil.rmtree(folder, ignore_errors=True)
