"""Equal casts, crowded scatters, and fractions of symbolic sizes."""

import pytest
import torch
from torch.nn import functional as F

import schedulers
from schedulers import fuser
from schedulers.fuser import aten
from tests.conftest import DEVICE
from tests.schedulers.fuser.support import assert_same_step, fast, followed, images, randn, real, twins


def stages_in(function, *inputs, **how):
    with fuser.report() as report:
        assert_same_step(torch.compile(function, **fast() | how), function, *inputs, tolerance=1e-2)
    return {change.stage for change in report.changes}


def test_a_norm_writes_one_cast_for_all_the_products_that_read_it():
    def block(x, weight):
        y = x * x.square().mean(-1, True).rsqrt()
        return y.bfloat16() @ weight, y.bfloat16() @ weight.T

    graphs, weight = [], randn(16, 16, dtype=torch.bfloat16, grad=False)
    assert "equal_casts" in stages_in(block, randn(4, 16, grad=False), weight, **fast(graphs))
    (region,) = graphs[0].graph.find_nodes(op="call_function", target=torch.ops.schedulers.region.default)
    assert len(region.meta["val"]) == 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("is_returned", [False, True])
def test_a_softmax_with_a_sink_is_stored_in_the_products_type_unless_it_is_returned(is_returned, dynamic):
    def attention(scores, sink, values):
        shares = torch.cat([scores, sink], -1).softmax(-1)
        return shares[..., :-1].bfloat16() @ values, shares if is_returned else None

    inputs = randn(6, 16, grad=False), randn(6, 1, grad=False), randn(16, 8, dtype=torch.bfloat16, grad=False)
    graphs = []
    assert ("early_casts" in stages_in(attention, *inputs, **fast(graphs), dynamic=dynamic)) != is_returned
    (region,) = graphs[0].graph.find_nodes(op="call_function", target=torch.ops.schedulers.region.default)
    assert [each.dtype for each in region.meta["val"]] == [torch.float32 if is_returned else torch.bfloat16]


def test_equal_casts_that_are_returned_stay_apart():
    def twice(x):
        y = x - x.mean(-1, True)
        return y.bfloat16(), y.bfloat16()

    first, second = torch.compile(twice, **fast())(randn(4, 16, grad=False))
    assert first.data_ptr() != second.data_ptr()


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_gradient_of_a_small_table_with_many_lookups_is_spread(dynamic):
    def biased(table, buckets):
        return F.embedding(buckets, table, padding_idx=1).permute(2, 0, 1) * 2

    table, buckets = torch.nn.Parameter(randn(3, 2)), torch.randint(3, (90, 77), device=DEVICE)
    if dynamic:
        torch._dynamo.mark_dynamic(buckets, 1)
    assert "crowded_scatters" in stages_in(lambda t: biased(t, buckets), table, **real())


def test_one_with_few_lookups_is_left():
    buckets = torch.randint(3, (9, 77), device=DEVICE)
    assert not stages_in(lambda table: F.embedding(buckets, table) * 2, randn(3, 2))


def test_a_batch_norm_of_changing_size_is_one_kernel_each_way():
    graphs, (model, eager) = [], twins(followed(torch.nn.BatchNorm2d(8)))
    compiled = torch.compile(model, dynamic=True, **fast(graphs))
    for batch in (3, 5):
        assert_same_step(compiled, eager, images(batch))
    full_size = [
        node.target
        for node in graphs[-1].graph.nodes
        if aten.is_pointwise(node) and aten.elements_of(node) >= images(3).numel()
    ]
    assert full_size == []


def test_a_convolution_that_gates_itself_keeps_its_bias():
    def excited(x, kernel, bias):
        h = F.conv2d(x, kernel, bias)
        return F.silu(h * F.conv2d(h.mean((2, 3), True), kernel).sigmoid())

    assert "convolution_bias" not in stages_in(excited, images(), randn(8, 8, 1, 1), randn(8))


def joined_experts(rows, weights, order):
    return (rows * weights[:, None])[order].view(-1, 8, rows.shape[1]).sum(1)


def test_a_short_sum_of_looked_up_rows_is_written_out():
    inputs = randn(40, 24), randn(40), torch.randperm(40, device=DEVICE)
    assert "short_sums" in stages_in(joined_experts, *inputs, **real(**{"schedulers.exclude": ["regions"]}))


def test_no_kernel_of_ours_takes_such_a_sum():
    rows, order = (
        torch.empty(48000, 2048, device="meta"),
        torch.empty(48000, dtype=torch.int64, device="meta"),
    )
    assert schedulers.capture(joined_experts, rows, rows[:, 0], order, card="h100") == []
