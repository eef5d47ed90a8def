import pytest
import torch

from heuristics import schedule
from shmoo.measure.case import Case
from shmoo.workload import OPS, Workload
from tests.conftest import DEVICE
from tests.schedulers.support import CARD


@pytest.fixture(params=OPS.values())
def case(request):
    return Case(Workload(request.param, "float16", 2, 8, 5, 5), torch.empty(0, device=DEVICE).device, sets=2)


def test_the_check_passes_a_right_kernel_every_time_and_leaves_its_inputs_alone(case):
    call = case.calls(schedule(case.workload.problem(), CARD))[0]
    inputs = [case.sets[0]["x"], *case.vectors.values()]
    before = [tensor.clone() for tensor in inputs]
    assert [case.check_call(call), case.check_call(call)] == [None, None]
    assert all(map(torch.equal, inputs, before))


def test_the_check_catches_a_fault_in_any_output(case):
    call = case.calls(schedule(case.workload.problem(), CARD))[0]
    outputs = [operand.name for operand in case.workload.problem().operands if operand.output]
    for name in outputs:

        def spoiled(name=name):
            call()
            case.sets[0][name][-1, -1, -1, -1] += 0.1

        assert case.check_call(spoiled).startswith(f"{name} differs")
    assert "unwritten" in case.check_call(lambda: None)
