"""A fusion in torch's own ops."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from schedulers import Fusion, index, tensor
from schedulers.runtime.evaluating import evaluate

x = tensor("x")
FUSION = Fusion(
    "several",
    total=x.sum(),
    mean=x.mean(),
    product=x.prod(),
    var=x.var_mean()[0],
    softmax=x.softmax(),
    logsumexp=x.logsumexp(),
    columns=(x.roll(1, 1) + index(0, 1)).sum(axis_set=1),
)


def evaluated(x):
    return evaluate(FUSION, [(1,), (0,)], {"x": x}, {}, torch.float32)


def in_torch(x):
    return {
        "total": x.sum(1, True),
        "mean": x.mean(1, True),
        "product": x.prod(1, True),
        "var": (x - x.mean(1, True)).square().mean(1, True),
        "softmax": x.softmax(1),
        "logsumexp": x.logsumexp(1, True),
        "columns": (x.roll(1, 1) + torch.arange(x.numel()).view(x.shape)).sum(0, True),
    }


@pytest.mark.parametrize("shape", [(3, 5), (3, 0), (0, 5), (0, 0)])
def test_any_axis_may_be_empty(shape):
    x = torch.randn(shape)
    torch.testing.assert_close(evaluated(x), in_torch(x), equal_nan=True)


def test_a_trace_holds_for_other_sizes():
    traced, x = make_fx(evaluated, tracing_mode="symbolic")(torch.randn(3, 5)), torch.randn(4, 7)
    torch.testing.assert_close(traced(x), in_torch(x))
