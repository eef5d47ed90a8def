import pytest

from schedulers.fuser.storing import STORED
from tests.schedulers.fuser.support import checked, decisions, fast, randn, real


def rotated(x, angles):
    return (x * angles.cos().unsqueeze(0) + x.flip(-1) * (2 * angles.sin())).softmax(-1).cumsum(0)


def stored(graphs):
    return sum(node.target is STORED for graph in graphs for node in graph.graph.nodes)


@pytest.mark.parametrize(("rows", "table_rows", "count"), [(4096, 1, 2), (4096, 4096, 0), (8, 1, 0)])
def test_a_table_is_stored_if_it_would_be_worked_out_many_times(rows, table_rows, count):
    graphs, x, angles = [], randn(rows, 8, 64, grad=False), randn(table_rows, 8, 64, grad=False)
    assert decisions(rotated, x, angles, graphs=graphs, force=False, on_plan=print)
    assert stored(graphs) == count


@pytest.mark.parametrize("backend", [fast, real])
def test_the_step_is_the_same(backend):
    checked(rotated, randn(3, 2, 16), randn(2, 16), **backend())
