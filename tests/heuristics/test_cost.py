from dataclasses import replace

import pytest
from hypothesis import given, settings

from heuristics import Body, Costs, Device, Problem, candidates, explain, predicted_us, schedule
from tests.heuristics.test_heuristic import any_extent
from tests.strategies import devices, problems

H100 = Device.named("h100")
LONG_ROWS = Problem.of("sum", (8, 100_000), "float32", dims=1)
IMAGES = Problem.of("batch_norm_backward", (96, 64, 56, 56), "float16")


def batch_norm(n, h):
    return Problem.of("batch_norm", (n, 72, h, h), "float16", layout="channels_last")


def priced(**costs):
    return replace(H100, costs=Costs(**costs))


@settings(max_examples=100)
@given(problems(any_extent, 2**34), devices)
def test_no_prediction_beats_the_launch_and_one_read_at_full_bandwidth(problem, device):
    least = device.costs.launch_us + 1e6 * problem.moved_bytes / device.dram_bandwidth
    assert least <= predicted_us(problem, device, schedule(problem, device)) * (1 + 1e-9) < float("inf")


@pytest.mark.parametrize("name", vars(Costs()))
def test_every_cost_changes_some_prediction(name):
    cheaper = priced(**{name: getattr(H100.costs, name) / 2})
    fused = replace(LONG_ROWS, body=Body(instructions=30))
    cases = [(p, params) for p in (fused, batch_norm(256, 56)) for params in candidates(p, H100)]
    assert any(predicted_us(p, cheaper, params) != predicted_us(p, H100, params) for p, params in cases)


def test_the_costs_decide_splits_waves_and_relays():
    assert schedule(LONG_ROWS, H100).grid_splits > 1 == schedule(LONG_ROWS, priced(arrival_us=50)).grid_splits
    assert schedule(IMAGES, H100).entrances > 1 == schedule(IMAGES, priced(poll_us=50)).entrances
    relayed = batch_norm(16, 28)
    pins = {"grid_splits": 20, "tile_width": 32, "num_warps": 4}
    hops = [schedule(relayed, priced(relay_us=us), **pins).exchange_hops for us in (0.1, 50)]
    assert hops == [2, 1]


def test_splits_are_not_sized_for_waves_where_blocks_may_not_wait():
    problem = Problem.of("batch_norm_backward", (128, 512, 28, 28), "float16")
    assert schedule(problem, H100).grid_splits > 1 == schedule(problem, H100, cooperative=False).grid_splits


@pytest.mark.parametrize(("size", "bound"), [((8, 7), "launches"), ((256, 56), "DRAM traffic")])
def test_explain_gives_the_time_and_what_bounds_it(size, bound):
    problem = batch_norm(*size)
    us = predicted_us(problem, H100, schedule(problem, H100))
    assert f"predicts {us:.1f} us, bound by {bound}." in str(explain(problem, H100))
