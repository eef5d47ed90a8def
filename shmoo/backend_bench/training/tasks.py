"""What runs in the workers. Each side keeps one trainer from one task to the next."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from heuristics.arithmetic import clamp
from schedulers import fuser, torch_internals
from shmoo.backend_bench.sides import FUSED
from shmoo.backend_bench.training.recipe import Recipe
from shmoo.backend_bench.training.trainer import Trainer
from shmoo.backend_bench.worker import compiling, sharing, timing
from shmoo.backend_bench.worker.errors import relative_error

# One side's turn at the GPU.
TURN_MS, FEWEST_STEPS, MOST_STEPS = 100.0, 3, 50


class _Compiled(Exception):
    """Ends the call that made torch compile, before anything runs."""


class _Side:
    def __init__(self, recipe: Recipe, side: str, gpu_lock: str) -> None:
        self.lock = sharing.join(gpu_lock)
        self.trainer = Trainer(recipe, mixed=True)
        compiled = partial(torch.compile, backend=self._backend(side), dynamic=False)
        self.trainer.forward, self.trainer.clip = compiled(self.trainer.forward), compiled(self.trainer.clip)
        self.held = True
        self.decisions: list[dict[str, Any]] = []
        self.compile_seconds, self.last_step_ms = 0.0, TURN_MS

    def _backend(self, side: str) -> Callable[..., Any]:
        options = {"schedulers.force": self.trainer.recipe.force}

        def backend(module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            if side == FUSED:
                compiled = fuser.backend(module, inputs, options=options)
            else:
                compiled = torch_internals.inductor(None, None)(module, inputs)

            def run(*arguments: Any) -> Any:
                if self.held:
                    raise _Compiled
                return compiled(*arguments)

            return run

        return backend

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Collects the decisions and the time, without that spent waiting for other workers."""
        start = self.lock.clock()
        with fuser.report() as report, torch_internals.compiling_backward_at_once():
            try:
                yield
            finally:
                self.compile_seconds += self.lock.clock() - start
                self.decisions += compiling.described(report)


_side: _Side


def build(recipe: dict[str, Any], side: str, gpu_lock: str) -> None:
    """Compiles forward and backward. They do not run yet: all models at once would not fit on the GPU."""
    global _side
    _side = _Side(Recipe(**recipe), side, gpu_lock)
    with _side.compiling(), suppress(_Compiled):
        _side.trainer.step()
    _side.held = False


def warm_up(alone: bool) -> dict[str, Any] | None:
    """Takes the first step, which ends the compile, and trains. None if others left too little memory."""
    trainer, found = _side.trainer, None
    with suppress(*() if alone else (torch.OutOfMemoryError,)):
        with _side.compiling():
            trainer.step()
        losses = trainer.losses() if trainer.recipe.check else []
        found = {"losses": losses, "compile_seconds": _side.compile_seconds, "decisions": _side.decisions}
    gc.collect()
    gc.freeze()  # a later collection would walk all that compiling left, in the middle of a timed step
    trainer.release()
    return found and found | {"card": timing.card(trainer.recipe.device)}


def reference(recipe: dict[str, Any], path: str) -> list[float]:
    """Trains in eager fp32, saves the first step's results at `path`, and returns the losses."""
    try:
        return _train_exactly(Trainer(Recipe(**recipe), mixed=False), path)
    finally:
        gc.collect()
        sharing.release(recipe["device"])


def _train_exactly(trainer: Trainer, path: str) -> list[float]:
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # TF32 is no more exact than fp16
        torch.save(trainer.first_step(), path)
    torch.set_float32_matmul_precision("high")  # without TF32, a transformer's steps take minutes
    try:
        return trainer.losses()
    finally:
        torch.set_float32_matmul_precision("highest")


def capture() -> int | None:
    """From now on a step is one CUDA graph. Returns its peak memory, or None with no GPU."""
    return _side.trainer.capture() if _side.trainer.recipe.device == "cuda" else None


def errors(path: str) -> dict[str, float]:
    """Of the first step, against the reference at `path`."""
    found, expected = _side.trainer.first_step(), torch.load(path)
    return {name: relative_error(found[name], expected[name]) for name in expected}


def step_ms() -> float | None:
    """The mean of several steps. None with no GPU."""
    trainer = _side.trainer
    if trainer.recipe.device != "cuda":
        return None
    steps = clamp(int(TURN_MS / _side.last_step_ms), FEWEST_STEPS, MOST_STEPS)
    _side.last_step_ms = timing.mean_ms(trainer.step, steps)
    return _side.last_step_ms


def kernel_ms() -> dict[str, float]:
    """Each kernel's time in a step, the longest first."""
    if _side.trainer.recipe.device != "cuda":
        return {}
    return {name: us / 1000 for name, us in timing.kernel_us(_side.trainer.step, _side.lock).items()}
