"""A batch's loads all start before the first is used, where the assembler would hold most of them back."""

import re

import pytest
import torch

from heuristics import Device, Problem, schedule
from schedulers.planning.source import named_program
from shmoo.pool import Launcher, Task
from shmoo.pool.roles import compile_worker
from tests.schedulers.support import check_op, pinning, randn

H100 = Device.named("h100")


@pytest.fixture(scope="module")
def sass():
    launcher = Launcher()
    worker = compile_worker(launcher, [])

    def compiled(program):
        arguments = {"code": program.code, "phases": program.gpu_launches[0]}
        outcome = worker.run(Task("tests.schedulers.assembly:sass", arguments, 300))
        assert outcome.status == "ok", outcome.message
        return outcome.value

    yield compiled
    launcher.close()


def loads_before_the_first_use(assembly):
    waiting = set()
    for line in assembly.splitlines():
        if load := re.search(r"LDG\S* (R\d+)", line):
            waiting.add(load[1])
        elif waiting & set(re.findall(r"\bR\d+", line)):
            break
    return len(waiting)


@pytest.mark.parametrize(
    ("op", "shape", "pins"),
    [
        ("amax", (256, 12_501), {}),
        ("sum", (256, 12_501), {"persistent": False}),
        ("argmax", (228, 14_784), {"persistent": False}),
    ],
)
def test_a_whole_batch_is_in_flight(sass, op, shape, pins):
    problem = Problem.of(op, shape, "float16", dims=0)
    params = schedule(problem, H100, **pins)
    assert params.unroll_factor > 1
    assert loads_before_the_first_use(sass(named_program(problem, H100, params))) == params.unroll_factor


@pytest.mark.parametrize("op", ["sum", "amax", "argmax", "var", "logsumexp"])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("splits", [1, 2])
def test_a_plain_reduction_with_no_loop_is_right(op, dim, splits):
    with pinning(persistent=True, grid_splits=splits, tile_width=16, num_warps=1, row_fold=1):
        check_op(op, randn(37, 45, dtype=torch.float16), dim=dim)
