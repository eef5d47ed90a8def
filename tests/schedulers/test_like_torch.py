"""A fusion gives what a torch user expects of its spelling, or an error that says what to write."""

import json
from math import inf, nan

import pytest
import torch

from schedulers import Fusion, TensorSpec, plan, scalar, tensor, where
from schedulers.planning.subject import Subject
from tests.conftest import DEVICE, HAS_GPU
from tests.schedulers.support import assert_close, randn
from tests.schedulers.test_typed import on_device, run

x, w, t, k = map(tensor, "xwtk")


@pytest.mark.parametrize(
    ("build", "shapes", "cause"),
    [
        (lambda: x.sum(0), {}, r"takes no axis.*write sum\(\)"),
        (lambda: x * w.roll(1, 0), {"w": (3,)}, "Count from the end"),
        (lambda: x * w.roll(1, -2), {"w": (3,)}, "its axes are -1 to -1"),
        (lambda: x * w.exp().gather(0, 1), {"w": (3,)}, "Count from the end"),
        (lambda: x * w.roll(1, 1), {"x": (3, 3, 3), "w": (3, 3)}, "its axes are -2 to -1"),
        (lambda: x.gather(1, t), {"t": (3,)}, r"has the shape \(N, 1\)"),
        (lambda: x.log_softmax().gather(-1, t + 1), {"t": (3,)}, "fewer axes"),
        (lambda: x.logsumexp().sum(), {}, r"sum\(axis_set=1\)"),
        (lambda: x.logsumexp().sum(), {"x": (3, 1)}, "does not vary"),
        (lambda: x.logsumexp().mean(), {}, "does not vary"),
        (lambda: x.amax().amax(), {}, "does not vary"),
        (lambda: x.log_softmax().gather(1, t).sum(), {"t": (3, 1)}, "does not vary"),
        (lambda: x * w.softmax(), {"w": (3, 1)}, "expand the tensor"),
        (lambda: ((x > 0) + (x > 1)).sum(), {}, r"write a \| b"),
        (lambda: t.softmax(), {"t": (3, 3)}, "a softmax takes floats"),
    ],
)
def test_a_spelling_that_torch_reads_otherwise_is_refused(build, shapes, cause):
    def planned():
        fusion = Fusion("f", y=build())
        given = {n: shape for n, shape in ({"x": (3, 3)} | shapes).items() if n in fusion.inputs}
        return plan(
            fusion, {n: TensorSpec(s, "int64" if n == "t" else "float32") for n, s in given.items()}, -1
        )

    with pytest.raises(ValueError, match=cause):
        planned()


def test_no_sum_counts_a_value_once_for_each_copy_of_it():
    tensors = {"x": randn(3, 4), "w": randn(4)}
    for value, dims, sets in [
        (x * w.sum(), (0, 1), None),
        ((w * x.amax()).amax().sum(axis_set=1), 1, (0, 1)),
    ]:
        with pytest.raises(ValueError, match="does not vary along"):
            run(value, dims, {"second_dims": sets}, **tensors)
    assert_close(
        run(x * w.mean() + w.amax(), (0, 1), **tensors),
        tensors["x"] * tensors["w"].mean() + tensors["w"].max(),
    )


def test_the_spellings_that_the_errors_name():
    data, vector, places = randn(3, 3), randn(3, seed=1), on_device([2, 0, 1])
    assert_close(run(x * w.roll(1, -1), x=data, w=vector), data * vector.roll(1, 0))
    assert_close(run(x.gather(1, t), x=data, t=places[:, None]), data.gather(1, places[:, None]))
    total = run(x.logsumexp().sum(axis_set=1), options={"second_dims": 0}, x=data)
    assert_close(total, data.logsumexp(1, True).sum(0, True))
    assert_close(run(x * w.sum(), x=data, w=vector[:, None].expand(3, 3)), data * vector[:, None] * 3)


def test_counts_are_exact():
    ones = torch.ones(1, 1001, dtype=torch.bfloat16, device=DEVICE)
    for value in (x > 0, where(x > 0, 1, 0), (x > 0) * (x < 2), (x > 0) * 1):
        count = run(value.sum(), x=ones)
        assert (count.dtype, count.item()) == (torch.int64, 1001)


