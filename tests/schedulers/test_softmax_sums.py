"""Sums that involve softmaxes take one pass, and give what they give as written."""

from math import inf, nan

import pytest
import torch

from schedulers import Fusion, index, tensor, where
from schedulers.runtime.evaluating import evaluate
from tests.schedulers.fusions import plan_as_written
from tests.schedulers.support import randn

WIDTH, LEAST = 24, torch.finfo(torch.float32).min
x, t, y, heat = map(tensor, ["x", "t", "y", "heat"])
logs, p, teachers_logs, q = x.log_softmax(), x.softmax(), t.log_softmax(), t.softmax()
cooled = (x - x.amax()) / 0.7
cooled = cooled - cooled.exp().sum().log()
sign = where(heat >= 0, 1, -1)
heated = (x * sign - (x * sign).amax()) / (sign * heat)
heated = heated - heated.exp().sum().log()

ONE_PASS = {
    "entropy": (p * logs).sum(),
    "by_logsumexp": (x - x.logsumexp()).exp().sum(),
    "finite_origin": (x - where(x.amax().abs().eq(inf), 0, x.amax()) - 1).exp().sum().log(),
    "expected_logit": (p * x).sum(),
    "divergence": (teachers_logs.exp() * (teachers_logs - logs)).sum(),
    "soft_labels": (y * logs).sum(),
    "smoothed": ((y * 0.9 + 0.1) * logs).sum() + logs.sum(),
    "one_hot": (where(index(1).eq(3), 1, 0) * logs).sum(),
    "mixed_labels": ((q * 0.3 + y * 0.7) * logs).sum(),
    "temperature": (cooled.exp() * cooled).sum(),
    "temperature_of_each_row": (heated.exp() * heated).sum(),
    "masked": where(x.abs().eq(inf), 0, q * logs).sum(),
    "masked_first": (where(y > 0.5, p, 0) * logs).sum(),
    "masked_rows": where(heat > 0, p * logs, 0).sum(),
    "xlogy": (where(q.isnan(), nan, where(q.eq(0), 0, q * q.log())) - q * logs).sum(),
    "positive": where(p > 0, p * logs, 0).sum(),
    "entr": where(p.isnan(), p, where(p > 0, -p * p.log(), where(p.eq(0), 0, -inf))).sum(),
    "collisions": (p * p).sum(),
    "clamped": (logs.maximum(LEAST) * p).sum(),
}
AS_WRITTEN = {
    "variance": (p * (x - (p * x).sum()) ** 2).sum(),
    "with_epsilon": (p * (p + 1e-8).log()).sum(),
    "shared_mask": where(q > 0, q * (teachers_logs - logs), 0).sum(),
    "rounded": (p.to("bfloat16") * y).sum(),
    "negative_scale": ((x - x.amax()) * -0.01).exp().sum(),
    "inverse": (y / p).sum(),
    "no_softmax": ((x - x.mean()) * y).sum(),
}
STREAMED = {"persistent": False, "cached_tiles": 0, "num_warps": 1}
SCHEDULES = {
    "held": {"persistent": True},
    "elements": STREAMED | {"tile_width": 2, "vectorize_factor": 1},
    "vectors": STREAMED | {"tile_width": 8, "vectorize_factor": 4},
    "split": STREAMED | {"tile_width": 4, "vectorize_factor": 2, "grid_splits": 2},
}


def troublesome():
    a, b = randn(20, WIDTH) * 3, randn(20, WIDTH, seed=1) * 3
    a[0], a[1], a[2, 5], a[3, 7], a[4, :9] = 2.5, -inf, inf, nan, -inf
    b[5], b[6, 9], b[7, 0], b[8, :9] = -inf, inf, nan, -inf
    a[9, :9], b[9, :9], a[10, :16], b[10, :16] = -inf, -inf, LEAST / 2, LEAST / 2
    a[11, :8], b[11, :16] = LEAST / 2, LEAST / 2
    a[12], a[13], b[13], a[14, -1] = a[12].sort().values * 2, a[13] + 1e4, b[13] - 1e4, -inf
    labels = randn(20, WIDTH, seed=2).sigmoid()
    labels[10:12, :16] = 0
    return {"x": a, "t": b, "y": labels, "heat": randn(20, 1, seed=3).sign() * 0.8}


def stages_of(outputs, tensors, dims=1, **pins):
    """Checks the results against float64, wherever fp32 as written would not overflow."""
    fusion = Fusion("f", **outputs)
    inputs = {name: tensors[name] for name in fusion.inputs if name in tensors}
    planned = plan_as_written(fusion, inputs, dims, **pins)
    exact, plain = (
        evaluate(fusion, [(dims,)], inputs, {}, dtype) for dtype in (torch.float64, torch.float32)
    )
    for name, result in planned.run(**inputs).items():
        right = exact[name].float().where(plain[name].isfinite() | ~exact[name].isfinite(), result)
        # 0 times an infinity is NaN, and which weights are 0 depends on the order of the elements.
        if name != "finite_origin":
            result = result.where(right.isfinite() | result.isfinite(), right)
        torch.testing.assert_close(
            result, right, rtol=2e-5, atol=2e-5, equal_nan=True, msg=lambda s, n=name: f"{n}: {s}"
        )
    return len(planned.problem.accumulators)


@pytest.mark.parametrize("name", ONE_PASS)
def test_each_takes_one_pass(name):
    tensors = troublesome()
    if name in ("by_logsumexp", "temperature_of_each_row"):  # as written, these round at the logits' size
        tensors["x"][13] -= 1e4
    assert stages_of({name: ONE_PASS[name]}, tensors, **SCHEDULES["vectors"]) == 1


@pytest.mark.parametrize("pins", SCHEDULES.values(), ids=SCHEDULES)
def test_a_mix_under_each_schedule(pins):
    outputs = {name: ONE_PASS[name] for name in ("divergence", "smoothed", "masked", "entr")}
    assert stages_of(outputs | {"lse": x.logsumexp(), "p": p, "top": y.amax()}, troublesome(), **pins) == 1


def test_along_columns():
    tensors = {name: rows.t().contiguous() for name, rows in troublesome().items()}
    assert stages_of({name: ONE_PASS[name] for name in ("entropy", "divergence")}, tensors, dims=0) == 1


def test_rows_of_an_odd_length():
    tensors = {"x": randn(3, 301).bfloat16(), "t": randn(3, 301, seed=1).bfloat16()}
    outputs = {name: ONE_PASS[name].to("float32") for name in ("entropy", "divergence")}
    assert stages_of(outputs, tensors, peeled=True, **STREAMED) == 1


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_what_would_change_keeps_its_passes(name):
    fusion = Fusion("f", total=AS_WRITTEN[name])
    inputs = {name: rows for name, rows in troublesome().items() if name in fusion.inputs}
    assert len(plan_as_written(fusion, inputs, 1).problem.accumulators) > 1
