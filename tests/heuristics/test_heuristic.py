from collections import Counter
from dataclasses import replace
from itertools import product
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import heuristics
from heuristics import Device, Problem, candidates, check, explain, neighbours, schedule
from heuristics.model.geometry import Geometry
from heuristics.params import FIELD_TYPES
from tests.strategies import devices, problems, random_params

H100 = Device.named("h100")
BATCH_NORM = Problem.of("batch_norm", (256, 72, 28, 28), "float16", layout="channels_last")
INNER_SUM = Problem.of("sum", (4096, 160), "float32", dims=1)
GROUP_NORM_BACKWARD = Problem.of(
    "group_norm_backward", (8, 320, 64, 64), "bfloat16", layout="channels_last", groups=32
)

small = st.integers(1, 70)
any_extent = small | st.integers(1, 5000) | st.sampled_from([65_535, 65_536, 65_537, 2**20, 10**8, 2**31 + 1])
randoms = st.integers(0, 2**32).map(Random)


def assert_within_hardware_limits(problem, device, params):
    """Worked out apart from the legality rules."""
    geometry = Geometry(problem, params)
    problem, (x, y) = geometry.problem, geometry.grid
    assert 1 <= x < 2**31
    assert 1 <= y <= 65_535
    assert params.vectorize_factor * max(operand.itemsize for operand in problem.full_size) <= 16
    x_operand = problem.operands[0]
    if x_operand.strides[-1]:
        assert x_operand.alignment % (params.vectorize_factor * x_operand.itemsize) == 0
    assert (params.grid_splits - 1) * geometry.reduce_tile * params.row_fold < problem.reduce_size
    threads = 32 * params.num_warps * (-(-x * y // device.sm_count) if params.cooperative else 1)
    assert threads <= device.max_threads_per_sm
    assert threads * params.register_limit <= device.registers_per_sm
    assert device.cooperative_launch or not params.cooperative


@settings(max_examples=500)
@given(problems(any_extent, 2**40), devices)
def test_any_problem_on_any_device_gets_legal_params(problem, device):
    params = schedule(problem, device)
    check(problem, device, params)
    assert_within_hardware_limits(problem, device, params)
    assert params.fastest_dim == problem.fastest_dim


@settings(max_examples=40)
@given(problems(any_extent, 2**34), devices)
def test_candidates_are_legal_and_distinct_and_start_with_the_pick(problem, device):
    space = candidates(problem, device)
    assert space[0] == schedule(problem, device)
    assert len(set(space)) == len(space)
    assert set(neighbours(problem, device, space[-1])) <= set(space) - {space[-1]}
    for params in space:
        check(problem, device, params)
        assert_within_hardware_limits(problem, device, params)


@settings(max_examples=60)
@given(problems(small, 3000), devices, randoms)
def test_tiles_cover_every_element_exactly_once(problem, device, random):
    params = random_params(random, problem, device)
    assert_within_hardware_limits(problem, device, params)
    geometry, visits = Geometry(problem, params), Counter()
    problem = geometry.problem
    # The two ends of a peeled row are read apart from its tiles.
    length = problem.reduce_size - params.peeled * (problem.reduce_size % params.vectorize_factor)
    for x, y in product(*map(range, geometry.grid)):
        split, group = (x, y) if params.flip_grid else (y, x)
        steps = params.tiles_on_chip + geometry.streamed_steps
        for entrance, step in product(range(params.entrances), range(steps)):
            first_column = (group + entrance * geometry.groups) * geometry.keep_tile
            first_row = (step * params.grid_splits + split) * geometry.reduce_tile
            columns = range(first_column, min(first_column + geometry.keep_tile, geometry.columns))
            rows = range(first_row, min(first_row + geometry.reduce_tile, length))
            visits.update(row * geometry.columns + column for row, column in product(rows, columns))
    size = problem.keep_size * length
    assert {offset: count for offset, count in visits.items() if offset < size} == dict.fromkeys(
        range(size), 1
    )


@settings(max_examples=60)
@given(problems(any_extent, 2**30), devices, randoms)
def test_any_part_of_a_legal_schedule_can_be_pinned(problem, device, random):
    legal = vars(random.choice(candidates(problem, device)))
    pins = {field: legal[field] for field in random.sample(sorted(legal), random.randint(1, len(legal)))}
    params = schedule(problem, device, **pins)
    assert vars(params).items() >= pins.items()
    check(problem, device, params)


@pytest.mark.parametrize(
    "pins",
    [{"flip_grid": True}, {"reentrant": True}, {"cooperative": False}, {"vectorize_factor": 2}],
    ids=str,
)
def test_pins_hold_in_every_candidate(pins):
    space = candidates(BATCH_NORM, H100, **pins)
    assert len(space) > 1
    assert all(vars(params).items() >= pins.items() for params in space)


def test_candidates_try_flipping_re_entrancy_and_several_vector_widths():
    space = candidates(BATCH_NORM, H100)
    assert any(params.flip_grid for params in space)
    assert any(params.entrances > 1 and params.grid_splits > 1 for params in space)
    assert len({params.vectorize_factor for params in space}) > 1


@pytest.mark.parametrize(
    ("problem", "pins", "rule"),
    [
        (BATCH_NORM, {"vectorize_factor": 16}, "16-byte access"),
        (BATCH_NORM, {"vectorize_factor": 3}, "powers of two"),
        (BATCH_NORM, {"fastest_dim": True}, "reduction kind"),
        (BATCH_NORM, {"grid_splits": 10**6}, "no idle splits"),
        (BATCH_NORM, {"grid_splits": 50_000, "cooperative": True}, "resident blocks"),
        (BATCH_NORM, {"grid_splits": 70_000, "flip_grid": False}, "grid limits"),
        (BATCH_NORM, {"grid_splits": 2, "tile_width": 64, "persistent": True}, "registers"),
        (BATCH_NORM, {"reentrant": False, "entrances": 2}, "re-entrancy"),
        (BATCH_NORM, {"exchange_hops": 1, "cooperative": False}, "cooperative launch"),
        (BATCH_NORM, {"exchange_hops": 3}, "field range"),
        (INNER_SUM, {"cached_tiles": 2}, "persistence"),
        (INNER_SUM, {"row_fold": 2}, "row folding"),
        (INNER_SUM, {"grouped": True}, "grouping"),
        (GROUP_NORM_BACKWARD, {"grouped": False}, "grouping"),
        (GROUP_NORM_BACKWARD, {"cooperative": True, "exchange_hops": 0}, "grouping"),
        (BATCH_NORM, {"rows_per_thread": 2}, "tile shape"),
        (
            Problem.of("sum", (64, 160), "float32", dims=0, alignment=8),
            {"vectorize_factor": 4},
            "vector alignment",
        ),
    ],
)
def test_an_illegal_pin_names_its_rule(problem, pins, rule):
    for function in (schedule, candidates, explain):
        with pytest.raises(ValueError, match=f"rule: {rule}"):
            function(problem, H100, **pins)


@pytest.mark.parametrize(("side", "widest"), [(7, 1), (14, 4), (28, 8)])
def test_a_tile_too_wide_for_its_block_says_how_wide_a_vector_can_be(side, widest):
    problem = Problem.of("batch_norm", (32, 64, side, side), "float16")
    with pytest.raises(ValueError, match=f"allow vectors of {widest} at most"):
        schedule(problem, H100, tile_width=2048, num_warps=1, grouped=False)


@pytest.mark.parametrize(
    ("pins", "cause"), [({"warps": 4}, "no field"), ({"flip_grid": "yes"}, "True or False")]
)
def test_a_malformed_pin_names_its_cause(pins, cause):
    with pytest.raises(ValueError, match=cause):
        schedule(BATCH_NORM, H100, **pins)


def test_each_heuristic_takes_its_own_kind_of_problem():
    inner, outer = heuristics.inner_reduction_heuristic, heuristics.outer_reduction_heuristic
    for own, other, problem in ((inner, outer, INNER_SUM), (outer, inner, BATCH_NORM)):
        assert own(problem, H100) == schedule(problem, H100)
        with pytest.raises(ValueError, match=f"use {own.__name__}"):
            other(problem, H100)


@pytest.mark.parametrize("tiles", [65_535, 65_536, 65_537])
def test_a_flipped_grid_loops_over_the_tiles_that_grid_y_cannot_hold(tiles):
    problem = Problem.of("sum", (tiles, 128), "float32", dims=1)
    tile = {"tile_width": 128, "vectorize_factor": 4, "num_warps": 1, "rows_per_thread": 1}
    params = schedule(problem, H100, flip_grid=True, **tile)
    assert params.reentrant == (tiles > 65_535)
    assert_within_hardware_limits(problem, H100, params)


def channels_last_pick(op, *shape, device=H100, **pins):
    return schedule(Problem.of(op, shape, "float16", layout="channels_last"), device, **pins)


def test_the_pick_follows_the_size_and_the_device():
    def pick(n, h, device=H100):
        return channels_last_pick("batch_norm", n, 72, h, h, device=device)

    tiny, on_chip, streamed = pick(4, 7), pick(64, 28), pick(256, 56)
    assert (tiny.grid_splits, tiny.persistent) == (1, True)
    assert (on_chip.cooperative, on_chip.persistent) == (True, True)
    assert (streamed.vectorize_factor, streamed.persistent) == (8, False)
    assert not pick(64, 28, replace(H100, sm_count=8)).persistent
    assert not pick(64, 28, replace(H100, cooperative_launch=False)).cooperative


@pytest.mark.parametrize("op", ["batch_norm", "batch_norm_backward"])
@pytest.mark.parametrize("channels", [24, 72, 256])
def test_a_larger_input_on_chip_never_gets_a_narrower_vector(op, channels):
    picks = [channels_last_pick(op, 2**n, channels, 14, 14, clustered=False) for n in range(2, 10)]
    vectors = [params.vectorize_factor for params in picks]
    assert vectors == sorted(vectors)
    assert vectors[0] < vectors[-1]


def test_a_long_argmax_is_pipelined_where_a_maximum_is_not():
    stages = {
        op: schedule(Problem.of(op, (4096, 4096), "bfloat16", dims=0), H100).num_stages
        for op in ("amax", "argmax")
    }
    assert stages["amax"] == 1 < stages["argmax"]


def test_explain_gives_a_reason_for_every_field():
    explanation = explain(BATCH_NORM, H100, flip_grid=True)
    assert explanation.params == schedule(BATCH_NORM, H100, flip_grid=True)
    assert "pinned" in explanation.reasons["flip_grid"]
    for field in FIELD_TYPES:
        assert len(explanation.reasons[field].split()) > 2
        assert f"{field} = {getattr(explanation.params, field)}" in str(explanation)


def test_a_channels_last_group_norm_is_a_batched_outer_reduction_with_whole_vectors():
    problem = Problem.of("group_norm", (8, 320, 64, 64), "bfloat16", layout="channels_last", groups=32)
    params = schedule(problem, H100)
    assert (problem.max_vectorize_factor(), params.vectorize_factor, params.grouped) == (2, 8, True)
    assert heuristics.outer_reduction_heuristic(problem, H100) == params
    assert {candidate.grouped for candidate in candidates(problem, H100)} == {False, True}


@pytest.mark.parametrize(("op", "groups"), [("batch_norm", None), ("group_norm", 2)])
def test_a_contiguous_norm_too_large_for_the_chip_is_tried_in_waves_and_as_one_stream(op, groups):
    problem = Problem.of(op, (128, 256, 56, 56), "float16", groups=groups)
    space = candidates(problem, H100)
    assert any(p.persistent and p.entrances > 1 and p.grid_splits > 1 for p in space)
    assert any(not p.persistent and not p.reentrant for p in space)


def test_short_rows_share_a_block_and_odd_ones_that_are_not_staged_are_read_by_whole_warps():
    short, odd = (Problem.of("layer_norm", (2**20, width), "bfloat16") for width in (16, 197))
    assert Geometry(short, schedule(short, H100)).keep_tile >= 64
    params = schedule(odd, H100, staged=False)
    assert (params.vectorize_factor, params.tile_width, params.persistent) == (1, 32, True)


def test_odd_images_are_read_side_by_side_in_whole_vectors_unless_they_are_few_or_small():
    def vector(*shape):
        return schedule(Problem.of("batch_norm", shape, "float16"), H100).vectorize_factor

    assert vector(32, 160, 33, 33) == vector(32, 64, 147, 147) == 8
    assert vector(2, 64, 257, 257) == vector(16, 32, 33, 33) == 1


def test_small_images_are_read_along_their_runs_if_every_sm_has_channels_of_its_own():
    def grouped(*shape):
        return schedule(Problem.of("batch_norm", shape, "float16"), H100).grouped

    assert not grouped(200, 600, 10, 10)
    assert grouped(200, 60, 10, 10)
    assert grouped(200, 600, 6, 6)


def test_a_variance_takes_fewer_lanes_than_a_sum_while_its_rows_still_fill_the_card():
    def width(op, *shape):
        return schedule(Problem.of(op, shape, "bfloat16", dims=1), H100).tile_width

    assert width("var", 8000, 3072) < width("sum", 8000, 3072)
    assert width("var", 8000, 3072) < width("var", 200, 3072)


def test_a_short_column_sum_has_larger_blocks_if_it_has_fewer_than_sms():
    def warps(columns):
        return schedule(Problem.of("sum", (800, columns), "bfloat16", dims=0), H100).num_warps

    assert warps(2048) > warps(65_536)


def test_a_plain_reduction_folds_rows_only_if_its_last_block_has_little_to_merge():
    def fold(rows, width):
        return schedule(Problem.of("sum", (rows, width), "bfloat16", dims=0), H100).row_fold

    assert fold(4000, 328) == 1
    assert fold(4000, 24) > 1
    assert fold(4_000_000, 328) > 1


def test_a_plain_reduction_unrolls_less_where_that_leaves_fewer_tiles_masked():
    def unroll(steps):
        problem = Problem.of("var", (64 * steps, 4096), "bfloat16", dims=0)
        return schedule(problem, H100, tile_width=32, num_warps=8, grid_splits=1).unroll_factor

    assert unroll(16) == unroll(23) > unroll(18)


def test_a_thread_takes_one_row_of_narrow_vectors_that_need_several_loads():
    params = schedule(Problem.of("softmax", (2**20, 67), "bfloat16"), H100)
    assert params.rows_per_thread == 1 < params.unroll_factor


@settings(max_examples=100)
@given(st.integers(1, 40), st.integers(2, 90), randoms)
def test_a_wave_holds_whole_groups_and_their_partials_have_room(results, size, random):
    problem = Problem.of(
        "group_norm", (1, results * size, 9, 1), "float32", layout="channels_last", groups=results
    )
    geometry = Geometry(problem, random_params(random, problem, H100))
    if not geometry.params.grouped:
        return
    width = geometry.keep_tile
    touched = {(column // size, column // width) for column in range(results * size)}
    assert max(Counter(result for result, _ in touched).values()) <= geometry.reach
    assert max(Counter(tile for _, tile in touched).values()) <= geometry.tile_results
    assert len({(result, tile // geometry.groups) for result, tile in touched}) == results
