"""Integers, bools, float8, gathers, second sums and rewrites: the right value for each."""

import math

import pytest
import torch
from torch._subclasses import FakeTensorMode

from heuristics import Problem, schedule
from heuristics.problem.named_ops import INTEGER_OPS, OPS
from schedulers import Fusion, TensorSpec, formulas, index, plan, rand, scalar, tensor, where
from schedulers.ir.pointwise import POINTWISE, Kind
from schedulers.ir.value import Value
from shmoo import Size
from shmoo.workload import Workload
from tests.conftest import DEVICE, HAS_GPU
from tests.schedulers.fusions import plan_as_written
from tests.schedulers.support import CARD, assert_close, randn

x, w, i = tensor("x"), tensor("w"), tensor("i")


def run(value, dims=-1, options=None, **tensors):
    return plan(Fusion("f", y=value), tensors, dims, **options or {}).run(**tensors)["y"]


def on_device(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def half(*shape, strides=None):
    return TensorSpec(shape, "bfloat16", strides)


def test_equal_expressions_are_one_value():
    assert (x * 2).exp() is (tensor("x") * 2).exp()
    assert x * 0.0 is not x * -0.0
    assert Fusion("f", y=x.sum() + x.sum()).accumulators == (1,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.int8], ids=str)
def test_every_row_of_the_table_runs_as_its_reference(dtype):
    floats = [-math.inf, -2.5, -1.5, -0.0, 1e-9, 0.5, 1.0, 30.0, math.inf, math.nan]
    numbers = on_device(floats if dtype.is_floating_point else [-128, -7, -2, 1, 3, 127], dtype)
    a, b = (grid.contiguous() for grid in torch.meshgrid(numbers, numbers, indexing="ij"))
    skipped = (Kind.INTEGER, Kind.BITS) if dtype.is_floating_point else (Kind.REAL, Kind.TEST)
    rows = {
        n: f
        for n, f in POINTWISE.items()
        if f.kind not in (*skipped, Kind.CHOICE, Kind.RANDOM, Kind.KEY, Kind.KEYED)
        and n not in ("wrap", "quotient", "bounded")
    }
    counts = {name: max(1, function.triton.count("{}")) for name, function in rows.items()}
    fusion = Fusion("all", **{f"y_{name}": Value(name, (x, w)[: counts[name]]) for name in rows})
    results = plan(fusion, {"x": a, "w": b}, 1).run(x=a, w=b)
    for name, function in rows.items():
        result, expected = results[f"y_{name}"], function.reference(*(a, b)[: counts[name]])
        torch.testing.assert_close(
            result, expected.to(result.dtype), equal_nan=True, atol=1e-6, rtol=1e-5, msg=name
        )


def test_integer_results_are_exact():
    big = on_device([[2**62 + 1, -(2**62), 2**53 + 1, -(2**63)]])
    assert run(i.sum(), i=big[:, :3]).tolist() == [[2**53 + 2]]
    assert run(i.amin(), i=big).tolist() == [[-(2**63)]]
    assert run(i.argmin() + (2**60 + 1), i=big).tolist() == [[2**60 + 4]]
    assert run(i.prod(), i=on_device([[100, 100, 127]], torch.int8)).tolist() == [[1_270_000]]
    assert run(i + i, i=on_device([[100, -100]], torch.int8)).tolist() == [[-56, 56]]


def test_bools_and_comparisons_add_up_as_int64():
    flags, data = on_device([[True, False, True]]), on_device([[1.0, -1.0, 2.0]], torch.float16)
    results = [run(v, i=flags) for v in (i.sum(), i.any(), i.all(), ~i)]
    results += [run(v, x=data) for v in ((x > 0).sum(), x > 0, (x > 0).to(torch.bool))]
    assert [(str(r.dtype)[6:], r.tolist()[0]) for r in results] == [
        ("int64", [2]),
        ("bool", [True]),
        ("bool", [False]),
        ("bool", [False, True, False]),
        ("int64", [2]),
        ("bool", [True, False, True]),
        ("bool", [True, False, True]),
    ]


