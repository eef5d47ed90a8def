"""A result takes the memory of an input only where that is safe."""

import pytest
import torch
from torch.nn import functional as F

from schedulers.fuser.lower.site import Site
from tests.schedulers.fuser.support import assert_all_taken, assert_same_step, checked, randn, real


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


def test_a_softmax_is_written_over_its_scores_at_any_size(overwrites):
    def attend(x):
        return (x @ x.T).softmax(-1) @ x

    compiled = torch.compile(attend, dynamic=True, **real())
    for rows in (32, 77):
        assert_same_step(compiled, attend, randn(rows, 8, grad=False))
    assert overwrites == [True, True]


def loss(x, weight, targets):
    return F.cross_entropy(x @ weight, targets)


def test_the_gradient_of_logits_is_written_over_them(overwrites):
    x = randn(24, 8)
    checked(loss, x, randn(8, 48), torch.arange(24, device=x.device), **real())
    assert overwrites[-1]


def read_later(x, weight):
    product = x @ weight
    y = product.sin()
    return y.sum(0), (y @ weight) @ product


def returned_as_a_view(x, weight):
    product = x @ weight
    return product.softmax(-1), product.view(torch.int32)[1:]


def read_after_an_early_result(x, weight):
    product = x @ weight
    early = product.sin()
    return early @ weight, (product - early.sum(1, True)).half()


def read_turned(x, weight):
    product = x @ weight
    y = product.sin() + product.T
    return y.sum(0), y


def gathered_from(x, weight):
    product = x @ weight
    return product.softmax(-1), product.gather(1, torch.zeros_like(x[:, :1], dtype=torch.int64))


def an_argument(x, weight):
    y = x.sin()
    return y.sum(0), y


@pytest.mark.parametrize(
    "function",
    [read_later, returned_as_a_view, read_after_an_early_result, read_turned, gathered_from, an_argument],
)
def test_an_input_that_is_still_needed_is_kept(function, overwrites):
    assert_all_taken(checked(function, randn(32, 32, grad=False), randn(32, 32, grad=False), **real()))
    assert overwrites
    assert not any(overwrites)


VIEWS_OF_A_COPY = {
    "an index": lambda x: x.clone()[1],
    "a part of a split": lambda x: x.clone().split(2)[1],
    "views of views": lambda x: x.clone().flatten(0, 1)[:12].view(2, 6, 16),
    "a product with 1": lambda x: (x * 1)[0],
}


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("owner", ["an input", "a result"])
def test_a_backward_leaves_the_users_tensor_whose_copy_inductor_dropped(owner, dynamic):
    def norms(weight, *inputs):
        kept = inputs if owner == "an input" else [x @ weight for x in inputs]
        parts = [view(x) for view, x in zip(VIEWS_OF_A_COPY.values(), kept, strict=True)]
        normed = [(x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * weight[0]) @ weight for x in parts]
        return normed, kept

    inputs = [randn(4, 6, 16) for _ in VIEWS_OF_A_COPY]
    normed, kept = torch.compile(norms, dynamic=dynamic, **real())(randn(16, 16), *inputs)
    before = [x.detach().clone() for x in kept]
    sum(y.sin().sum() for y in normed).backward()
    assert list(map(torch.equal, kept, before)) == [True] * len(before)
