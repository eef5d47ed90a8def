"""The variance of a row of 16-bit floats that a block holds."""

import pytest
import torch

import schedulers
from schedulers import Fusion, tensor
from tests.schedulers.support import randn


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_constant_rows_are_exact_and_others_do_not_cancel(dtype):
    info, rows = torch.finfo(dtype), randn(7, 197)
    rows[0], rows[1], rows[2], rows[3], rows[4] = info.max, -info.max / 3, info.tiny, 1024, rows[4] * 2 + 1000
    rows[3, 5], rows[5] = 1024 * (1 + info.eps), rows[5] * info.max**0.4
    rows, (var, mean) = rows.to(dtype), tensor("x").var_mean()
    fusion = Fusion("f", var=var.to("float32"), mean=mean.to("float32"), y=tensor("x") - mean)
    found = schedulers.plan(fusion, {"x": rows}, dims=1, persistent=True).run(x=rows)
    del found["y"]
    var, mean = torch.var_mean(rows.double(), 1, correction=0, keepdim=True)
    torch.testing.assert_close(found, {"var": var.float(), "mean": mean.float()}, rtol=1e-5, atol=0)
