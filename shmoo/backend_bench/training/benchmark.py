"""The steps of one model, as the parent sees them. Each side has a worker of its own."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from heuristics.arithmetic import cdiv, clamp
from shmoo.backend_bench.runner import Crowded, Entry, Failed, Runner, open_runner
from shmoo.backend_bench.sides import FUSED, ROUNDS, SIDES, STOCK, in_turns
from shmoo.backend_bench.training.recipe import Recipe
from shmoo.backend_bench.training.results import ModelResult, Side
from shmoo.pool.cores import usable_cores
from shmoo.pool.parallel import in_background

TASKS = "shmoo.backend_bench.training.tasks"
# A step holds about 10 GB, so this many fit on a large card. One that does not is run again, alone.
STEPS_AT_ONCE = 4
# Each side has a pool of its own for Triton. They are seldom all busy, as tracing takes one core.
COMPILE_THREADS_PER_CORE = 4
# Without CUDA graphs the host may bound a step, and its speed drifts by a tenth from one turn to the next.
# So if a side's rounds spread more than a GPU's would, there are more of them.
STEADY_SPREAD, MORE_ROUNDS = 0.02, 3 * ROUNDS


def _at_once(work: Callable[[str], Any]) -> dict[str, Any]:
    """Waits for both sides even if one fails, since a worker takes one task at a time."""
    started = {side: in_background(work, side) for side in SIDES}
    wait(started.values())
    return {side: future.result() for side, future in started.items()}


class _Shared:
    """What the models of a run have in common."""

    references: Future[None]
    """Done when each model's steps in fp32 have been tried once."""

    def __init__(self, runner: Runner, models: int) -> None:
        cores, processes = usable_cores(), len(SIDES) * models
        self.threads = clamp(cdiv(COMPILE_THREADS_PER_CORE * cores, processes), 1, cdiv(cores, len(SIDES)))
        self.room = threading.Semaphore(STEPS_AT_ONCE)
        """Held by work that needs much of the GPU's memory."""
        self.reference_worker = runner.worker()

    def run_references(self, models: Sequence["_Model"]) -> None:
        """One process serves all models, on a GPU that is idle while they compile."""
        with self.room:
            for model in models:
                with suppress(Failed):
                    model.run_reference()
            self.reference_worker.stop()


class _Model(Entry[ModelResult]):
    def __init__(self, runner: Runner, recipe: Recipe, number: int, shared: _Shared) -> None:
        super().__init__(runner, recipe.model, ModelResult(recipe))
        self._shared, self._path, self._is_built = shared, str(runner.folder / f"{number}.pt"), False
        self._sides: dict[str, Side] = {}
        # Each side starts with empty caches of its own, so that its compile time is a first user's.
        self._workers = {
            side: runner.worker(
                shared.threads,
                TORCHINDUCTOR_CACHE_DIR=str(runner.folder / side),
                TRITON_CACHE_DIR=str(runner.folder / side / "triton"),
            )
            for side in SIDES
        }

    def _task(self, side: str, task: str, /, **arguments: Any) -> Any:
        return self.runner.call(self._workers[side], f"{side}, {task}", f"{TASKS}:{task}", **arguments)

    def _on_both(self, task: str, **arguments: Any) -> dict[str, Any]:
        return _at_once(lambda side: self._task(side, task, **arguments))

    def compile(self) -> bool:
        if not self._is_built:
            self._is_built = True
            _at_once(self._build)
            if self.result.failure:
                self.close()
            self._shared.references.result()
        cold = [side for side in SIDES if side not in self._sides]
        if self.result.failure is None and (cold or self._lacks_reference):
            if not self.alone:
                raise Crowded
            for side in cold:
                self._warm_up(side, alone=True)
            try:
                self.run_reference()
            except Failed as failure:  # the times stand without it
                self.fail(failure)
            self._shared.reference_worker.stop()
        return len(self._sides) == len(SIDES)

    def _build(self, side: str) -> None:
        try:
            recipe = asdict(self.result.recipe)
            self._task(side, "build", recipe=recipe, side=side, gpu_lock=self.runner.gpu_lock)
            self.note(f"{side} is compiled")
            with self._shared.room:
                if self.result.failure is None:
                    self._warm_up(side, alone=False)
        except Failed as failure:
            self.fail(failure)

    def _warm_up(self, side: str, alone: bool) -> None:
        if found := self._task(side, "warm_up", alone=alone):
            self._sides[side] = Side(found["losses"], found["compile_seconds"])
            self.result.card = found["card"]
            if side == FUSED:
                self.result.decisions = found["decisions"]
            self.note(f"{side} is ready")

    @property
    def _lacks_reference(self) -> bool:
        return self.result.recipe.check and not self.result.reference_losses

    def run_reference(self) -> None:
        if self._lacks_reference and self.result.failure is None:
            worker, how = (
                self._shared.reference_worker,
                {"recipe": asdict(self.result.recipe), "path": self._path},
            )
            self.result.reference_losses = self.runner.call(worker, "fp32", f"{TASKS}:reference", **how)
            self.note("fp32 is ready")

    def measure(self) -> bool:
        def step_ms(side: str) -> Any:
            return self._task(side, "step_ms")

        result = self.result
        result.stock, result.fused = self._sides[STOCK], self._sides[FUSED]
        rounds = in_turns(step_ms)
        if any(own and max(own) > (1 + STEADY_SPREAD) * min(own) for own in rounds.values()):
            rounds = {side: rounds[side] + more for side, more in in_turns(step_ms, MORE_ROUNDS).items()}
        result.store("rounds_without_graphs_ms", rounds)
        result.store("peak_bytes", self._on_both("capture"))
        result.store("rounds_ms", in_turns(step_ms))
        if result.reference_losses:
            result.store("errors", self._on_both("errors", path=self._path))
        return True

    def profile(self) -> None:
        self.result.store("kernels_ms", self._on_both("kernel_ms"))

    def close(self) -> None:
        _at_once(lambda side: self._workers[side].stop())


def run(
    recipes: Sequence[Recipe], say: Callable[[str], None], budget: float | None = None
) -> Iterator[ModelResult]:
    """Yields each model's result, or its failure, as soon as it is known. `say` gets the progress."""
    with open_runner(any(recipe.device == "cuda" for recipe in recipes), say, budget) as runner:
        shared = _Shared(runner, len(recipes))
        models = [_Model(runner, recipe, number, shared) for number, recipe in enumerate(recipes)]
        shared.references = in_background(shared.run_references, models)
        yield from runner.run(models)
