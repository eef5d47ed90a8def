"""Average pools whose last windows hang over the edge. Only Inductor's own kernels show the fault."""

import pytest
import torch
from torch.nn import functional as F

from schedulers import fuser
from tests.schedulers.fuser.support import assert_same_step, decisions, randn, real


def ragged_pools(x):
    return (
        F.avg_pool1d(x.flatten(2), 4, ceil_mode=True),
        F.avg_pool2d(x, 2, ceil_mode=True),
        F.avg_pool2d(x, (3, 4), (2, 3), 1, ceil_mode=True),
        F.avg_pool3d(x, (2, 3, 2), 2, (0, 1, 1), ceil_mode=True),
        F.avg_pool2d(x, 2, ceil_mode=True, divisor_override=3),
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_short_windows_gradient_is_shared_by_the_elements_in_it(dynamic):
    compiled = torch.compile(ragged_pools, **real(), dynamic=dynamic)
    for shape in [(2, 3, 9, 11), (2, 5, 10, 7)][: 1 + dynamic]:
        assert_same_step(compiled, ragged_pools, randn(*shape), tolerance=1e-5)


@pytest.mark.parametrize(
    ("size", "options", "is_changed"),
    [(7, {}, True), (8, {}, False), (7, {"count_include_pad": False}, False)],
)
def test_only_pools_that_would_be_wrong_are_changed(size, options, is_changed):
    with fuser.report() as report:
        decisions(lambda x: F.avg_pool2d(x, 2, ceil_mode=True, **options), randn(2, 3, size, size))
    assert any(change.stage == "pool_edges" for change in report.changes) == is_changed
