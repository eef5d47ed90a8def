"""Every rewrite gives what the maths as written gives, also on inputs that break its conditions."""

from math import inf, nan

import pytest
import torch

from schedulers import Fusion, index, tensor, where
from schedulers.ir import resident, rewrites
from schedulers.ir.graph import substituted
from schedulers.ir.value import constant, reduce
from schedulers.runtime.evaluating import evaluate
from tests.conftest import DEVICE
from tests.schedulers.fusions import plan_as_written
from tests.schedulers.support import randn

WIDTH = 8
x, w, t, large, small, unsigned, wide = map(tensor, ["x", "w", "t", "large", "small", "unsigned", "wide"])
hit = index(1).eq(t)

# What a pattern is filled with.
FLOATS = {
    "plain": x,
    "centred": w - w.mean(),
    "one_hot": where(hit, 5.0, 0.0),
    "one_hot_softmax": where(hit, 5.0, 0.0).softmax() * 3,
    "stacked": where(index(1).eq(0), w.logsumexp(), w.amin()),
    "mixed": w * wide,
}
TERMS = FLOATS | {"int64": large, "int8": small, "uint8": unsigned, "count": (w > 0) * 100}
SCHEDULES = {
    "held": {"persistent": True},
    "streamed": {
        "persistent": False,
        "cached_tiles": 0,
        "tile_width": 2,
        "vectorize_factor": 1,
        "num_warps": 1,
    },
}
each_schedule = pytest.mark.parametrize("pins", SCHEDULES.values(), ids=SCHEDULES)


def troublesome():
    rows = randn(16, WIDTH) * 3
    rows[0], rows[1], rows[2], rows[3] = 2.5, -inf, inf, rows[3].round().clamp(-1, 1)
    rows[4, 0], rows[5, -1], rows[6, 3], rows[7, 2] = inf, inf, -inf, nan
    rows[8, 1], rows[8, 6], rows[9, :4] = inf, -inf, -inf
    rows[10] *= 1e30
    rows[11] *= 40
    rows[12], rows[13] = -88.0, rows[13] * 1e-20
    whole = (randn(16, WIDTH, seed=1) * 60).long()
    return {
        "x": rows,
        "w": randn(16, WIDTH, seed=2),
        "wide": randn(16, WIDTH, seed=3).double(),
        "t": torch.arange(-4, 12, device=DEVICE).view(16, 1),
        "large": whole % 4 + 2**40,
        "small": whole.to(torch.int8),
        "unsigned": whole.to(torch.uint8),
    }


def assert_as_written(outputs, tensors, dims=(1,), sets=(), **pins):
    fusion = Fusion("f", **outputs)
    inputs = {name: tensor for name, tensor in tensors.items() if name in fusion.inputs}
    planned = plan_as_written(fusion, inputs, dims, list(sets) or None, **pins)
    expected = evaluate(fusion, [dims, *sets], inputs, {}, torch.float32)
    for name, result in planned.run(**inputs).items():
        right = expected[name].to(result.dtype).expand_as(result)
        if result.is_floating_point() and result.itemsize == 1:
            result, right = result.float(), right.float()
        limits = {"rtol": 1e-4, "atol": 1e-5} if result.is_floating_point() else {}
        torch.testing.assert_close(result, right, equal_nan=True, msg=lambda s, n=name: f"{n}: {s}", **limits)
    return planned


@each_schedule
@pytest.mark.parametrize("number", range(len(rewrites.RULES)))
def test_a_rule(number, pins):
    rule, outputs = rewrites.RULES[number], {}
    given = {rewrites.b: where(w > 0, x, w), rewrites.c: constant(30.0)}
    for name, term in TERMS.items():
        patterns = {f"y_{name}": rule.pattern} | ({f"also_{name}": rule.also[0]} if rule.also else {})
        outputs |= substituted(patterns, given | {rewrites.a: term})
    planned = assert_as_written(outputs, troublesome(), **pins)
    assert planned.subject.resolved.outputs["y_plain"] is not outputs["y_plain"]


@pytest.mark.parametrize("reducer", resident.FORMS, ids=lambda reducer: reducer.name)
def test_a_form_for_rows_that_are_held(reducer):
    """A state is compared on finite rows. On the others, only what the rules make of it has a meaning."""
    outputs = {
        f"{part}_{name}": state
        for name, term in TERMS.items()
        if name != "int64"
        for part, state in zip(reducer.state, reduce(reducer, term), strict=True)
    }
    fusion, tensors = Fusion("f", **outputs), troublesome()
    tensors["x"] = tensors["x"].nan_to_num(0, -3e30, -3e30)
    inputs = {name: tensor for name, tensor in tensors.items() if name in fusion.inputs}
    held, streamed = (plan_as_written(fusion, inputs, 1, **pins).run(**inputs) for pins in SCHEDULES.values())
    torch.testing.assert_close(held, streamed, rtol=1e-4, atol=1e-5)


# Sums that shapes make cheaper: a mean, and the sum of a row that is alike in all places but one.
SUMS = {
    "mean": lambda term: term.sum() / WIDTH,
    "share": lambda term: term.sum() * (1 / WIDTH),
    "chosen": lambda term: where(hit, term.amax(), term.amin()).sum(),
    "product": lambda term: (hit * term.amax()).sum(),
    "float_target": lambda term: where(index(1).eq(t / 2), term.amax(), 1).sum(),
    "inner_sum": lambda term: (hit * (hit * term).sum()).sum(),
    "inner_peak": lambda term: (where(hit, 5.0, 0.0) - where(hit, term, -inf).amax()).sum(),
    "gathered": lambda term: term.gather(1, where(index(1).eq(-1), WIDTH, 2)).sum(),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_cheaper_sum(name):
    assert_as_written({f"y_{kind}": SUMS[name](term) for kind, term in TERMS.items()}, troublesome())


def test_second_sums_of_one_value_for_each_row():
    outputs = {}
    for name, term in TERMS.items():
        outputs |= {f"all_{name}": term.sum(axis_set=1), f"peaks_{name}": term.amax().sum(axis_set=1)}
    assert_as_written(outputs, {name: rows[11:] for name, rows in troublesome().items()}, sets=[(0, 1)])


@pytest.mark.parametrize(
    "product",
    [
        lambda gain: x * gain,
        lambda gain: gain * small * small * x,
        lambda gain: x * (small * small) * gain,
        lambda gain: (x > 0) * gain,
        lambda gain: x * x * (gain * wide),
    ],
)
def test_a_sum_that_is_shared_with_a_second_sum(product):
    data = randn(2, 4, 16)
    tensors = {"x": data, "small": (data * 60).to(torch.int8), "w": randn(1, 4, 1), "wide": data.double()}
    outputs = {"y": x - product(w).sum(), "each": product(1.0).sum(axis_set=1)}
    assert_as_written(outputs, tensors, dims=(1, 2), sets=[(0, 2)])


@pytest.mark.parametrize("name", ["x", "small", "large"])
def test_a_power_of_a_constant(name):
    data = troublesome()[name]
    exponents = [0, 1, 2, 7, 33, 0.0, 2.0, 3.0, 0.5, -0.5, 2.5, -1.0, -2.0, -33.0]
    fusion = Fusion("f", **{f"y{n}": tensor(name) ** each for n, each in enumerate(exponents)})
    results = plan_as_written(fusion, {name: data}, 1).run(**{name: data})
    for result, each in zip(results.values(), exponents, strict=True):
        torch.testing.assert_close(result, data**each, equal_nan=True, msg=lambda s, n=each: f"** {n}: {s}")