@pytest.mark.parametrize("persistent", [True, False])
def test_a_written_out_softmax_of_integers_subtracts_exactly(persistent):
    raised, data = (k - k.amax()).exp(), on_device([[2**40, 2**40 + 1]])
    assert_close(
        run(raised / raised.sum(), options={"persistent": persistent}, k=data),
        (data - 2**40).float().softmax(1),
    )


def test_powers_of_integers_are_exact():
    data = on_device([[11, 3, -1, 0, 15]])
    assert torch.equal(run(k**k + 2**k + k**35, k=data), data**data + 2**data + data**35)


@pytest.mark.skipif(HAS_GPU, reason="a device-side assert ends the CUDA context")
@pytest.mark.parametrize("value", [7 // k, 7 % k, k // 0, k // k.amin()])
def test_an_integer_division_by_zero_is_reported(value):
    with pytest.raises(ZeroDivisionError, match="integer division by zero"):
        run(value, k=on_device([[3, 0, 1]]))


def test_lanes_that_hold_no_element_divide_by_nothing():
    data = on_device([[3, 2, 1]] * 3)
    assert torch.equal(run(7 // k + 7 % k.amax(), k=data), 7 // data + 1)


@pytest.mark.parametrize(
    "pins", [{"persistent": True}, {"persistent": False, "grid_splits": 2, "tile_width": 4}], ids=str
)
def test_fp32_maths_stays_fp32_beside_fp64(pins):
    tenths, wide = torch.full((2, 16), 0.1, device=DEVICE), randn(2, 16).double()
    fusion = Fusion(
        "f",
        over=(x > 0.1).to("float64").mean(),
        peak=x.amax().eq(scalar("s")),
        lost=((x + 1e8) - 1e8) * w.softmax(),
        spread=(x + 1e8).var_mean()[1] - 1e8 + w.var_mean()[0] * 0.1,
    )
    tensors = {"x": tenths, "w": wide, "spread": wide.new_empty(2, 1)}
    results = plan(fusion, tensors, 1, **pins).run(**tensors, s=0.1)
    assert [results[name].unique().tolist() for name in ("over", "peak", "lost")] == [[0], [True], [0]]
    torch.testing.assert_close(
        results["spread"], wide.var(1, correction=0, keepdim=True) * 0.1, rtol=1e-13, atol=0
    )


def test_an_output_that_is_given_as_fp64_has_all_its_digits():
    data = on_device([[1e8, 1, -1e8, 1]])
    assert run(x.sum() * 0.1, x=data, y=data.new_empty(1, 1).double()).item() == 0.2


def test_a_saved_plan_keeps_todays_types():
    fusion = Fusion("f", count=(x > 0.1).sum(), y=(x + 1) * w)
    subject = plan(fusion, {"x": randn(2, 4), "w": randn(4).double()}, 1).subject
    assert Subject.from_data(json.loads(json.dumps(subject.to_data()))).fusion.outputs == fusion.outputs


def test_a_cast_to_float8_need_not_saturate():
    data = on_device([[464, 465, 61439.996, 61440, -1e5, inf, nan]])
    fusion = Fusion("f", **{name: x.to(f"float8_{name}", saturate=False) for name in ("e5m2", "e4m3fn")})
    results = {name: y.float() for name, y in plan(fusion, {"x": data}).run(x=data).items()}
    expected = {"e5m2": [[448, 448, 57344, inf, -inf, inf, nan]], "e4m3fn": [[448, *[nan] * 6]]}
    torch.testing.assert_close(results, {name: on_device(y) for name, y in expected.items()}, equal_nan=True)


@pytest.mark.parametrize("persistent", [True, False])
def test_a_variance_that_overflows_is_infinite(persistent):
    fusion, data = Fusion("f", y=x - x.var_mean()[1], var=x.var_mean()[0]), randn(8, 37) * 1e32
    assert plan(fusion, {"x": data}, 1, persistent=persistent).run(x=data)["var"].eq(inf).all()
