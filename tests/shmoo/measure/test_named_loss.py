"""Cross-entropy by its name, in `Problem.of` and in a sweep."""

import pytest
import torch

from heuristics import Device, Problem, schedule
from schedulers import functional
from schedulers.planning.source import generated_source
from schedulers.planning.tuned import Key
from shmoo.measure import peers
from shmoo.measure.case import Case
from shmoo.results.row import LIMIT
from shmoo.sizes.details import op_named
from shmoo.sizes.size import Size
from shmoo.workload import DIRECTIONS, workloads
from tests.conftest import DEVICE
from tests.schedulers.support import pinning, randn

CARD = Device.named("h100")


def both_directions(*shape, dtype="bfloat16"):
    return workloads([Size(*shape, op=op_named("CrossEntropyLoss"))], DIRECTIONS, dtype)


def test_it_is_the_problem_that_the_op_runs_so_that_winners_apply():
    with pinning() as used:
        x = randn(6, 40, dtype=torch.float16).requires_grad_()
        functional.cross_entropy(x, torch.arange(6, device=DEVICE)).backward()
    for workload, (problem, _) in zip(both_directions(6, 40, dtype="float16"), used, strict=True):
        fusion = workload.subject().fusion
        assert Key.of("", fusion, workload.problem()) == Key.of("", fusion, problem)


@pytest.mark.parametrize("shape", [(256, 1000), (100_000, 10), (8192, 50_257), (64, 151_936)], ids=str)
def test_it_gets_the_pick_and_the_kernel_of_its_fusion(shape):
    for workload in both_directions(*shape):
        problem = Problem.of(workload.op, shape, "bfloat16")
        params = schedule(workload.subject().problem, CARD)
        assert schedule(problem, CARD) == params
        assert generated_source(problem, CARD) == workload.program(CARD, params).source


def test_a_sweep_checks_our_kernel_and_torchs():
    for workload in both_directions(5, 37, dtype="float32"):
        case = Case(workload, torch.device(DEVICE), 1)
        assert case.check_call(case.calls(schedule(workload.problem(), CARD))[0]) is None
        name, (peer,) = next(iter(case.fusion.outputs)), peers.calls("aten", case)
        torch.testing.assert_close(peer().flatten(), case.sets[0][name].flatten())
        peers.calls(LIMIT, case)[0]()


def test_it_takes_only_a_matrix():
    with pytest.raises(ValueError, match="rows of a matrix"):
        Problem.of("cross_entropy", (4, 5, 6), "float32")