def test_a_cast_rounds_in_mid_graph_and_float8_saturates():
    data = on_device([[1 + 2**-10, 1000.0, -0.3]])
    assert torch.equal(run(x - x.to("bfloat16"), x=data), data - data.bfloat16())
    quantized = run(x.to(torch.float8_e4m3fn), x=data)
    assert quantized.float().tolist() == [[1, 448, -0.3125]]
    assert run(x * 2, x=quantized).tolist() == [[2, 896, -0.625]]


def test_gathers_read_logits_class_weights_and_embeddings():
    logits, weights, target = randn(5, 12), randn(12, seed=1), on_device([[3], [0], [11], [3], [7]])
    picked = run(x.log_softmax().gather(1, i) * w.gather(-1, i), x=logits, w=weights, i=target)
    assert_close(picked, logits.log_softmax(1).gather(1, target) * weights[target])
    rows = w.gather(0, i)
    assert_close(
        run(rows - rows.mean(), w=logits.t(), i=target), (t := logits.t()[target[:, 0]]) - t.mean(1, True)
    )


def test_a_roll_gives_a_rotary_embeddings_other_half():
    data = randn(3, 16)
    normed = x * (x * x).mean().rsqrt()
    rotated = run(where(index(1) < 8, -1, 1) * normed.roll(8, 1), x=data)
    first, second = (data * data.square().mean(1, True).rsqrt()).chunk(2, 1)
    assert_close(rotated, torch.cat([-second, first], 1))


def test_a_flat_index_is_gathered_or_rolled_with_the_plans_length():
    data, target = randn(3, 5), on_device([[2], [0], [4]])
    numbered, value = data + torch.arange(15, device=DEVICE).view(3, 5), x + index(0, 1)
    assert_close(run(value.gather(-1, i) + x, x=data, i=target), numbered.gather(1, target) + data)
    assert_close(run(value.roll(2, 1), x=data), numbered.roll(2, 1))


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (x.roll(1, 1).gather(1, i), "gather once"),
        (x.roll(1, -1).log_softmax().gather(1, 99), "gather once"),
        ((x + index(1).roll(1, 1)).gather(1, i), "gather once"),
        (x.gather(1, 4 - index(1)).log_softmax().gather(1, i), "nothing gives the length"),
        (x.gather(1, i).gather(-1, 0), "gather once"),
        ((x + w).gather(1, i), "x has 5 and w has 9"),
        ((x + index(0, 1)).gather(1, i), "x has 5 and an index over several axes has 2"),
        (x.gather(1, 4 - index(1)).sum() + x.gather(1, i), "nothing gives the length"),
    ],
)
def test_a_gather_that_needs_two_lengths_along_its_axis_is_refused(value, cause):
    tensors = {"x": randn(3, 5), "w": randn(3, 9), "i": on_device([[0, 4]] * 3)}
    read = Fusion("f", y=value).inputs
    with pytest.raises(ValueError, match=cause):
        run(value, **{name: tensor for name, tensor in tensors.items() if name in read})


def test_a_second_sums_output_does_not_give_the_length_of_a_flip():
    fusion = Fusion("f", y=x.gather(0, 2 - index(0)).sum(axis_set=1))
    with pytest.raises(ValueError, match="nothing gives the length"):
        plan(fusion, {"x": half(3, 5), "y": half(1, 5)}, 1, second_dims=0)


@pytest.mark.parametrize("persistent", [True, False])
def test_one_tensor_is_rolled_for_a_reduction_and_gathered_from_after_it(persistent):
    data, places = randn(3, 5), on_device([[4, 0, 0, 2, 1]] * 3)
    result = run(x.gather(1, i) - x.roll(1, 1).amax(), options={"persistent": persistent}, x=data, i=places)
    assert_close(result, data.gather(1, places) - data.amax(1, True))


def test_a_flip_needs_an_output_to_give_its_length():
    data, flipped = randn(2, 4), x.gather(1, 3 - index(-1))
    for value, outputs in ((flipped, {}), (flipped.sum(), {}), (flipped.sum(), {"y": randn(2, 1)})):
        with pytest.raises(ValueError, match=r"nothing gives the length of index\(1\), since x is only"):
            run(value, x=data, **outputs)
    assert_close(run(flipped, x=data, y=randn(2, 4)), data.flip(1))
    assert_close(run(flipped, x=data, y=randn(2, 1)), data[:, 3:])
    assert_close(run(flipped + x, x=data), data.flip(1) + data)


