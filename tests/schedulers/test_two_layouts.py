"""Kernels whose large tensors lie in two orders."""

from itertools import permutations
from random import Random

import pytest
import torch

from heuristics import Device, Operand, Problem, predicted_us, schedule
from heuristics.model.geometry import Geometry
from heuristics.model.sectors import PARTIAL_WRITE_COST, touched_share, wasted_bytes
from heuristics.problem.axes import dense_strides
from heuristics.problem.operand import Table
from schedulers import Fusion, TensorSpec, plan, tensor
from schedulers.ir.value import moments
from tests.schedulers.support import assert_close, randn

H100 = Device.named("h100")
CONTIGUOUS, CHANNELS_LAST = (0, 1, 2), (0, 2, 1)
x, dy, weight = map(tensor, ("x", "dy", "weight"))
MEAN, SQUARES = moments(x)
NORM = Fusion("norm", y=(x - MEAN) * SQUARES.rsqrt() * weight)
GRADIENT = Fusion("gradient", y=dy * weight - x * (dy * weight * x).mean(), total=(dy * x).sum(axis_set=1))
QUANTIZING = Fusion("quantizing", y=(x / x.abs().amax()).to("float8_e4m3fn"))
ROLLED = Fusion("rolled", y=x + dy.roll(1, 0), total=(x * dy.roll(1, 0)).sum())


def planned(fusion, shape, dims, first, second, **options):
    """x lies in the order `first`. The gradient, or else the result, lies in `second`."""
    dtype = "float8_e4m3fn" if fusion is QUANTIZING else "bfloat16"
    tensors = {
        "x": TensorSpec(shape, "bfloat16", dense_strides(shape, first)),
        "dy": TensorSpec(shape, "bfloat16", dense_strides(shape, second)),
        "y": TensorSpec(shape, dtype, dense_strides(shape, first if fusion is GRADIENT else second)),
        "weight": TensorSpec((1, shape[1], *[1] * (len(shape) - 2)), "float32"),
    }
    used = {name: spec for name, spec in tensors.items() if name in (*fusion.inputs, *fusion.outputs)}
    return plan(fusion, used, dims, second_dims=(0, 2) if fusion.summed else None, **options)


@pytest.mark.parametrize("fusion", [NORM, GRADIENT, QUANTIZING], ids=lambda fusion: fusion.name)
@pytest.mark.parametrize("dims", [(1,), (2,), (1, 2), (0, 2)])
def test_picks_have_whole_sectors_in_both_orders(fusion, dims):
    for shape in [(128, 64, 3136), (64, 320, 196), (256, 512, 49), (2, 96, 65_536), (1, 4096, 8192)]:
        for orders in permutations([CONTIGUOUS, CHANNELS_LAST]):
            if fusion is GRADIENT and dims == (0, 2):  # no second set of axes
                continue
            picked = planned(fusion, shape, dims, *orders, device=H100)
            assert picked.problem.transposed
            assert wasted_bytes(Geometry(picked.problem, picked.params)) == 0, (shape, orders, picked.params)


def test_the_rows_of_a_tile_follow_the_axis_along_which_a_result_is_contiguous():
    keys = planned(NORM, (8, 2048, 16, 128), (3,), (0, 1, 2, 3), (0, 2, 3, 1), device=H100)
    assert keys.problem.extents == (8, 16, 2048, 128)
    assert wasted_bytes(Geometry(keys.problem, keys.params)) == 0


def test_the_model_counts_the_sectors_that_a_tile_touches():
    rows, columns = Operand("x", "float16", (4096, 1)), Operand("y", "float16", (1, 4096), output=True)
    problem = Problem.fused((4096, 4096), (1,), [rows, columns])
    pick, flat = schedule(problem, H100), schedule(problem, H100, tile_width=512, num_warps=4)
    assert [touched_share(Geometry(problem, flat), operand) for operand in problem.operands] == [1, 8]
    assert wasted_bytes(Geometry(problem, flat)) == PARTIAL_WRITE_COST * 7 * 2 * 4096 * 4096
    assert predicted_us(problem, H100, flat) > 2 * predicted_us(problem, H100, pick)


def biased(terms, shape, **options):
    """A sum beside its terms, as in a bias's gradient. x and y are channels-last, and the rest contiguous."""
    fusion = terms if isinstance(terms, Fusion) else Fusion("biased", y=terms, total=terms.sum())
    tensors = dict.fromkeys(fusion.inputs, TensorSpec(shape, "bfloat16"))
    tensors |= dict.fromkeys("xy", TensorSpec(shape, "bfloat16", dense_strides(shape, CHANNELS_LAST)))
    return plan(fusion, tensors, (0, 2), **options)


@pytest.mark.parametrize(
    ("terms", "pixels", "pipelined"),
    [(x + dy, 64, True), (x + dy, 49, False), (x + dy.roll(1, 0), 64, False), (x + dy + weight, 64, False)],
    ids=["whole vectors", "an odd length", "looked up", "two"],
)
def test_a_pipeline_serves_only_one_turned_input_that_has_vectors(terms, pixels, pipelined):
    picked = biased(terms, (2048, 384, pixels), device=H100)
    assert (picked.params.num_stages > 1) == pipelined
    assert wasted_bytes(Geometry(picked.problem, picked.params)) == 0


