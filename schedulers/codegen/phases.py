"""A kernel that waits for other blocks is written as phases, of which a launch runs FIRST to LAST.

So one source serves a cooperative launch, and a launch for each phase.
"""

from contextlib import AbstractContextManager

from schedulers.codegen.kernel_ir import Builder


class Phases:
    def __init__(self, code: Builder, per_stage: int) -> None:
        """`per_stage` counts the waits after each stage of reductions. With none, there is one phase."""
        self._code, self.per_stage = code, per_stage

    def count(self, stages: int) -> int:
        return stages * self.per_stage + 1

    def during(self, number: int, waits: int = 0) -> AbstractContextManager[None]:
        """In the launch that runs pass `number`, or what comes so many `waits` after it."""
        phase = number * self.per_stage + waits
        return self._when(f"FIRST <= {phase} and {phase} <= LAST")

    def since(self, number: int) -> AbstractContextManager[None]:
        """In the launch that runs pass `number`, and in every later one."""
        return self._when(f"{number * self.per_stage} <= LAST")

    def across(self, number: int) -> AbstractContextManager[None]:
        """In a launch that runs pass `number` and goes on."""
        phase = number * self.per_stage
        return self._when(f"FIRST <= {phase} and {phase} < LAST")

    def after_first_launch(self) -> AbstractContextManager[None]:
        return self._when("FIRST > 0")

    def _when(self, condition: str) -> AbstractContextManager[None]:
        return self._code.when(condition if self.per_stage else None, constant=True)
