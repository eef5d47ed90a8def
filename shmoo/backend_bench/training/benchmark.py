"""Compile all models side by side, and then measure one at a time on a quiet GPU."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from heuristics.arithmetic import cdiv, clamp
from shmoo.backend_bench.crew import Crew, Failed, open_crew
from shmoo.backend_bench.sides import FUSED, ROUNDS, SIDES, STOCK, turns
from shmoo.backend_bench.training.recipe import Recipe
from shmoo.backend_bench.training.results import ModelResult, Side
from shmoo.pool.cores import usable_cores
from shmoo.pool.parallel import in_background, map_in_parallel
from shmoo.pool.worker import Worker

TASKS = "shmoo.backend_bench.training.tasks"
# A step holds about 10 GB, so this many fit on a large card. One that does not is run again, alone.
STEPS_AT_ONCE = 4
# Each side has a pool of its own for Triton. They are seldom all busy, as tracing takes one core.
COMPILE_THREADS_PER_CORE = 4
# Without CUDA graphs the host may bound a step, and its speed drifts by a tenth from one turn to the next.
ROUNDS_WITHOUT_GRAPHS = 4 * ROUNDS


def _on_both(work: Callable[[str], Any]) -> dict[str, Any]:
    """Waits for both sides even if one fails, since a worker takes one task at a time."""
    started = {side: in_background(work, side) for side in SIDES}
    wait(started.values())
    return {side: future.result() for side, future in started.items()}


class _Model:
    """A model's workers, and its result so far."""

    def __init__(self, recipe: Recipe, crew: Crew, number: int, compile_threads: int) -> None:
        self.result = ModelResult(recipe)
        self._crew, self._name, self._path = crew, recipe.model, str(crew.folder / f"{number}.pt")
        self._sides: dict[str, Side] = {}
        # Each side starts with empty caches of its own, so that its compile time is a first user's.
        self._workers = {
            side: crew.worker(
                compile_threads,
                TORCHINDUCTOR_CACHE_DIR=str(crew.folder / side),
                TRITON_CACHE_DIR=str(crew.folder / side / "triton"),
            )
            for side in SIDES
        }

    def _call(self, role: str, task: str, **arguments: Any) -> Any:
        return self._crew.call(self._workers[role], f"{role}, {task}", f"{TASKS}:{task}", **arguments)

    @property
    def is_ready(self) -> bool:
        return len(self._sides) == len(SIDES)

    def prepare(self, room: threading.Semaphore) -> None:
        """Work that needs much of the GPU's memory holds `room`."""

        def prepare(side: str) -> None:
            try:
                recipe = asdict(self.result.recipe)
                self._call(side, "build", recipe=recipe, side=side, gpu_lock=self._crew.gpu_lock)
                self._crew.say(f"{self._name}: {side} is compiled")
                with room:
                    if self.result.failure is None:
                        self._warm_up(side, alone=False)
            except Failed as failure:
                self._fail(failure)

        _on_both(prepare)
        if self.result.failure:
            self.stop()

    def _warm_up(self, side: str, alone: bool) -> None:
        if found := self._call(side, "warm_up", alone=alone):
            self._sides[side] = Side(found["losses"], found["compile_seconds"])
            self.result.card = found["card"]
            if side == FUSED:
                self.result.decisions = found["decisions"]
            self._crew.say(f"{self._name}: {side} is ready")

    def run_reference(self, worker: Worker) -> None:
        recipe = self.result.recipe
        if recipe.check and not self.result.reference_losses and self.result.failure is None:
            arguments = {"recipe": asdict(recipe), "path": self._path}
            self.result.reference_losses = self._crew.call(worker, "fp32", f"{TASKS}:reference", **arguments)
            self._crew.say(f"{self._name}: fp32 is ready")

    def catch_up(self, reference_worker: Worker) -> None:
        """Repeats what may have failed only because the GPU was crowded."""
        try:
            for side in SIDES:
                if side not in self._sides and self.result.failure is None:
                    self._warm_up(side, alone=True)
            self.run_reference(reference_worker)
        except Failed as failure:
            self._fail(failure)

    def measure(self) -> None:
        """A failure keeps the figures that came before it."""
        sides = self._sides
        self.result.stock, self.result.fused = sides[STOCK], sides[FUSED]
        try:
            for side, rounds in self._rounds_ms(ROUNDS_WITHOUT_GRAPHS).items():
                sides[side].rounds_without_graphs_ms = rounds
            for side, peak_bytes in _on_both(lambda side: self._call(side, "capture")).items():
                sides[side].peak_bytes = peak_bytes
            for side, rounds in self._rounds_ms(ROUNDS).items():
                sides[side].rounds_ms = rounds
            if self.result.reference_losses:
                for side, errors in _on_both(
                    lambda side: self._call(side, "errors", path=self._path)
                ).items():
                    sides[side].errors = errors
        except Failed as failure:
            self._fail(failure)
            return
        try:
            for side, kernels in _on_both(lambda side: self._call(side, "kernel_ms")).items():
                sides[side].kernels_ms = kernels
        except Failed as failure:  # some hosts allow no profiler
            self._crew.say(f"{self._name} has no profile: {failure}")

    def _rounds_ms(self, count: int) -> dict[str, list[float]]:
        rounds: dict[str, list[float]] = {side: [] for side in SIDES}
        for side in turns(count):
            if (ms := self._call(side, "step_ms")) is not None:
                rounds[side].append(ms)
        return rounds

    def _fail(self, failure: Failed) -> None:
        if self.result.failure is None:
            self.result.failure = str(failure)
            self._crew.say(f"{self._name} failed in {failure}")

    def stop(self) -> None:
        _on_both(lambda side: self._workers[side].stop())


def run(
    recipes: Sequence[Recipe], say: Callable[[str], None], budget: float | None = None
) -> Iterator[ModelResult]:
    """Yields each model's result, or its failure, as soon as it is known. `say` gets the progress."""
    with open_crew(any(recipe.device == "cuda" for recipe in recipes), budget, say) as crew:
        cores, processes = usable_cores(), len(SIDES) * len(recipes)
        threads = clamp(cdiv(COMPILE_THREADS_PER_CORE * cores, processes), 1, cdiv(cores, len(SIDES)))
        models = [_Model(recipe, crew, number, threads) for number, recipe in enumerate(recipes)]
        room, reference_worker = threading.Semaphore(STEPS_AT_ONCE), crew.worker()

        def run_references(worker: Worker) -> None:
            """One process serves all models, on a GPU that is idle while they compile."""
            with room:
                for model in models:
                    with suppress(Failed):
                        model.run_reference(worker)
                worker.stop()

        references = in_background(run_references, reference_worker)
        map_in_parallel(lambda model: model.prepare(room), models)
        references.result()
        for model in models:
            model.catch_up(reference_worker)
        reference_worker.stop()
        crew.say("measuring")
        crew.start_measuring()
        for model in models:
            if model.is_ready:
                model.measure()
            yield model.result
            model.stop()
        crew.say("done")
