import pytest
import torch
from torch.nn import functional as F

from schedulers.fuser.inductor_fixes import concatenations
from tests.schedulers.fuser.support import checked, decisions, fast, images, randn, real


def gated(activation):
    def layer(x, weight, bias):
        values, gates = F.linear(x, weight, bias).chunk(2, -1)
        return values * activation(gates)

    return layer


def joined(graphs):
    return sum(node.target is concatenations.JOINED for graph in graphs for node in graph.graph.nodes)


@pytest.mark.parametrize(
    ("rows", "activation", "count"), [(8192, F.gelu, 1), (8192, F.relu, 0), (8, F.gelu, 0)]
)
def test_only_a_large_concatenation_of_costly_parts_is_joined(rows, activation, count):
    graphs, inputs = [], (randn(rows, 16), randn(256, 16), randn(256))
    assert decisions(gated(activation), *inputs, graphs=graphs, force=False, on_plan=print)
    assert joined(graphs) == count


@pytest.mark.parametrize("backend", [fast, real])
def test_a_gated_activation_takes_the_same_step(backend):
    checked(gated(F.gelu), randn(6, 8), randn(16, 8), randn(16), **backend())


def test_a_result_keeps_torchs_values_and_layout():
    def function(x):
        first = x.tanh()
        twice = torch.cat([first, x, first], -3)
        return twice, torch.cat([x.erf(), x.double()], 1), torch.cat([x.exp(), x.new_empty(0)]), x.sum(1)

    x, graphs = images().detach(), []
    decisions(function, x, graphs=graphs)
    assert joined(graphs)
    found = torch.compile(function, **real())(x)
    torch.testing.assert_close(found, function(x))
    assert found[0].is_contiguous(memory_format=torch.channels_last)