@pytest.mark.skipif(HAS_GPU, reason="a device-side assert ends the CUDA context")
@pytest.mark.parametrize("place", [-1, 4, 2**40])
def test_an_index_out_of_range_is_reported_and_not_followed(place):
    with pytest.raises(IndexError, match="out of bounds"):
        run(x.gather(1, i), x=randn(2, 4), i=on_device([[0], [place]]))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: x.gather(1, 4), "index 4 is out of bounds for axis 1 of x"),
        (lambda: x.gather(1, -1), "places are 0 to 3"),
        (lambda: x.gather(2, 0), "names axis 2"),
        (lambda: x + index(0, -3), "names axis -3"),
        (lambda: x.sum(1), "takes no axis"),
        (lambda: x - x.sum(1), "takes no axis"),
        (lambda: x.sum(-1), "takes no axis"),
    ],
)
def test_a_mistake_that_shapes_reveal_is_refused_before_anything_runs(build, cause):
    with pytest.raises(ValueError, match=cause):
        plan(Fusion("f", y=build()), {"x": half(2, 4)}, 1)


def test_a_number_may_come_first():
    def maths(n):
        return abs(7 // n) + 10 * (7 % n) + 100 * ((6 & n) + (8 | n) + (5 ^ n))

    numbers = on_device([[-3, 2, 5]])
    assert torch.equal(run(maths(i), i=numbers), maths(numbers))


def test_a_masked_softmax_with_dropout_on_odd_strides():
    scores, given = randn(2, 3, 11, 5).transpose(2, 3)[..., 1:], randn(2, 1, 1, 10, seed=1) > -1
    seen = tensor("m") & (index(-1) <= index(-2) + 5)
    p, keep = where(seen, x, -math.inf).softmax(), (rand(7, index(0, 1, 2, 3)) >= 0.25).to("bool")
    fusion = Fusion("f", y=where(keep, p, 0), keep=keep, mass=p.sum(axis_set=1), kept=keep.sum(axis_set=2))
    tensors = {"x": scores, "m": given}
    y, keep, mass, kept = (
        plan(fusion, tensors, -1, second_dims=[(0, 1, 2), (0, 2, 3)]).run(**tensors).values()
    )
    expected = scores.double().masked_fill(~given.expand_as(scores).tril(5), -math.inf).softmax(-1)
    assert_close(y, expected * keep)
    assert_close(mass, expected.sum((0, 1, 2), True))
    assert torch.equal(kept, keep.sum((0, 2, 3), True))


def test_random_numbers_depend_only_on_the_seed_and_the_counter():
    fusion, data = Fusion("noise", y=rand(scalar("seed", integer=True), index(0, 1)) + x), randn(40, 50) * 0
    noise = [
        plan(fusion, {"x": t}, 1).run(x=t, seed=s)["y"]
        for t, s in [(data, 7), (data.t().contiguous().t(), 7), (data, 8)]
    ]
    assert torch.equal(noise[0], noise[1])
    assert (noise[0] != noise[2]).float().mean() > 0.99
    assert 0 <= noise[0].min() < 0.01 < 0.47 < noise[0].mean() < 0.53 < noise[0].max() < 1


@pytest.mark.parametrize("finishes_sums", [False, True])
def test_a_second_sum_of_a_rows_value_has_one_element(finishes_sums):
    data, options = randn(4, 10), {"second_dims": 0, "finishes_sums": finishes_sums}
    mean = run(x.logsumexp().sum(axis_set=1) / (x.amax() > 0).sum(axis_set=1), options=options, x=data)
    assert mean.shape == (1, 1)
    assert_close(mean, data.logsumexp(1, True).mean(0, True))


@pytest.mark.parametrize("pins", [{"persistent": True}, {"persistent": False, "cached_tiles": 0}], ids=str)
@pytest.mark.parametrize("sets", [[(1,)], [(0,)], [(0,), (0, 1)], [(1,), (0, 1, 2), (0, 1)]], ids=str)
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)], ids=["inner", "outer"])
def test_second_sums_over_some_kept_axes_in_several_entrances(order, sets, pins):
    data = randn(4, 10, 6).permute(order).contiguous().permute(order)
    fusion = Fusion("f", **{f"y{n}": x.softmax().sum(axis_set=n + 1) for n in range(len(sets))})
    tile = {"num_warps": 1, "vectorize_factor": 2, "tile_width": 16 if order[2] == 2 else 4}
    results = plan(fusion, {"x": data}, 2, second_dims=sets, entrances=2, **tile, **pins).run(x=data)
    for result, axes in zip(results.values(), sets, strict=True):
        assert_close(result, data.softmax(2).sum(axes, True))


