"""What shows only in the code that is generated for a GPU."""

from contextlib import closing

import pytest

from heuristics import Device
from heuristics.model.resources import RESERVED_SHARED_BYTES
from shmoo.pool import Launcher, Task
from shmoo.pool.roles import compile_worker


@pytest.fixture(scope="module")
def call():
    with closing(Launcher()) as launcher:
        worker = compile_worker(launcher, [])

        def call(function):
            outcome = worker.run(Task(f"tests.schedulers.fuser.cuda_tasks:{function}", {}, 300))
            assert outcome.status == "ok", outcome.message
            return outcome.value

        yield call


def test_the_picks_for_a_norm_and_rotary_embedding_fit_an_h100(call):
    shared = call("shared_bytes_of_norm_and_rotary")
    assert len(shared) == 2
    assert max(shared) + RESERVED_SHARED_BYTES <= Device.named("h100").shared_memory_per_sm


def test_a_checkpointed_dropout_draws_the_same_numbers_in_backward(call):
    assert call("generators_of_a_checkpointed_dropout") == [["ours"], ["Inductor's tl.rand"]]
