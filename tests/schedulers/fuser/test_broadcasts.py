"""A transposed tensor that a product copies many times is first laid out as those copies are."""

import pytest
import torch

from schedulers import fuser
from tests.schedulers.fuser.support import assert_same_step, checked, fast, randn, real


def shared_keys(queries, keys):
    return queries @ keys.transpose(-1, -2)[:, None], queries.softmax(-1)


def shared_values(queries, values):
    return queries @ values[:, None], queries.softmax(-1)


def acts(function, copies, **how):
    with fuser.report() as report:
        checked(function, randn(2, copies, 3, 8, grad=False), randn(2, 8, 8, grad=False), **how)
    return "broadcasts" in {change.stage for change in report.changes}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("how", [fast, pytest.param(real, marks=pytest.mark.slow)])
def test_shared_keys_are_transposed_first(how, dynamic):
    assert acts(shared_keys, 5, **how(), dynamic=dynamic)


def test_other_lengths_need_no_new_graph():
    compiled = torch.compile(shared_keys, dynamic=True, **fast())
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (6, 7):
            inputs = randn(2, 9, 3, 8, grad=False), randn(2, length, 8, grad=False)
            assert_same_step(compiled, shared_keys, *inputs)


@pytest.mark.parametrize(("function", "copies"), [(shared_keys, 2), (shared_values, 5)])
def test_few_copies_or_dense_rows_stay(function, copies):
    assert not acts(function, copies)


@pytest.mark.parametrize("how", [fast, pytest.param(real, marks=pytest.mark.slow)])
def test_the_gradients_are_right(how):
    with fuser.report() as report:
        checked(shared_keys, randn(2, 5, 3, 8), randn(2, 6, 8), **how())
    assert "broadcasts" in {change.stage for change in report.changes}