def test_narrow_rows_are_prefetched_within_their_tensor():
    data = randn(40, 7, dtype=torch.float16)
    pins = {"second_dims": 0, "num_warps": 1, "entrances": 3, "persistent": True, "num_stages": 2}
    assert "prefetch(" in plan(Fusion("f", y=x.softmax().sum(axis_set=1)), {"x": data}, 1, **pins).source
    assert_close(run(x.softmax().sum(axis_set=1), 1, pins, x=data), data.double().softmax(1).sum(0, True))


@pytest.mark.parametrize(
    ("shape", "second_dims"), [((32, 1024, 1152), 1), ((2048, 3, 49, 49), 0), ((64, 12, 512, 512), (0, 2))]
)
def test_a_second_sum_over_some_kept_axes_needs_little_workspace(shape, second_dims):
    dx = x * (w - (w * x).sum())
    fusion = Fusion("f", dx=dx, total=dx.sum(axis_set=1))
    planned = plan(fusion, {"x": half(*shape), "w": half(*shape)}, -1, second_dims=second_dims)
    assert planned.workspace_bytes < 2 * math.prod(shape) / 10


def test_a_variance_and_a_softmax_that_are_spelled_out_take_one_reduction():
    centred, raised = x - x.sum() / 24, (x - x.amax()).exp()
    data = randn(3, 24) + 50
    data[1, 5], data[2] = math.inf, -math.inf
    for value, expected in [
        (centred * (centred**2).mean().rsqrt(), torch.nn.functional.layer_norm(data, (24,), eps=0)),
        (raised / raised.sum(), data.softmax(1)),
    ]:
        assert plan(Fusion("f", y=value), {"x": data}, 1).problem.passes == 2
        for persistent in (False, True):
            assert_close(run(value, 1, {"persistent": persistent}, x=data), expected)


@pytest.mark.parametrize(("dtype", "number"), [(torch.int8, 100), (torch.int32, 2**30)])
def test_a_sum_that_becomes_a_product_does_not_wrap(dtype, number):
    tensors = {"x": randn(2, 9), "i": on_device([[number], [3]], dtype)}
    hot = where(index(1).eq(i), i + 1, i).sum()
    fusion = Fusion("f", y=x - x.mean(), total=i.sum(axis_set=1), hot=hot)
    results = plan_as_written(fusion, tensors, 1, second_dims=(0, 1)).run(**tensors)
    assert results["total"].tolist() == [[9 * (number + 3)]]
    assert results["hot"].tolist() == [[9 * number], [28]]


def test_a_sum_of_a_one_hot_row_takes_no_pass():
    data, target = randn(3, 9), on_device([[2], [8], [-100]])
    hot = where(index(1).eq(i), 2.0, 0.25)
    assert plan(Fusion("f", y=x * hot.sum()), {"x": data, "i": target}, 1).problem.passes == 1
    assert_close(run(x * hot.sum(), x=data, i=target), data * on_device([[4], [4], [2.25]]))


def test_an_output_that_needs_no_reduction_takes_no_second_pass():
    planned = plan(Fusion("f", y=x * w, total=(x * w).sum()), {"x": half(4096, 512), "w": half(4096, 512)}, 0)
    assert planned.problem.passes == 1
    assert not planned.params.cooperative


