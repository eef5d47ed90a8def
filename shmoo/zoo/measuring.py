"""What the workers do on a GPU. Each keeps both sides of one slice, from `begin` to `end`."""

import gc
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import torch

from heuristics.arithmetic import clamp
from schedulers import fuser, torch_internals
from schedulers.torch_internals.varying_sizes import forget_varying_sizes
from shmoo.contest import working
from shmoo.contest.sides import FUSED, SIDES, turns
from shmoo.zoo import stepping
from shmoo.zoo.specimen import Specimen
from shmoo.zoo.stepping import Step
from shmoo.zoo.tasks import cut_of

# One side's turn at the GPU.
TURN_MS, FEWEST_STEPS, MOST_STEPS = 10.0, 2, 200
# Other workers wait for the GPU to time anything, but not to run a step once. If that slowed half of the
# turns by this factor, all are taken again.
UNSTEADY, MOST_TRIES = 1.03, 3


class _Contest:
    def __init__(self, draw: dict[str, Any], device: str, force: bool, gpu_lock: str) -> None:
        self.lock, self.device, self.force = working.join(gpu_lock), device, force
        self.cut = cut_of(draw)
        self.folder = Path(tempfile.mkdtemp(dir=Path(gpu_lock).parent))
        _empty_caches(self.folder / "start")
        _warm_up(device)
        torch.compiler.reset()
        self.specimen = self.made(exact=False)
        self.steps: dict[str, list[Step]] = {}
        """Each side's, at each size."""
        self.timed: dict[str, Callable[[], object]] = {}

    def made(self, exact: bool) -> Specimen:
        specimen = Specimen(self.cut, self.device, exact)
        working.stop_dropout(specimen.module)
        return specimen


_contest: _Contest | None = None


def _current() -> _Contest:
    if _contest is None:
        raise RuntimeError("the process that compiled the slice is gone")
    return _contest


def _empty_caches(folder: Path) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")


@cache
def _warm_up(device: str) -> None:
    """A process's first compile takes seconds longer, which must not count for one side."""
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # a graph cannot be captured on the default stream
        module = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.Linear(64, 64), torch.nn.GELU()).cuda()
        working.compiled(module, FUSED, force=True)(torch.ones(64, 64, device=device)).sum().backward()


def begin(draw: dict[str, Any], device: str, force: bool, gpu_lock: str) -> str:
    """Returns the card."""
    global _contest
    end()
    _contest = _Contest(draw, device, force, gpu_lock)
    return working.card(device)


def build(side: str) -> dict[str, Any]:
    """Compiles one side as its first user would, and runs it at each size."""
    contest = _current()
    _empty_caches(contest.folder / side)
    forget_varying_sizes()
    forward = working.compiled(contest.specimen.module, side, contest.force)
    steps = [Step(contest.specimen, forward, size) for size in range(len(contest.specimen.inputs))]
    with fuser.report() as report, torch_internals.compiling_backward_at_once():
        start = time.monotonic() - contest.lock.waited_seconds
        steps[0]()
        seconds = time.monotonic() - contest.lock.waited_seconds - start
        for step in [
            *steps[1:],
            steps[0],
        ]:  # a module that caches something compiles again in its second call
            step()
    working.release(contest.device)
    contest.steps[side] = steps
    return {"compile_seconds": seconds, "decisions": working.described(report)}


def check() -> dict[str, Any]:
    """Each side's `errors`; or if there is no step in fp32 to compare with, a `note` on why."""
    contest = _current()
    errors: dict[str, dict[str, Any]] = {side: {} for side in SIDES}
    with contest.lock:
        exact = contest.made(exact=True)
        for size, suffix in zip(range(len(exact.inputs)), ("", " at the second size"), strict=False):
            try:
                with torch.backends.cudnn.flags(
                    enabled=True, allow_tf32=False
                ):  # TF32 is no better than fp16
                    expected = Step(exact, exact.module, size).from_the_start()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                return {"errors": errors, "note": f"it does not run in eager fp32: {error}".splitlines()[0]}
            for side in SIDES:
                found = stepping.errors(contest.steps[side][size].from_the_start(), expected)
                errors[side] |= {group + suffix: tensors for group, tensors in found.items()}
    return {"errors": errors, "note": None}


def survey() -> dict[str, Any]:
    """Each side's `peak_bytes`, and whether both steps can be CUDA graphs."""
    contest = _current()
    steps = {side: contest.steps[side][0] for side in SIDES}
    contest.timed = dict(steps)
    with contest.lock:
        peaks = {side: step.given_bytes + working.added_bytes(step) for side, step in steps.items()}
        return {"peak_bytes": peaks, "can_capture": not any(map(working.waits_for_gpu, steps.values()))}


def capture(side: str) -> None:
    """From now on, that side is timed as one CUDA graph."""
    contest = _current()
    with contest.lock:
        contest.timed[side] = working.captured(contest.steps[side][0]).replay


def rounds_us() -> dict[str, list[float]]:
    """A step's time in each of a side's turns."""
    contest = _current()
    timed, contest.timed = contest.timed, {}
    with contest.lock:
        slowest = max(working.mean_ms(step, 1) for step in timed.values())
        count = clamp(int(TURN_MS / slowest), FEWEST_STEPS, MOST_STEPS)
        for _ in range(MOST_TRIES):
            rounds: dict[str, list[float]] = {side: [] for side in SIDES}
            for side in turns():
                rounds[side].append(1000 * working.mean_ms(timed[side], count))
            if all(median(times) < UNSTEADY * min(times) for times in rounds.values()):
                break
    timed.clear()
    working.release(contest.device)
    return rounds


def kernels_us() -> dict[str, dict[str, float]]:
    """For each side, each kernel's time in a step, the longest first."""
    contest = _current()
    return {side: working.kernel_us(contest.steps[side][0], contest.lock) for side in SIDES}


def end() -> None:
    """Leaves the GPU's memory to the other workers."""
    global _contest
    if _contest is not None:
        device, folder, _contest = _contest.device, _contest.folder, None
        torch.compiler.reset()
        gc.collect()
        working.release(device)
        shutil.rmtree(folder, ignore_errors=True)
