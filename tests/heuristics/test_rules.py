"""Single rules, each with a problem on either side of it."""

import pytest

from heuristics import Device, Problem, Tiling, schedule

H100 = Device.named("h100")


def pick(op, *shape, **options):
    return schedule(Problem.of(op, shape, "bfloat16", **options), H100)


@pytest.mark.parametrize(
    ("shape", "vector"),
    [((4000, 500), 4), ((4000, 501), 1), ((5000, 3500), 4), ((80_000, 197), 8), ((100_000, 250), 8)],
)
def test_a_column_sum_folds_only_where_wide_loads_repay_one_block_merging_everything(shape, vector):
    params = pick("sum", *shape, dims=0)
    assert (params.vectorize_factor, params.row_fold > 1) == (vector, vector == 8)


def test_a_tall_column_sum_folds_only_while_each_tile_has_an_sm():
    assert [pick("sum", 400_000, width, dims=0).row_fold for width in (1055, 1057)] == [8, 1]


@pytest.mark.parametrize("pins", [{"row_fold": 2}, {"vectorize_factor": 8}])
def test_a_pin_still_folds_such_a_sum(pins):
    params = schedule(Problem.of("sum", (4000, 500), "bfloat16", dims=0), H100, **pins)
    assert (params.vectorize_factor, params.row_fold) == (8, 2)


@pytest.mark.parametrize("rows", [400, 2000])
def test_very_many_columns_get_small_blocks_and_wider_tiles(rows):
    many, fewer = pick("var", rows, 80_000, dims=0), pick("var", rows, 36_000, dims=0)
    assert (many.num_warps, many.tile_width, many.grid_splits) == (4, 128, 1)
    assert (fewer.num_warps, fewer.tile_width) == (8, 64)


def test_a_variance_gets_small_blocks_once_medium_ones_would_queue():
    assert [pick("batch_norm", 32, channels, 14, 14).num_warps for channels in (256, 512)] == [8, 4]
    assert pick("batch_norm_backward", 32, 512, 14, 14).num_warps == 8


def test_a_costly_reduction_of_many_rows_takes_a_shorter_batch():
    assert [pick("logsumexp", rows, 4096, dims=1).unroll_factor for rows in (1024, 4096)] == [8, 4]


def test_a_contiguous_group_norms_backward_holds_whole_groups_rather_than_wait_in_waves():
    for shape, warps in (((64, 256, 32, 32), 4), ((32, 512, 28, 28), 8)):
        problem = Problem.of("group_norm_backward", shape, "bfloat16", groups=32)
        params = schedule(problem, H100)
        assert (params.num_warps, params.entrances, Tiling.of(problem, params).exchange) == (warps, 1, "none")


def test_a_refusal_never_counts_fewer_than_no_tiles():
    problem = Problem.of("batch_norm", (7, 24, 17, 17), "float16", layout="channels_last")
    pins = {"clustered": True, "register_limit": 32, "persistent": True, "unroll_factor": 32}
    with pytest.raises(ValueError, match=r"its registers hold 0\b"):
        schedule(problem, H100, **pins)