@pytest.mark.parametrize(
    "pins",
    [
        {"persistent": True},
        {"cached_tiles": 1},
        {"cached_tiles": 2, "grid_splits": 2},
        {"cooperative": False, "grid_splits": 2},
    ],
    ids=str,
)
def test_later_passes_start_from_a_sum_and_not_from_its_terms(pins):
    hidden = (x + w).to("float16")
    tensors = {"x": randn(3, 200).half(), "w": randn(3, 200, seed=1).half()}
    planned = plan(
        Fusion("f", y=hidden.softmax(), hidden=hidden), tensors, 1, tile_width=32, num_warps=1, **pins
    )
    assert (planned.problem.loaded_itemsizes, planned.problem.kept_itemsizes) == ((2, 2), (2,))
    assert planned.params.persistent or "tl.load(hidden_ptr" in planned.source
    results = planned.run(**tensors)
    assert torch.equal(results["hidden"], tensors["x"] + tensors["w"])
    assert_close(results["y"], results["hidden"].double().softmax(1))


def test_neither_a_transposed_operand_nor_an_odd_width_narrows_the_vector():
    fusion = Fusion("f", y=(x + w).softmax())
    turned = plan(fusion, {"x": half(4096, 1024), "w": half(4096, 1024, strides=(1, 4096))}, 1)
    odd = plan(fusion, {"x": half(512, 50_257), "w": half(512, 50_257)}, 1)
    assert turned.params.vectorize_factor == odd.params.vectorize_factor == 8


def test_the_heuristics_are_told_what_a_fusion_does():
    def body(value):
        return plan(Fusion("f", y=value), {"x": half(64, 64)}, 0).problem.body

    assert body(x.var_mean()[0]).variance
    assert not body(x.sum() + (x * x).sum() + x.abs().sum()).variance
    assert (
        body(x.sum()).instructions < body(x.exp().sum()).instructions < body(x.exp().sin().sum()).instructions
    )


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("shape", [(16, 64, 14, 14), (128, 256, 56, 56)], ids=str)
def test_a_named_op_gets_the_pick_of_its_fusion(op, shape):
    name = op.removesuffix("_backward")
    size = Size(*shape, op=name, groups=32 if name == "group_norm" else None)
    workload = Workload(op, "float16", *shape, size.spec)
    assert isinstance(workload.problem(), Problem)
    assert schedule(workload.subject().problem, CARD) == schedule(workload.problem(), CARD)


@pytest.mark.parametrize("op", INTEGER_OPS)
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64"])
@pytest.mark.parametrize("dims", [0, 1])
def test_a_named_op_on_integers_is_the_problem_of_its_fusion(op, dtype, dims):
    named = Problem.of(op, (4096, 768), dtype, dims=dims)
    planned = plan(formulas.plain(op), {"x": TensorSpec((4096, 768), dtype)}, dims, device=CARD)
    assert named.operands[:2] == planned.problem.operands[:2]
    assert named.accumulator_itemsize == planned.problem.accumulator_itemsize
    assert schedule(named, CARD) == planned.params


def test_a_plan_runs_on_fake_tensors():
    with FakeTensorMode():
        data = torch.empty(6, 40, device="cuda").t()
        result = run(x.softmax(), x=data)
    assert (result.shape, result.stride(), result.device.type) == ((40, 6), (1, 40), "cuda")


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_plans_run_inside_a_full_graph(backend):
    data, seen = randn(6, 40), torch.zeros(6, 1, device=DEVICE)
    plans = [
        plan(Fusion("f", y=value * scalar("s"), seen=tensor("seen") + 1), {"x": data, "seen": seen}, 1)
        for value in (x.softmax(), x - x.mean())
    ]
    step = torch.compile(
        lambda p, t: p.run(x=t * 2, seen=seen, s=3.0)["y"] + 1, fullgraph=True, backend=backend
    )
    assert_close(step(plans[0], data), (data * 2).softmax(1) * 3 + 1)
    assert_close(step(plans[1], data), (data - data.mean(1, True)) * 6 + 1)
    assert seen.eq(2).all()
