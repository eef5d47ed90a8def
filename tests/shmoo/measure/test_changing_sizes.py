"""A plan from a graph with dynamic shapes takes sizes as scalars, and a sweep must pass the real ones."""

import torch

from schedulers.fuser.hooks import Backend
from schedulers.fuser.settings import Settings
from shmoo.measure.case import Case
from shmoo.workload import Workload
from tests.conftest import DEVICE


def joined(a, b):
    return torch.cat([a, b]).softmax(1)


def test_a_join_of_two_batches_is_read_within_its_parts():
    a, b, plans = torch.randn(5, 24, device=DEVICE), torch.randn(9, 24, device=DEVICE), []
    torch.compile(joined, backend=Backend(Settings(force=True, on_plan=plans.append)), dynamic=True)(a, b)
    (plan,) = plans
    case = Case(Workload.of_plan(plan), torch.device(DEVICE), sets=1)
    assert 5 in [abs(case.scalars[name]) for name in plan.fusion.integers]
    assert case.check_call(case.calls(plan.params)[0]) is None
