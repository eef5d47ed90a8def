"""Compile the cases on all cores, and then measure one at a time."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from shmoo.backend_bench.crew import Failed, open_crew
from shmoo.backend_bench.regions.results import CaseResult, Side
from shmoo.backend_bench.sides import FUSED, STOCK
from shmoo.pool.cores import MAX_COMPILE_PROCESSES, usable_cores
from shmoo.pool.parallel import map_in_parallel
from shmoo.pool.worker import Worker

TASKS = "shmoo.backend_bench.regions.tasks"


def run(
    names: Sequence[str],
    say: Callable[[str], None],
    budget: float | None = None,
    *,
    force: bool = False,
    profile: bool = False,
    device: str = "cuda",
) -> Iterator[CaseResult]:
    """Yields each case's result, or its failure, as soon as it is known. The CPU runs tiny sizes, untimed."""
    results = [CaseResult(name) for name in names]
    waiting = deque(results)
    homes: dict[str, Worker] = {}

    with open_crew(device == "cuda", budget, say) as crew:

        def call(result: CaseResult, task: str) -> Any:
            arguments = {"name": result.name, "device": device, "force": force, "gpu_lock": crew.gpu_lock}
            return crew.call(homes[result.name], task, f"{TASKS}:{task}", **arguments)

        def build_some(worker: Worker) -> None:
            with suppress(IndexError):
                while result := waiting.popleft():
                    homes[result.name] = worker
                    try:
                        result.decisions = call(result, "build")
                    except Failed as failure:
                        result.failure = str(failure)
                        crew.say(f"{result.name} failed in {failure}")

        def measure(result: CaseResult) -> None:
            found = call(result, "measure")
            result.card, result.same_mask = found["card"], found["same_mask"]
            result.stock, result.fused = Side(**found["sides"][STOCK]), Side(**found["sides"][FUSED])
            try:
                if profile:
                    kernels = call(result, "kernel_us")
                    result.stock.kernels_us, result.fused.kernels_us = kernels[STOCK], kernels[FUSED]
            except Failed as failure:  # the times stand without it
                crew.say(f"{result.name} has no profile: {failure}")

        count = min(len(results), usable_cores(), MAX_COMPILE_PROCESSES)
        crew.say(f"compiling {len(results)} cases in {count} processes")
        map_in_parallel(build_some, [crew.worker() for _ in range(count)])
        crew.say("measuring")
        crew.start_measuring()
        for result in results:
            try:
                if result.failure is None:
                    measure(result)
            except Failed as failure:
                result.failure = str(failure)
            yield result
        crew.say("done")
