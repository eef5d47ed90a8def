"""The API for fusers."""

import math
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode

from heuristics import Device
from schedulers import Fusion, TensorSpec, index, plan, scalar, tensor, where, why_not
from schedulers.ir import saving
from tests.conftest import DEVICE
from tests.schedulers.support import CARD, assert_close, randn

x, w = tensor("x"), tensor("w")
SCALED = Fusion("scaled", y=x / x.abs().amax() * w * scalar("gain"), peak=x.abs().amax())
SPECS = {"x": TensorSpec((6, 40), "float32"), "w": TensorSpec((40,), "float16")}


def test_a_plan_answers_and_runs():
    data, weight = randn(40, 6).t(), randn(40, dtype=torch.float16)
    scaled = plan(SCALED, {"x": data, "w": weight}, -1)
    results = scaled.run(x=data, w=weight, gain=3)
    peak = data.abs().amax(1, keepdim=True)
    torch.testing.assert_close(results, {"y": data / peak * weight * 3, "peak": peak})
    assert results["y"].stride() == data.stride()
    assert scaled.outputs["peak"].shape == (6, 1)
    assert "def scaled_kernel" in scaled.source
    assert scaled.explain().params == scaled.params
    assert not scaled.params.fastest_dim


def test_the_predicted_time_and_the_workspace_follow_the_problem_and_the_schedule():
    def planned(rows, card="h100", **pins):
        specs = {"x": TensorSpec((rows, 64), "float32")}
        return plan(Fusion("total", y=x.sum()), specs, 0, device=Device.named(card), row_fold=1, **pins)

    assert planned(10).predicted_us < planned(10**7).predicted_us < planned(10**7, "v100").predicted_us
    assert planned(10**7).predicted_us < planned(10**7, grid_splits=1).predicted_us
    assert [planned(10**7, grid_splits=n).workspace_bytes for n in (1, 8)] == [0, 8 * 64 * 4]


def test_specs_and_fake_and_meta_tensors_give_one_plan():
    with FakeTensorMode():
        fake = {"x": torch.empty(6, 40, device="cuda"), "w": torch.empty(40, dtype=torch.half, device="cuda")}
    meta = {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in fake.items()}
    assert len({plan(SCALED, tensors, 1, device=CARD).source for tensors in (SPECS, fake, meta)}) == 1
    assert plan(SCALED, meta | {"x": meta["x"].view(-1)[1:201].view(5, 40)}, 1).params.vectorize_factor == 1


def test_a_plan_for_more_alignment_than_an_access_needs_still_runs():
    data = randn(6, 40)
    total = plan(Fusion("total", y=x.sum()), {"x": TensorSpec((6, 40), "float32", alignment=64)}, 1)
    assert_close(total.run(x=data)["y"], data.sum(1, True))


def test_planning_needs_no_torch():
    script = (
        "import sys, schedulers as s; f = s.Fusion('f', y=s.tensor('x').softmax());"
        "assert s.plan(f, {'x': s.TensorSpec((4, 8), 'float16')}, 1).source;"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_outputs_can_be_given_retyped_and_updated_in_place():
    fusion = Fusion("update", x=x - x.mean(), seen=tensor("seen") + x.sum(), first=x.argmin(), half=x)
    data, seen, half = randn(5, 24), randn(5, 1, seed=1), torch.empty(24, 10, device=DEVICE).half().t()[::2]
    expected = {"x": data - data.mean(1, True), "seen": seen + data.sum(1, True), "half": data.half()}
    expected["first"] = data.argmin(1, True)
    tensors = {"x": data, "seen": seen, "half": half}
    results = plan(fusion, tensors, 1, grid_splits=2, tile_width=8).run(**tensors)
    torch.testing.assert_close(results, expected)
    assert all(results[name] is tensor for name, tensor in tensors.items())


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 2e-5), (torch.float64, 1e-13)], ids=str)
def test_a_sigmoid_keeps_its_digits_far_into_both_tails(dtype, rtol):
    z = torch.linspace(-100, 100, 801, dtype=dtype, device=DEVICE).view(1, -1)
    gate = plan(Fusion("gate", y=tensor("z").sigmoid()), {"z": z}, 1).run(z=z)["y"]
    torch.testing.assert_close(gate.double(), z.double().sigmoid(), rtol=rtol, atol=torch.finfo(dtype).tiny)


