"""Rows that are sorted by expert and sorted back, as in a mixture of experts."""

import pytest
import torch

import schedulers
from schedulers import fuser
from tests.conftest import DEVICE
from tests.schedulers.fuser.support import assert_same_step, fast, randn, real

slow = pytest.mark.slow


COPIES = 8


def experts(tokens, weights, chosen):
    torch._check(chosen.shape[1] == COPIES)
    order = chosen.flatten().sort().indices
    rows = tokens[order // COPIES].sin() * weights.flatten()[order, None]
    back = torch.empty_like(order)
    back[order] = torch.arange(len(order), device=order.device)
    return rows[back].view(*chosen.shape, -1).sum(1, dtype=torch.promote_types(rows.dtype, torch.float32))


def changes(function, *inputs, **how):
    with fuser.report() as report:
        assert_same_step(torch.compile(function, **how), function, *inputs, tolerance=1e-5, widen=True)
    return sum(change.count for change in report.changes if change.stage == "permutations")


@pytest.mark.parametrize(
    "how",
    [
        fast,
        pytest.param(lambda: fast() | {"dynamic": True}, marks=slow),
        pytest.param(lambda: real(**{"schedulers.exclude": ["regions"]}), marks=slow),
    ],
)
def test_their_gradients_are_looked_up(how):
    chosen = torch.arange(7 * COPIES, device=DEVICE).view(7, COPIES) * 5 % 11

    assert changes(experts, randn(7, 6), randn(7, COPIES), chosen, **how()) == 3


def test_indices_that_repeat_or_leave_rows_out_are_still_scattered():
    def others(x, keys):
        values, order = keys.sort()
        halved = torch.zeros_like(order).index_put((order // 2,), torch.zeros_like(order) + 1)
        return x[values], x[order // 2], x[order[:3]], x[keys[:4].sort().indices], x[halved]

    assert not changes(others, randn(6, 4), torch.arange(6, device=DEVICE) * 2 % 3, **fast())


def test_their_sum_is_left_to_pointwise_additions_also_in_a_wider_type():
    def normalized(*inputs):
        x = experts(*inputs)
        return x * x.square().mean(-1, True).rsqrt()

    tokens, chosen = torch.empty(8192, 1024, device="meta"), torch.empty(8192, COPIES, device="meta")
    plans = schedulers.capture(normalized, tokens.bfloat16(), chosen.bfloat16(), chosen.long(), card="h100")
    assert not [plan for plan in plans if plan.problem.reduce_size == COPIES]
