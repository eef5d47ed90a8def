"""The two gradients of a weight that the embedding and the output layer share, with the logits whole."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from heuristics import Device
from schedulers import fuser
from schedulers.fuser import hooks
from schedulers.fuser.settings import Settings
from tests.conftest import DEVICE
from tests.schedulers.fuser.checker import check_graph
from tests.schedulers.fuser.support import assert_same_step, fast, randn, real

SMALL_L2 = replace(Device.named("h100"), l2_bytes=64)


def tied(weight, tokens):
    hidden = F.embedding(tokens, weight, padding_idx=2).sin()
    return F.linear(hidden, weight * 2)


def stages(function, *inputs, **how):
    with fuser.report() as report:
        assert_same_step(torch.compile(function, **how), function, *inputs, tolerance=1e-5, widen=True)
    return {change.stage for change in report.changes}


def repeating_tokens(count=6):
    return torch.arange(count, device=DEVICE) % 4


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_embeddings_rows_are_added_in_place_and_the_weights_copy_is_freed_first(dynamic):
    graphs = []
    found = stages(tied, randn(40, 8), repeating_tokens(), **fast(graphs, card=SMALL_L2), dynamic=dynamic)
    assert {"added_scatters", "product_order"} <= found
    backward = graphs[-1].graph
    products = backward.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    assert [int(node.meta["val"].shape[0]) for node in products] == [6, 40]
    assert all(node.meta["val"].dim() < 2 for node in backward.nodes if "full" in node.name)


def test_with_more_rows_than_the_weight_the_order_stays():
    assert "product_order" not in stages(tied, randn(40, 8), repeating_tokens(50), **fast(card=SMALL_L2))


@pytest.mark.parametrize(("other_rows", "moves"), [(1, True), (4000, False)])
def test_a_product_that_fits_in_the_l2_moves_if_it_is_much_of_the_peak(other_rows, moves):
    def narrowed(x, weight, other):
        return F.linear(x.relu() * 2, weight * 2), other.sin()

    found = stages(narrowed, randn(4, 64), randn(16, 64), randn(other_rows, 64), **fast())
    assert ("product_order" in found) == moves


def test_the_moved_gradient_is_widened_after_the_next_layers_products():
    def two_layers(*given):
        x, first, second, bias = (tensor.bfloat16() for tensor in given)
        return F.linear(F.linear(x, first).relu() * 2, second, bias)

    graphs, inputs = [], (randn(32, 8), randn(64, 8), randn(8, 64), randn(8))
    assert_same_step(torch.compile(two_layers, **fast(graphs)), two_layers, *inputs, tolerance=2e-2)
    graph = graphs[-1].graph
    products = graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    (cast,) = products[0].users
    assert (cast.meta["val"].shape, cast.meta["val"].dtype) == ((8, 64), torch.float32)
    assert len(products) == 4
    assert cast > products[-1]


def scattered(base, values, index, start=0.0, accumulate=True):
    zeros = torch.full(base.shape, start, dtype=values.dtype, device=DEVICE)
    return base + zeros.index_put((index,), values, accumulate)


@pytest.mark.parametrize("options", [{"start": 1.0}, {"accumulate": False}])
def test_other_scatters_stay(options):
    inputs = randn(5, 3, grad=False), randn(4, 3, grad=False), repeating_tokens(4)
    assert "added_scatters" not in stages(lambda *given: scattered(*given, **options), *inputs, **fast())


# Each gets a fresh tensor and an input, and gives a term and the values that are scattered.
SHARING = {
    "the term": lambda b, a: (b, b),
    "a view of it": lambda b, a: (b, b.t()),
    "made of it": lambda b, a: (b, b.sin()),
    "both views": lambda b, a: (b.view(2, 8).view(4, 4), b.as_strided((4, 4), (1, 4))),
    "overlapping parts": lambda b, a: ((wide := b.repeat(2, 1))[:4], wide[2:6]),
    "an input": lambda b, a: (a, a),
}


@pytest.mark.parametrize("how", [fast, pytest.param(real, marks=pytest.mark.slow)])
def test_a_term_whose_memory_others_read_is_not_scattered_into(how):
    def sums(a, index):
        pairs = [make(a.cos() @ (a + number), a) for number, make in enumerate(SHARING.values())]
        return [scattered(term, values, index) for term, values in pairs]

    def in_place(a, index):
        a += torch.zeros_like(a).index_add(0, index, a)
        return a * 2

    for function in (sums, in_place):
        assert "added_scatters" not in stages(function, randn(4, 4, grad=False), turned(), **how())


def turned():
    return torch.arange(4, device=DEVICE).roll(1)


@pytest.mark.slow
def test_inductors_code_scatters_into_a_term_only_what_was_there_before():
    def looked_up(a, weight, index):
        b = a @ weight
        return (b + b[index]) @ weight

    def from_one_source(a, index):
        b = a @ a
        once = scattered(b * 2, b, index)
        return scattered(once, b.t(), index), scattered(b.clone(), b, index), scattered(b * 1, b, index)

    stages(looked_up, randn(4, 4), randn(4, 4, grad=False), turned(), **real())
    assert "added_scatters" in stages(from_one_source, randn(4, 4, grad=False), turned(), **real())


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_inductors_code_runs_products_in_the_new_order_also_where_one_feeds_the_next(dynamic):
    def chained(x, first, second, tokens):
        return tied(first, tokens) @ (second * 2) @ (second * 3).T @ (first * 2) + x

    backend = hooks.Backend(Settings(force=True, card=SMALL_L2, after_stage=check_graph))
    inputs = randn(6, 8), randn(40, 8), randn(40, 30), repeating_tokens()
    assert "product_order" in stages(chained, *inputs, backend=backend, dynamic=dynamic)


def test_two_streams_share_a_weight_and_its_gradient_is_made_where_that_needs_least_memory():
    def both_streams(image, text, first, second):
        return [(x @ first.T).sin() @ second.T for x in (image, text)]

    graphs = []
    inputs = randn(300, 20), randn(2, 20), randn(60, 20), randn(20, 60)
    assert "product_order" in stages(both_streams, *inputs, **fast(graphs, card=SMALL_L2))
    products = [node for node in graphs[-1].graph.nodes if "mm" in node.name and node.args]
    totals = [number for number, node in enumerate(products) if "addmm" in node.name]
    assert [products[number].args[0] for number in totals] == [products[number - 1] for number in totals]
    shapes = [tuple(node.meta["val"].shape) for node in products]
    assert shapes[totals[0]] == (20, 60)
    assert totals[0] < shapes.index((300, 60))


@pytest.mark.parametrize(("tokens", "waits"), [(4, True), (64, False)])
def test_a_weights_gradient_waits_for_attentions_backward_if_it_is_larger_than_what_it_reads(tokens, waits):
    def projected(query, key, value, weight):
        heads = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (query, key, value)))
        return F.linear(heads.transpose(1, 2).flatten(2), weight)

    graphs = []
    stages(projected, *(randn(1, tokens, 2, 8) for _ in range(3)), randn(24, 16), **fast(graphs))
    graph = graphs[-1].graph
    (attention,) = (node for node in graph.nodes if "attention" in str(node.target))
    products = graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    (gradient,) = (node for node in products if node.meta["val"].shape == (24, 16))
    assert (gradient > attention) == waits
