"""Scales for fp8 through the backend."""

import pytest
import torch

import schedulers
from shmoo.backend_bench.regions.language import quantizing
from tests.schedulers.fuser.support import fast, randn


def plans_of(function, *inputs):
    """Each result has eager's very bits."""
    plans = []
    found = torch.compile(function, **fast(on_plan=plans.append))(*inputs)
    for ours, right in zip(found, function(*inputs), strict=True):
        torch.testing.assert_close(ours.float(), right.float(), rtol=0, atol=0, equal_nan=True)
    return plans


def matrix(dtype=torch.bfloat16):
    torch.manual_seed(0)
    x = randn(8, 64, grad=False) * 30
    x[0, 0], x[1], x[2, 40], x[3] = torch.nan, 0, 1e30, x[3] * 1e-30
    return x.to(dtype)


def test_scales_by_rows_and_by_columns_come_from_one_read():
    (plan,) = [plan for plan in plans_of(quantizing.fp8_rows_columns, matrix()) if plan.problem.accumulators]
    assert plan.problem.fastest_dim
    assert plan.problem.summed


def mx_by_logarithm(x):
    blocks = x.view(-1, 32).float()
    exponent = (blocks.abs().amax(-1, keepdim=True) / 448).log2().ceil().clamp(-127, 127).nan_to_num(0)
    scales = (exponent + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
    return (blocks * (-exponent).exp2()).clamp(-448, 448).to(torch.float8_e4m3fn), scales


@pytest.mark.parametrize("function", [quantizing.mx_fp8, mx_by_logarithm])
def test_power_of_two_scales_are_one_kernel(function):
    (plan,) = plans_of(function, matrix())
    assert {operand.dtype for operand in plan.problem.operands if operand.output} == {
        "uint8",
        "float8_e4m3fn",
    }


def test_blocks_after_a_norm_that_is_left_read_the_stored_sum():
    inputs = [torch.empty(4, 2048, 4096, dtype=torch.bfloat16, device="meta") for _ in range(2)]
    plans = schedulers.capture(quantizing.add_rms_norm_fp8_blocks, *inputs, inputs[0].new_empty(4096))
    assert [operand.dtype for operand in plans[-1].problem.full_size] == ["bfloat16", "float8_e4m3fn"]
