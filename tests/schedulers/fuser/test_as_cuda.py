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


def test_cudnn_gets_an_attentions_gradient_laid_out_as_in_eager(call):
    eager, dense = [256 * 1024, 128, 1024, 1], [256 * 512, 64, 512, 1]
    assert call("strides_of_attention_gradients") == [eager, eager, dense, dense]


def test_sparing_triton_its_searches_changes_no_instruction(call):
    is_same, accesses, spared = call("a_long_kernel_compiled_both_ways")
    assert is_same
    assert 0 < spared < accesses  # the loads of fp32 need theirs, to get the vector of those of bf16
