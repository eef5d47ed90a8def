from collections import Counter
from itertools import product
from random import Random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from heuristics import Device, Problem, Tiling, schedule
from tests.strategies import devices, problems, random_params


@settings(max_examples=40)
@example(Problem.of("softmax", (3, 67), "float16"), Device.named("h100"), Random(0))  # peeled
@given(problems(st.integers(1, 70), 3000), devices, st.integers(0, 2**32).map(Random))
def test_blocks_that_follow_the_manual_read_each_position_once(problem, device, random):
    params = random_params(random, problem, device)
    tiling, visits = Tiling.of(problem, params, reads_ends=True), Counter()
    width, splits = reversed(tiling.grid) if params.flip_grid else tiling.grid
    for x, y, entrance, step in product(*map(range, (width, splits, params.entrances, tiling.steps))):
        kept = (x + entrance * width) * tiling.keep_tile
        reduced = (step * params.grid_splits + y) * tiling.reduce_tile
        visits.update(
            product(
                range(kept, min(kept + tiling.keep_tile, tiling.keep_size)),
                range(reduced, min(reduced + tiling.reduce_tile, tiling.reduce_size)),
            )
        )
    assert visits == Counter(product(range(tiling.keep_size), range(tiling.reduce_size)))
    ends = problem.reduce_size % params.vectorize_factor if params.peeled else 0
    beyond = len(visits) - problem.keep_size * (problem.reduce_size - ends)
    assert 0 <= beyond < tiling.keep_size  # a folded row's end
    elements = tiling.threads * params.vectorize_factor * params.rows_per_thread
    assert tiling.keep_tile * tiling.reduce_tile == elements


@pytest.mark.parametrize("field", ["grid", "steps"])
def test_no_launch_leaves_out_the_ends_of_rows_unasked(field):
    odd, h100 = Problem.of("sum", (512, 50_257), "float16", dims=1), Device.named("h100")
    tiling = Tiling.of(odd, schedule(odd, h100))
    with pytest.raises(ValueError, match="Pin peeled=False"):
        getattr(tiling, field)
    assert "peeled" in repr(tiling)
    assert getattr(Tiling.of(odd, schedule(odd, h100), reads_ends=True), field)
    assert getattr(Tiling.of(odd, schedule(odd, h100, peeled=False)), field)
