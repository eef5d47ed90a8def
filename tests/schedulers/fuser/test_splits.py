"""A split becomes slices for a region's sake, and is a split again where no region follows them."""

import pytest
import torch

from tests.schedulers.fuser.support import assert_all_taken, checked, fast, randn, real

aten = torch.ops.aten
CUTS = {
    "sizes": lambda x: x.split([2, 1, 3], 1),
    "from the end": lambda x: x.split([3, 3], -2),
    "a short last piece": lambda x: x.split(4, 1),
    "an unused piece": lambda x: x.split([2, 1, 3], 1)[::2],
    "unbind": lambda x: x.unbind(1),
}


def cuts_in(graph):
    targets = [node.target for node in graph.graph.nodes]
    return targets.count(aten.split_with_sizes.default), targets.count(aten.slice.Tensor)


def multiplied(cut):
    return lambda x, weight: [weight.softmax(0), *(piece @ weight for piece in cut(x.sin()))]


@pytest.mark.parametrize("cut", CUTS)
def test_pieces_that_only_inductor_reads_come_from_one_split(cut):
    graphs = []
    checked(multiplied(CUTS[cut]), randn(4, 6, 8, grad=False), randn(8, 5, grad=False), **fast(graphs))
    assert cuts_in(graphs[0]) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("cut", CUTS)
def test_inductor_compiles_the_joined_split(cut, dynamic):
    x = randn(4, 6, 8)
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    assert_all_taken(checked(multiplied(CUTS[cut]), x, randn(8, 5), **real()))


def test_slices_stay_if_a_region_follows_one():
    def mixed(x, weight):
        first, second = x.sin().split([8, 8], -1)
        return first.softmax(-1), second @ weight

    graphs = []
    assert_all_taken(checked(mixed, randn(4, 16, grad=False), randn(8, 5, grad=False), **fast(graphs)))
    assert cuts_in(graphs[0])[0] == 0
