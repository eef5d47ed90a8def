"""The programs of one region whose sizes keep changing. Together they have few kernels."""

from functools import cache

from heuristics import Device, Problem, ReductionParams, schedule
from heuristics.pick.invariance import BATCH_INVARIANT
from heuristics.pick.repertoire import MOST_KERNELS, Repertoire
from schedulers.codegen.program import Program, generate
from schedulers.planning import preferences
from schedulers.planning.plans import Plan

# A tail is short, so after its first size it makes do with a kernel for any.
MOST_TAIL_KERNELS = 2
# A region with many tails still needs these for its main kernel.
FEWEST_MAIN_KERNELS = 3


class FewKernels:
    def __init__(self) -> None:
        self._main, self._tails = Repertoire(), dict[str, Repertoire]()

    def choose(self, plan: Plan) -> tuple[ReductionParams, Program]:
        """In place of the plan's own pick. A loaded winner stays, and so does a batch-invariant pick."""

        @cache
        def program(params: ReductionParams) -> Program:
            return generate(plan.subject.resolved, plan.problem, params, plan.device, self._pick_tail)

        params, card, pins = (
            plan.params,
            preferences.usable(plan.device),
            preferences.completed(plan._pins or {}),
        )
        if not (pins.get(BATCH_INVARIANT) or preferences.winner(plan.fusion, plan.problem, card, pins)):
            self._main.most = max(FEWEST_MAIN_KERNELS, MOST_KERNELS - MOST_TAIL_KERNELS * len(self._tails))
            params = self._main.pick(plan.problem, card, params, pins, lambda each: program(each).code)
        return params, program(params)

    def _pick_tail(self, problem: Problem, device: Device) -> ReductionParams:
        repertoire = self._tails.setdefault(problem.op, Repertoire(MOST_TAIL_KERNELS))
        return repertoire.pick(problem, device, schedule(problem, device), {})
