"""Long rows of an odd length, such as a vocabulary's logits, that a matrix product reads."""

import pytest
import torch
from torch.nn import functional as F

import schedulers
from tests.conftest import DEVICE
from tests.schedulers.fuser.support import assert_all_taken, checked, randn, real


def loss(x, weight, targets):
    return F.cross_entropy(x @ weight.T, targets)


def inputs(classes):
    return randn(5, 8), randn(classes, 8), torch.randint(classes, (5,), device=DEVICE)


@pytest.mark.parametrize(("classes", "stride"), [(1027, 1056), (1028, 1028), (131, 131)])
def test_rows_are_padded_to_whole_lines(classes, stride):
    backward = schedulers.capture(loss, *inputs(classes), force=True)[-1]
    gradient = next(layout for layout in backward.layouts if layout.name == "y0")
    assert gradient.strides == (stride, 1)
    assert backward.problem.max_vectorize_factor() == 4 or backward.problem.can_peel


def test_the_step_is_the_same():
    assert_all_taken(checked(loss, *inputs(1027), **real()))


def test_a_result_that_the_caller_sees_has_no_gaps():
    def both(x, weight):
        y = x.softmax(-1)
        return y, y @ weight

    y, _ = torch.compile(both, **real())(randn(5, 1027, grad=False), randn(1027, 8, grad=False))
    assert y.is_contiguous()
