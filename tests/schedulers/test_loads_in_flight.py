"""When loads start: a batch's all together, and a weight's before the loop that would repeat it."""

import re

import pytest
import torch

from heuristics import Device, Problem, schedule
from schedulers import Fusion, TensorSpec, plan, tensor
from schedulers.planning.source import named_program
from tests.conftest import DEVICE
from tests.schedulers.support import check_op, pinning, randn

H100 = Device.named("h100")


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
def test_a_whole_batch_is_in_flight(in_compile_process, op, shape, pins):
    problem = Problem.of(op, shape, "float16", dims=0)
    params = schedule(problem, H100, **pins)
    assert params.unroll_factor > 1
    program = named_program(problem, H100, params)
    sass = in_compile_process("assembly:sass", code=program.code, phases=program.gpu_launches[0])
    assert loads_before_the_first_use(sass) == params.unroll_factor


@pytest.mark.parametrize("op", ["sum", "amax", "argmax", "var", "logsumexp"])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("splits", [1, 2])
def test_a_plain_reduction_with_no_loop_is_right(op, dim, splits):
    with pinning(persistent=True, grid_splits=splits, tile_width=16, num_warps=1, row_fold=1):
        check_op(op, randn(37, 45, dtype=torch.float16), dim=dim)


def test_a_pipeline_copies_no_weight_that_all_of_its_rows_share():
    x, w = tensor("x"), tensor("w")
    fusion = Fusion("f", y=(x - x.mean()) * w, total=(x - x.mean()).sum(axis_set=1))
    specs = {"x": TensorSpec((100, 48), "float32"), "w": TensorSpec((48,), "float32")}
    pins = {"persistent": True, "grid_splits": 1, "entrances": 4, "num_stages": 3, "num_warps": 4}
    planned = plan(fusion, specs, 1, second_dims=(0,), **pins)
    before_the_loop, _, in_the_loop = planned.source.partition("num_stages=3")
    assert ("load(w_ptr" in before_the_loop, "load(w_ptr" in in_the_loop) == (True, False)

    rows, weight = randn(100, 48), randn(48, seed=1)
    y, total = torch.empty_like(rows), torch.empty(1, 48, device=DEVICE)
    planned.run(x=rows, w=weight, y=y, total=total)
    centred = rows - rows.mean(1, keepdim=True)
    torch.testing.assert_close(y, centred * weight)
    torch.testing.assert_close(total, centred.sum(0, keepdim=True), atol=1e-4, rtol=1e-4)
