"""Single rules, each with a problem on either side of it."""

import pytest

from heuristics import Device, Operand, Problem, Tiling, schedule
from heuristics.model.geometry import Geometry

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


def test_a_contiguous_group_norms_backward_holds_whole_groups_rather_than_wait_in_waves():
    problem = Problem.of("group_norm_backward", (64, 256, 32, 32), "bfloat16", groups=32)
    params = schedule(problem, H100)
    assert (params.entrances, Tiling.of(problem, params).exchange) == (1, "none")


def test_a_refusal_never_counts_fewer_than_no_tiles():
    problem = Problem.of("batch_norm", (7, 24, 17, 17), "float16", layout="channels_last")
    pins = {"clustered": True, "register_limit": 32, "persistent": True, "unroll_factor": 32}
    with pytest.raises(ValueError, match=r"its registers hold 0\b"):
        schedule(problem, H100, **pins)


def test_a_refusal_of_entrances_says_how_many_tiles_hold_whole_groups():
    problem = Problem.of("batch_norm", (5, 16, 13, 13), "float16")
    with pytest.raises(ValueError, match="whole only in runs of 169 tiles"):
        schedule(problem, H100, grouped=True, tile_width=64, reentrant=True, entrances=2)


@pytest.mark.parametrize(("op", "rows"), [("batch_norm", 1600), ("batch_norm_backward", 800)])
def test_a_block_holds_whole_columns_where_there_are_many_and_they_are_short(op, rows):
    def is_split(rows, channels):
        return pick(op, rows, channels, 1, 1, layout="channels_last").cooperative

    assert [is_split(rows, 1280), is_split(rows + 8, 1280), is_split(rows, 512)] == [False, True, True]


def test_resident_blocks_with_long_columns_get_a_pipeline_whatever_the_size():
    assert [pick("sum", rows, 1024, dims=0).num_stages for rows in (16_384, 20_000)] == [1, 4]


@pytest.mark.parametrize(("inputs", "unroll", "stages"), [("x", 8, 1), ("xz", 1, 4)])
def test_a_column_sum_that_also_writes_its_elements_pipelines_only_several_inputs(inputs, unroll, stages):
    full = [
        Operand(name, "bfloat16", (3072, 1), output=name == "y", early=name == "y") for name in inputs + "y"
    ]
    total = Operand("total", "bfloat16", (0, 1), output=True)
    params = schedule(Problem.fused((8192, 3072), (0,), [*full, total], (1,)), H100)
    assert (params.unroll_factor, params.num_stages) == (unroll, stages)


def test_long_rows_beyond_the_registers_run_in_waves_of_clusters():
    problem = Problem.of("batch_norm_backward", (76, 368, 28, 28), "float16")
    params = schedule(problem, H100)
    assert (params.clustered, params.reentrant, params.persistent) == (True, True, True)
    assert not schedule(problem, Device.named("a100")).clustered
    assert not pick("batch_norm_backward", 76, 64, 28, 28).reentrant
    assert pick("rms_norm", 241, 116_864).unroll_factor <= 13  # its weights take registers too


def test_staged_rows_with_a_second_sum_go_two_at_a_time_unless_that_doubles_the_workspace():
    def rows_per_thread(bias_strides):
        full = [
            Operand(name, "bfloat16", (81 * 81, 81, 1), output=name == "dx") for name in ("x", "dy", "dx")
        ]
        bias = Operand("dbias", "float32", bias_strides, output=True, summed=True)
        params = schedule(Problem.fused((8192, 81, 81), (2,), [*full, bias], (1,)), H100)
        assert params.staged
        return params.rows_per_thread

    assert [rows_per_thread(strides) for strides in ((0, 81, 1), (0, 0, 1))] == [1, 2]


@pytest.mark.parametrize("op", ["batch_norm", "batch_norm_backward"])
def test_a_large_batch_norm_runs_in_waves_if_rows_are_whole_lines_and_a_line_of_each_fits_on_chip(op):
    def entrances(*shape, **pins):
        return schedule(Problem.of(op, shape, "float16", layout="channels_last"), H100, **pins).entrances

    assert entrances(256, 512, 28, 28) > 1
    assert entrances(256, 512, 28, 28, reentrant=False) == 1
    assert entrances(256, 520, 28, 28) == entrances(256, 64, 112, 112) == entrances(32, 512, 28, 28) == 1


@pytest.mark.parametrize(("side", "vector"), [(16, 8), (14, 2), (12, 4)])
def test_a_vector_stays_within_the_innermost_axis_where_an_operand_tells_the_axes_apart(side, vector):
    full = [Operand(name, "bfloat16", (side * side, side, 1), output=name == "y") for name in "xy"]
    bias = Operand("bias", "bfloat16", (side, 1, 0))
    problem = Problem.fused((25_088, side, side), (1, 2), [full[0], bias, full[1]], (2,))
    assert schedule(problem, H100).vectorize_factor == vector


def test_narrow_columns_get_twice_the_threads_of_wide_ones():
    assert pick("sum", 3098, 4115, dims=0).num_warps == 2 * pick("sum", 3098, 4096, dims=0).num_warps
    odd, even = (pick("instance_norm", 4, c, 256, 341, layout="channels_last") for c in (21, 24))
    assert odd.num_warps > even.num_warps


def test_fp32_sines_beside_bf16_rows_take_one_load_a_vector():
    def vector(sines):
        full = [Operand(name, "bfloat16", (512 * 4096, 4096, 1), output=name == "y") for name in "xy"]
        table = Operand("sines", sines, (0, 4096, 1), late=True)
        return schedule(Problem.fused((8, 512, 4096), (2,), [*full, table], (1,)), H100).vectorize_factor

    assert [vector(dtype) for dtype in ("bfloat16", "float32")] == [8, 4]


def test_odd_rows_with_weights_are_staged_only_while_short_and_then_peeled():
    short, long = (pick("layer_norm", 8192, width) for width in (709, 2459))
    assert (short.staged, short.peeled, long.staged, long.peeled) == (True, False, False, True)
    assert pick("softmax", 8192, 2459).staged


@pytest.mark.parametrize("heads", [2, 6, 12, 16, 40])
def test_a_sum_for_each_head_leaves_most_of_a_tile_in_use(heads):
    shape, strides = (8192, heads, 64), (heads * 64, 64, 1)
    operands = [
        Operand("x", "bfloat16", strides),
        Operand("dx", "bfloat16", strides, output=True),
        Operand("dbias", "float32", (0, 64, 1), output=True, summed=True),
    ]
    problem = Problem.fused(shape, [2], operands)
    geometry = Geometry(problem, schedule(problem, H100))
    assert geometry.keep_tile < 2 * heads or geometry.params.num_warps == 1
