"""A result takes the memory of an input only where that is safe."""

import pytest
from torch.nn import functional as F

from schedulers.fuser.lower.site import Site
from tests.schedulers.fuser.support import assert_all_taken, checked, randn, real


@pytest.fixture
def overwrites(monkeypatch):
    """For each launch, whether it writes a tensor that it also reads."""
    found, launch = [], Site.__call__

    def watched(site, inputs, written, sizes):
        found.append(any(x.data_ptr() == y.data_ptr() for x in inputs for y in written))
        launch(site, inputs, written, sizes)

    monkeypatch.setattr(Site, "__call__", watched)
    return found


def test_a_gelus_gradient_is_written_over_the_one_that_comes_in(overwrites):
    def mlp(x, bias, weight):
        return F.gelu(x + bias) @ weight

    assert_all_taken(checked(mlp, randn(2, 20, 32), randn(32), randn(32, 16), **real()))
    assert overwrites == [True]


def test_a_result_that_is_returned_or_read_pointwise_has_its_new_value(overwrites):
    def both(x, weight):
        y = (x @ weight).view(2, 16, 32).sin()
        return y.sum((0, 1)), y, y.flip(1) * 2, y @ weight

    assert_all_taken(checked(both, randn(32, 32, grad=False), randn(32, 32, grad=False), **real()))
    assert overwrites == [True]


def read_later(x, weight):
    product = x @ weight
    y = product.sin()
    return y.sum(0), y @ weight, product @ weight


def read_twice(x, weight):
    return (x @ weight).softmax(-1)


def read_turned(x, weight):
    product = x @ weight
    y = product.sin() + product.T
    return y.sum(0), y


def an_argument(x, weight):
    y = x.sin()
    return y.sum(0), y


@pytest.mark.parametrize("function", [read_later, read_twice, read_turned, an_argument])
def test_an_input_that_is_still_needed_is_kept(function, overwrites):
    assert_all_taken(checked(function, randn(32, 32, grad=False), randn(32, 32, grad=False), **real()))
    assert overwrites
    assert not any(overwrites)
