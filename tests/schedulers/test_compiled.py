"""Kernels compiled for sm_90, which needs no GPU."""

import os
import subprocess
import sys
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heuristics import Device, Problem, schedule
from heuristics.named_ops import OPS
from heuristics.operand import ITEMSIZE
from shmoo.pool import Launcher, Task
from shmoo.pool.roles import compile_worker
from tests.strategies import random_params

H100 = Device.named("h100")


@pytest.fixture(scope="module")
def compiler():
    launcher = Launcher()
    worker = compile_worker(launcher, [])

    def call(function, problem, params):
        arguments = {"problem": problem, "params": params.to_dict()}
        outcome = worker.run(Task(f"tests.schedulers.compile_tasks:{function}", arguments, 300))
        assert outcome.status == "ok", outcome.message
        return outcome.value

    yield call
    launcher.close()


def batch_norm(op, n, c, h, dtype="float16"):
    return {"op": op, "shape": (n, c, h, h), "dtype": dtype, "layout": "channels_last"}


@pytest.mark.parametrize("vector", [1, 2, 4, 8])
@pytest.mark.parametrize("op", ["batch_norm", "batch_norm_backward"])
@pytest.mark.parametrize(
    ("channels", "pins"),
    [
        (24, {"row_fold": 1, "persistent": True}),
        (24, {"row_fold": 4, "tile_width": 32, "persistent": False, "cached_tiles": 1, "unroll_factor": 1}),
        (58, {"row_fold": 4, "persistent": True}),
    ],
    ids=str,
)
def test_a_normalization_loads_whole_vectors(compiler, op, channels, pins, vector):
    problem = batch_norm(op, 16, channels, 14)
    params = schedule(Problem.of(**problem), H100, vectorize_factor=vector, **pins)
    assert compiler("inspect", problem, params)["loads"] == [2 * vector]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("dims", [0, 1])
@pytest.mark.parametrize("vector", [1, 2, 4])
def test_a_plain_reduction_loads_whole_vectors(compiler, dtype, dims, vector):
    problem = {"op": "sum", "shape": (1000, 24), "dtype": dtype, "dims": dims}
    params = schedule(
        Problem.of(**problem), H100, vectorize_factor=vector, grid_splits=1, row_fold=1, num_stages=1
    )
    assert compiler("inspect", problem, params)["widest_load"] == ITEMSIZE[dtype] * vector


SAMPLE = [(8, 24, 7), (16, 184, 7), (32, 56, 14), (128, 40, 14), (256, 368, 7), (64, 152, 28), (256, 72, 56)]


@pytest.mark.parametrize(
    "problem",
    [
        *(batch_norm(op, *size) for size in [*SAMPLE, (2048, 152, 56)] for op in OPS[2:]),
        *(batch_norm(op, 64, 58, 28, dtype) for dtype in ("bfloat16", "float32") for op in OPS[2:]),
        *(
            {"op": op, "shape": (4096, 8192), "dtype": "bfloat16", "dims": d}
            for op in OPS[:2]
            for d in (0, 1)
        ),
    ],
    ids=lambda problem: str(Problem.of(**problem)),
)
def test_picks_do_not_spill_and_load_what_they_say(compiler, problem):
    params = schedule(Problem.of(**problem), H100)
    kernel = compiler("inspect", problem, params)
    assert kernel["spill_bytes"] == 0
    assert kernel["registers"] <= params.register_limit
    width = params.vectorize_factor * ITEMSIZE[problem["dtype"]]
    assert kernel["loads"] == [width] or (not kernel["loads"] and kernel["widest_load"] == width)


@settings(max_examples=int(os.environ.get("PROPERTY_EXAMPLES", 25)) * 4)
@given(
    st.sampled_from(OPS),
    st.sampled_from([(4000, 24), (300, 3), (50_000, 58), (40, 6, 200), (3, 4096), (2**33, 8)]),
    st.sampled_from(list(ITEMSIZE)),
    st.integers(0, 2**32).map(Random),
)
def test_random_params_pass_the_compilers_front_end(compiler, op, shape, dtype, random):
    dims = None if op.startswith("batch_norm") else random.randrange(len(shape))
    problem = {"op": op, "shape": shape, "dtype": dtype, "dims": dims}
    compiler(
        "type_check", problem, random_params(random, Problem.of(**problem), H100, splits=(1, 2, 40, 130))
    )


def test_a_cpu_tensor_needs_the_interpreter_and_the_error_says_so():
    script = "import torch; from schedulers import functional; functional.sum(torch.ones(4))"
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "set TRITON_INTERPRET=1" in result.stderr.splitlines()[-1]
