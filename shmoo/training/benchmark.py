"""Compile all models side by side, and then measure one at a time on a quiet GPU."""

import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from shmoo.pool import Launcher, Task, WorkerStartError
from shmoo.pool.cores import usable_cores
from shmoo.pool.devices import discover_devices
from shmoo.pool.parallel import in_background
from shmoo.pool.worker import Worker
from shmoo.training.recipe import FUSED, REFERENCE, SIDES, STOCK, Recipe
from shmoo.training.results import ModelResult, Side

TASKS = "shmoo.training.tasks"
KERNELS = "kernels"
DEFAULT_BUDGET_SECONDS = 3600.0
# Models that are not ready by then are given up, so that the others are still measured.
COMPILING_SHARE = 0.8
# The sides take turns, so that a drifting clock or temperature slows both alike.
ROUNDS, STEPS_IN_ROUND = 7, 10
# Each worker has a pool of its own for Triton. They are seldom all busy, as tracing takes one core.
CORES_PER_COMPILE_THREAD = 4


class _Failed(Exception):
    """One model cannot be measured."""


class _Model:
    """A model's workers, and its result so far."""

    def __init__(
        self, recipe: Recipe, worker: Callable[[], Worker], path: Path, say: Callable[[str], None]
    ) -> None:
        self.result = ModelResult(recipe)
        self._workers = {role: worker() for role in (REFERENCE, KERNELS, *SIDES)}
        self._recipe, self._path, self._say = asdict(recipe), str(path), say

    def _call(self, role: str, task: str, deadline: float, **arguments: Any) -> Any:
        seconds = deadline - time.monotonic()
        if seconds <= 0:
            raise _Failed(f"{role}, {task}: the budget ran out")
        try:
            outcome = self._workers[role].run(Task(f"{TASKS}:{task}", arguments, seconds))
        except WorkerStartError as error:
            raise _Failed(f"{role}, {task}: {error}") from error
        if outcome.status != "ok":
            raise _Failed(f"{role}, {task}: {outcome.message}")
        return outcome.value

    def prepare(self, gpu: threading.Lock, deadline: float) -> None:
        """Work that needs much of the GPU's memory, or times anything, holds `gpu`."""
        kernels = in_background(self._build_kernels, deadline)

        def prepare(role: str) -> None:
            if role == REFERENCE:
                self._run_reference(gpu, deadline)
            else:
                decisions = self._call(role, "build", deadline, recipe=self._recipe, side=role)
                self._say(f"{self.result.recipe.model}: {role} is compiled")
                if role == FUSED:
                    self.result.decisions = decisions
                    kernels.result()
                with gpu:
                    self._call(role, "warm_up", deadline)
            self._say(f"{self.result.recipe.model}: {role} is ready")

        started = [in_background(prepare, role) for role in (FUSED, STOCK, REFERENCE)]
        wait([*started, kernels])
        for future in started:
            future.result()

    def _build_kernels(self, deadline: float) -> None:
        with suppress(_Failed):  # only a head start: the fused side compiles whatever is missing
            self._call(KERNELS, "build_kernels", deadline, recipe=self._recipe)
        self._workers[KERNELS].stop()

    def _run_reference(self, gpu: threading.Lock, deadline: float) -> None:
        self._call(REFERENCE, "load", deadline, recipe=self._recipe)
        with gpu:
            try:
                found = self._call(REFERENCE, "reference", deadline, path=self._path)
            finally:
                self._workers[REFERENCE].stop()
        self.result.card, self.result.reference_losses = found["card"], found["losses"]

    def measure(self, deadline: float, profile: bool) -> None:
        sides = {role: Side(**self._call(role, "train", deadline, path=self._path)) for role in SIDES}
        for turn in range(ROUNDS):
            for role in reversed(SIDES) if turn % 2 else SIDES:
                if (ms := self._call(role, "step_ms", deadline, steps=STEPS_IN_ROUND)) is not None:
                    sides[role].rounds_ms.append(ms)
        self.result.stock, self.result.fused = sides[STOCK], sides[FUSED]
        for role in SIDES if profile else ():
            try:
                sides[role].kernels_ms = self._call(role, "kernel_ms", deadline)
            except _Failed as failure:  # the times stand without it
                self._say(f"{self.result.recipe.model} has no profile: {failure}")

    def attempt(self, work: Callable[..., None], *arguments: Any) -> None:
        try:
            work(*arguments)
        except _Failed as failure:
            self.result.failure = str(failure)
            self._say(f"{self.result.recipe.model} failed: {self.result.failure.splitlines()[0]}")
            self.stop()

    def stop(self) -> None:
        for worker in self._workers.values():
            worker.stop()


def run(
    recipes: Sequence[Recipe], say: Callable[[str], None], budget: float | None = None, profile: bool = False
) -> Iterator[ModelResult]:
    """Yields each model's result, or its failure, as soon as it is known. `say` gets the progress."""
    budget = DEFAULT_BUDGET_SECONDS if budget is None else budget
    if not 0 < budget < float("inf"):
        raise ValueError(f"budget must be a positive number, not {budget}")
    start, gpu = time.monotonic(), threading.Lock()

    def note(text: str) -> None:
        say(f"{time.monotonic() - start:4.0f} s  {text}")

    with tempfile.TemporaryDirectory(prefix="shmoo-") as folder, closing(Launcher()) as launcher:
        variables = _variables(launcher, any(recipe.device == "cuda" for recipe in recipes))
        models = [
            _Model(recipe, lambda: Worker(launcher, variables), Path(folder, f"{number}.pt"), note)
            for number, recipe in enumerate(recipes)
        ]
        ready_by = start + COMPILING_SHARE * budget
        for future in [
            in_background(lambda m: m.attempt(m.prepare, gpu, ready_by), model) for model in models
        ]:
            future.result()
        for model in models:
            if model.result.failure is None:
                model.attempt(model.measure, start + budget, profile)
            yield model.result
            model.stop()


def _variables(launcher: Launcher, on_gpu: bool) -> dict[str, str | None]:
    devices = discover_devices(launcher) if on_gpu else [""]
    if not devices:
        raise ValueError("a benchmark needs a GPU, and none is visible")
    return {
        "CUDA_VISIBLE_DEVICES": devices[0],
        "TRITON_INTERPRET": None if on_gpu else "1",
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": str(max(1, usable_cores() // CORES_PER_COMPILE_THREAD)),
    }