def test_the_model_counts_the_sectors_of_a_table_that_no_tile_can_follow():
    rows = Operand("x", "float32", (640 * 1024, 1024, 1))
    times = []
    for strides in (rows.strides, (640, 1, 8 * 640)):
        table = Operand("t", "float32", strides, table=Table((1024,), strides[-1:]))
        problem = Problem.fused((8, 640, 1024), (1, 2), [rows, table])
        times.append(predicted_us(problem, H100, schedule(problem, H100)))
    assert times[1] > 2 * times[0]


@pytest.mark.parametrize("shape", [(3, 24, 49), (4, 40, 16)])
def test_a_table_in_another_order_gives_the_same_results(shape):
    first, second = (randn(*shape, dtype=torch.bfloat16, seed=seed) for seed in (1, 2))
    results = biased(ROLLED, shape).run(x=first.mT.contiguous().mT, dy=second)
    assert_close(results["y"], first.double() + second.double().roll(1, 0))
    assert_close(results["total"], (first.double() * second.double().roll(1, 0)).sum((0, 2), True))


@pytest.mark.parametrize("seed", range(12))
def test_results_in_two_orders(seed):
    random = Random(seed)
    shape = (random.choice([1, 3]), random.choice([6, 24, 40]), random.choice([9, 20, 72]))
    fusion, dims = (NORM, GRADIENT)[seed % 2], ((1, 2), (1, 2), (1,))[seed // 2 % 3]
    first, second = random.sample([CONTIGUOUS, CHANNELS_LAST], 2)
    picked = planned(fusion, shape, dims, first, second)

    def laid_out(order, seed):
        values = randn(*shape, dtype=torch.bfloat16, seed=seed)
        return values.new_empty_strided(shape, dense_strides(shape, order)).copy_(values)

    given = {"x": laid_out(first, 1), "dy": laid_out(second, 2), "weight": randn(1, shape[1], 1)}
    results = picked.run(**{name: given[name] for name in fusion.inputs})
    x, dy, weight = (value.double() for value in given.values())
    if fusion is NORM:
        centred = x - x.mean(dims, True)
        expected = centred * centred.square().sum(dims, True).rsqrt() * weight
    else:
        expected = dy * weight - x * (dy * weight * x).mean(dims, True)
        assert_close(results["total"], (dy * x).sum((0, 2), True))
    assert_close(results["y"], expected)


@pytest.fixture(scope="module")
def accesses(in_compile_process):
    def call(picked):
        program = picked._program
        arguments = {"code": program.code, "phases": program.gpu_launches[0]}
        return {tuple(access) for access in in_compile_process("tile_accesses:tile_accesses", **arguments)}

    return call


ALONG, ACROSS = 1, 0


@pytest.mark.parametrize(
    ("fusion", "shape", "dims", "orders", "expected"),
    [
        (NORM, (8, 64, 784), (1, 2), (CHANNELS_LAST, CONTIGUOUS), {("load", ALONG, 8), ("store", ACROSS, 8)}),
        (NORM, (8, 96, 196), (1,), (CHANNELS_LAST, CONTIGUOUS), {("load", ALONG, 8), ("store", ACROSS, 4)}),
        (NORM, (64, 32, 49), (1,), (CONTIGUOUS, CHANNELS_LAST), {("load", ALONG, 1), ("store", ACROSS, 1)}),
        (NORM, (64, 32, 49), (1,), (CONTIGUOUS, CONTIGUOUS), {("load", ALONG, 1), ("store", ALONG, 1)}),
        (
            QUANTIZING,
            (4, 256, 512),
            (1,),
            (CONTIGUOUS, CHANNELS_LAST),
            {("load", ALONG, 8), ("store", ACROSS, 8)},
        ),
    ],
)
def test_lanes_and_vectors_follow_each_tensors_own_order(accesses, fusion, shape, dims, orders, expected):
    vector = max(length for *_, length in expected)
    assert accesses(planned(fusion, shape, dims, *orders, device=H100, vectorize_factor=vector)) == expected


def test_lanes_follow_a_table_that_lies_across_and_load_single_elements(accesses):
    picked = biased(ROLLED, (64, 96, 64), device=H100, vectorize_factor=8)
    assert accesses(picked) == {("load", ALONG, 8), ("load", ACROSS, 1), ("store", ALONG, 8)}


def test_no_arithmetic_is_done_in_both_layouts(in_compile_process):
    terms = (dy * weight * x).mean() * x * x - dy * weight
    fusion = Fusion("gradient", y=terms, total=terms.sum(axis_set=1))
    shape, counts = (16, 64, 4096), []
    for order in (CHANNELS_LAST, CONTIGUOUS):
        last = TensorSpec(shape, "bfloat16", dense_strides(shape, CHANNELS_LAST))
        tensors = {"x": last, "y": last, "weight": TensorSpec((1, 64, 1), "float32")}
        tensors["dy"] = TensorSpec(shape, "bfloat16", dense_strides(shape, order))
        pins = {
            "tile_width": 64,
            "grouped": True,
            "persistent": False,
            "unroll_factor": 2,
            "cached_tiles": 0,
            "shared_tiles": 0,
        }
        program = plan(
            fusion, tensors, (1, 2), second_dims=(0, 2), device=H100, num_stages=4, **pins
        )._program
        arguments = {"code": program.code, "phases": program.gpu_launches[0]}
        counts.append(in_compile_process("tile_accesses:tile_products", **arguments))
    assert counts[0] == counts[1] > 0