def test_each_pointwise_op_is_torchs():
    a, b = tensor("a"), tensor("b")
    numbers = torch.tensor([-math.inf, -2.5, -0.0, 0.0, 0.5, 1.0, 30.0, math.inf, math.nan], device=DEVICE)
    left, right = (grid.contiguous() for grid in torch.meshgrid(numbers, numbers, indexing="ij"))
    unary = ["abs", "exp", "log", "sqrt", "rsqrt", "erf", "sigmoid", "__neg__"]
    binary = [
        "maximum",
        "minimum",
        "eq",
        *(f"__{n}__" for n in ["add", "sub", "mul", "truediv", "lt", "le", "gt", "ge"]),
    ]

    def results(a, b, where):
        found = [getattr(a, op)() for op in unary] + [getattr(a, op)(b) for op in binary]
        return [*found, 2 - a, 2 / a, 1 / -a, 2 * a + 1, where(a < b, a, 7)]

    fusion = Fusion("all", **{f"y{n}": value for n, value in enumerate(results(a, b, where))})
    own = plan(fusion, {"a": left, "b": right}, 1).run(a=left, b=right)
    for result, expected in zip(own.values(), results(left, right, torch.where), strict=True):
        torch.testing.assert_close(result, expected, equal_nan=True, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("fusion", "options", "cause"),
    [
        (Fusion("f", y=x - x.sum(axis_set=1)), {"second_dims": 0}, "can only be an output"),
        (Fusion("f", y=x.sum(axis_set=1) + x.sum()), {"second_dims": 0}, "can only be an output"),
        (
            Fusion("f", y=x.sum(axis_set=1) + x.sum(axis_set=2)),
            {"second_dims": [(0,), (1,)]},
            "different sets",
        ),
        (Fusion("f", y=x.sum(axis_set=2)), {"second_dims": 0}, "a list of 2 tuples"),
        (Fusion("f", y=x.gather(1, x.amax())), {}, "must be an integer"),
        (Fusion("f", y=x // 2), {}, "floordiv takes integers"),
        (Fusion("f", y=x.sum().gather(0, 1)), {}, "a reduction's results"),
        (Fusion("f", x=x.roll(1, 1)), {}, "cannot be updated in place"),
        (Fusion("f", y=x + index(2)), {}, "names axis 2"),
        (Fusion("f", y=x.to("float8_e5m2")), {"device": Device.named("a100")}, "compute capability 8.9"),
        (Fusion("f", y=x.sum(axis_set=1)), {}, "give both or neither"),
        (Fusion("f", y=x.sum()), {"dims": ()}, "at least one axis"),
        (Fusion("f", y=x.sum()), {"dims": 2}, "not all axes"),
        (Fusion("f", y=x + w), {}, "reads w, which tensors lacks"),
        (Fusion("f", y=scalar("s")), {}, "reads no tensor"),
        (Fusion("f", y=x + w), {"w": TensorSpec((39,), "float32")}, "does not broadcast"),
        (Fusion("f", y=x + w), {"w": TensorSpec((40,), "complex64")}, "w has type 'complex64'"),
        (Fusion("f", y=x + w), {"w": TensorSpec((0,), "float32")}, "no elements"),
        (Fusion("f", y=x), {"w": TensorSpec((40,), "float32")}, "no tensor named 'w'"),
        (Fusion("f", y=x * scalar("w")), {"w": TensorSpec((40,), "float32")}, "it is a scalar"),
        (Fusion("f", y=x.sum()), {"y": TensorSpec((6,), "float32")}, r"has shape \(6, 1\)"),
        (Fusion("f", y=x), {"y": TensorSpec((6, 40), "float32", (0, 1))}, "share memory"),
        (Fusion("f", y=x), {"y": TensorSpec((6, 40), "float32", (20, 1))}, "share memory"),
        (Fusion("f", y=x.argmax()), {"y": TensorSpec((6, 1), "float32")}, "an index is int64"),
        (
            Fusion("f", y=x * w, w=x.sum()),
            {"w": TensorSpec((6, 1), "float32")},
            "updated in place by one block",
        ),
        (Fusion("f", y=x.sum()), {"cached_tiles": 2}, "rule: persistence"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_why_not_names_the_cause(fusion, options, cause):
    tensors = {"x": SPECS["x"]} | {name: v for name, v in options.items() if isinstance(v, TensorSpec)}
    options = {"dims": 1} | {name: value for name, value in options.items() if name not in tensors}
    with pytest.raises(ValueError, match=cause) as refusal:
        plan(fusion, tensors, **options)
    assert why_not(fusion, tensors, **options) == str(refusal.value)
    assert why_not(SCALED, SPECS, 1) is None


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"x": randn(7, 40)}, ValueError, "x has shape"),
        ({"x": randn(40, 6).t()}, ValueError, "x has strides"),
        ({"x": randn(6, 40).double()}, ValueError, "x has dtype float64"),
        ({"x": randn(241)[1:].view(6, 40)}, ValueError, "aligned to 4 bytes"),
        ({"x": randn(6, 40).to("meta")}, ValueError, "no memory"),
        ({"x": randn(6, 40)._neg_view()}, ValueError, "negated"),
        ({"x": (both := randn(6, 40)), "y": both}, ValueError, "shares memory with x"),
        ({"gain": randn(1)}, TypeError, "must be a number"),
        ({"w": None}, TypeError, "needs w"),
        ({"bias": 1.0}, TypeError, "no tensor or scalar named 'bias'"),
    ],
)
def test_a_run_refuses_tensors_that_the_plan_is_not_for(change, error, cause):
    arguments = {"x": randn(6, 40), "w": randn(40).half(), "gain": 1.0} | change
    with pytest.raises(error, match=cause):
        plan(SCALED, SPECS, 1, device=CARD).run(**{name: v for name, v in arguments.items() if v is not None})


@pytest.mark.parametrize(
    ("build", "error", "cause"),
    [
        (lambda: tensor("x y"), ValueError, "ASCII letters"),
        (lambda: scalar("_share"), ValueError, "library's own"),
        (lambda: Fusion("f"), ValueError, "no outputs"),
        (lambda: Fusion("f", y=1.0), TypeError, "must be a Value"),
        (lambda: Fusion("f", y=x + scalar("x")), ValueError, "both a scalar and a tensor"),
        (lambda: where(x == w, 1, 0), TypeError, r"a\.eq\(b\)"),
        (lambda: max(x, w), TypeError, "where"),
        (lambda: x * randn(2), TypeError, "not Tensor"),
        (lambda: x.sum(axis_set=-1), ValueError, "counted from 0"),
        (lambda: x.to("complex64"), ValueError, "cannot cast"),
        (lambda: x.roll(0.5, 1), TypeError, "shift must be a whole number"),
    ],
)
def test_a_mistake_in_building_names_its_cause(build, error, cause):
    with pytest.raises(error, match=cause):
        build()


def test_names_that_the_generated_source_uses_itself_do_no_harm():
    mask, tl, columns = tensor("mask"), tensor("tl"), scalar("columns")
    fusion = Fusion("loop", name=mask * tl * columns, tile=mask.sum(), self=tl.sum(axis_set=1))
    tensors = {"mask": randn(4, 8), "tl": randn(4, 8, seed=1)}
    results = plan(fusion, tensors, 1, second_dims=0).run(**tensors, columns=2)
    assert_close(results["name"], tensors["mask"] * tensors["tl"] * 2)
    assert_close(results["self"], tensors["tl"].sum(0, True))


@pytest.mark.parametrize(
    "values",
    [
        [["input", [], "x'); print('"]],
        [["sin", [], None]],
        [["cosh", [], None]],
        [["input", [], "_index_0);print("]],
        [["add", [3, 4], None]],
        7,
    ],
    ids=str,
)
def test_a_damaged_saved_fusion_is_refused(values):
    with pytest.raises(ValueError, match=r"no saved fusion|ASCII letters|invalid literal"):
        saving.from_data({"name": "f", "values": values, "outputs": [["y", 0]]})
