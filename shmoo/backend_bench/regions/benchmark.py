"""The steps of one case, as the parent sees them. Each is a task in the worker that compiled it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shmoo.backend_bench.regions.results import CaseResult, Liger, Side
from shmoo.backend_bench.runner import Entry, Failed, Runner, open_runner
from shmoo.backend_bench.sides import SIDES
from shmoo.pool.cores import MAX_COMPILE_PROCESSES, usable_cores

TASKS = "shmoo.backend_bench.regions.tasks"
# A step over a vocabulary holds up to 8 GB while Inductor tunes its kernels, and all workers share the card.
STEPS_AT_ONCE = 6


class _Case(Entry[CaseResult]):
    def __init__(
        self, runner: Runner, name: str, device: str, force: bool, profile: bool, room: threading.Semaphore
    ) -> None:
        super().__init__(runner, name, CaseResult(name))
        self._arguments = {"name": name, "device": device, "force": force, "gpu_lock": runner.gpu_lock}
        self._wants_profile, self._room = profile, room

    def _task(self, task: str) -> Any:
        return self.call(task, f"{TASKS}:{task}", **self._arguments)

    def compile(self) -> bool:
        self._task("build")
        with self._room:
            self.result.decisions = self._task("warm_up")
        return True

    def measure(self) -> bool:
        result, found = self.result, self._task("measure")
        result.card, result.same_mask = found["card"], found["same_mask"]
        result.stock, result.fused = (Side(**found["sides"][side]) for side in SIDES)
        result.limit_rounds_us = found.get("limit_rounds_us", [])
        if found.get("has_liger"):
            try:
                result.liger = Liger(**self._task("beside_liger"))
            except Failed as failure:
                self.note(f"no figures for Liger, after a failure in {failure}")
        return self._wants_profile

    def profile(self) -> None:
        self.result.store("kernels_us", self._task("kernel_us"))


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
    with open_runner(device == "cuda", say, budget) as runner:
        count = min(len(names), usable_cores(), MAX_COMPILE_PROCESSES)
        runner.say(f"compiling {len(names)} cases in {count} processes")
        room = threading.Semaphore(STEPS_AT_ONCE)
        cases = [_Case(runner, name, device, force, profile, room) for name in names]
        yield from runner.run(cases, [runner.worker() for _ in range(count)])
