"""In-place ops around a norm, which the spellings before autograd must not disturb."""

import pytest
import torch
import torch.nn.functional as F

from schedulers.fuser import pipeline
from schedulers.fuser.pre_autograd import norm_ops
from schedulers.fuser.settings import Settings
from schedulers.fuser.visit import Visit
from tests.schedulers.fuser.support import assert_all_taken, assert_same_step, checked, fast, images, randn


def clamped_with_no_gradient(x):
    y = F.batch_norm(x, None, None, training=True)
    with torch.no_grad():
        y.relu_()
    return y * 2


def input_overwritten(x):
    h = x * 2
    y = F.instance_norm(h)
    h[:, 0] = 1
    return y, h


def result_reshaped(x):
    return F.group_norm(x.contiguous().unsqueeze(-1), 2).squeeze_(-1) * 2


@pytest.mark.parametrize("function", [clamped_with_no_gradient, input_overwritten, result_reshaped])
def test_a_step_is_as_in_eager(function):
    assert_all_taken(checked(function, images(2, size=2)))


def test_a_write_before_a_norm_does_not_cost_it_its_spelling():
    def function(x):
        h = (x * 2).relu_()
        return F.group_norm(h, 2).add_(h)

    targets = []

    def backend(module, _):
        pipeline.run(pipeline.BEFORE_AUTOGRAD, Visit(module.graph, Settings(force=True)))
        targets.extend(node.target for node in module.graph.nodes)
        return module

    torch.compile(function, backend=backend)(randn(2, 4, 3))
    assert norm_ops.GROUP_NORM in targets


def test_overwriting_the_graphs_input_leaves_the_gradients_right():
    def function(x, scale):
        y = F.instance_norm(x)
        x.add_(1)
        return y * scale

    assert_all_taken(checked(function, images(2, size=2).detach(), randn(2)))


_library = torch.library.Library("tests_in_place", "DEF")
_library.define("uncounted(Tensor(a!) x) -> ()")
torch.library.register_fake("tests_in_place::uncounted", lambda x: None, lib=_library)


@torch.library.custom_op("tests_in_place::counted", mutates_args=["x"])
def counted(x: torch.Tensor) -> None:
    x.mul_(3)


@torch.library.impl("tests_in_place::uncounted", "CompositeExplicitAutograd", lib=_library)
def uncounted(x):
    x.data.mul_(3)


WRITES = {
    "by keyword": lambda h: torch.relu_(input=h),
    "a custom op": lambda h: counted(h.detach()),
    "an op that does not count its writes": lambda h: torch.ops.tests_in_place.uncounted(h.detach()),
    "into a view": lambda h: h.detach()[1:].mul_(3),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("is_argument", [False, True], ids=["a value", "an argument"])
def test_any_write_after_a_norm_leaves_the_gradients_right(write, is_argument):
    def function(x, weight):
        h = x if is_argument else x * 2
        y = F.instance_norm(h, weight=weight)
        write(h)
        return y, h.detach() + 1

    x = images(2, size=3)
    assert_all_taken(checked(function, x.detach() if is_argument else x, randn(8)))


def test_an_argument_with_a_gradient_may_be_overwritten():
    def inner(h):
        y = F.instance_norm(h)
        return y + h.mul_(2)

    compiled = torch.compile(inner, **fast())
    assert_same_step(lambda x: compiled(x * 2), lambda x: inner(x * 2), images(2, size=3))


def test_an_argument_that_is_only_read_is_not_copied():
    graphs, x = [], images(2, size=3).detach().mul_(2)  # it was written before the call
    torch.compile(lambda x, weight: x + F.group_norm(x, 2, weight), **fast(graphs))(x, randn(8))
    assert not any("snapshot" in graph.code for graph in graphs)
