"""Top-k, maxima over a second set of axes, and the bits of floats."""

from math import inf, nan

import pytest
import torch

import schedulers
from schedulers import Fusion, tensor
from schedulers.ir import saving
from schedulers.runtime.evaluating import evaluate
from tests.conftest import DEVICE
from tests.schedulers.support import randn

x = tensor("x")
STREAMED = {"persistent": False, "cached_tiles": 0, "num_warps": 1, "tile_width": 4, "vectorize_factor": 2}


def chosen(k):
    values, places = x.topk(k)
    named = {f"value{n}": each for n, each in enumerate(values)}
    fusion = Fusion("top", **named, **{f"place{n}": each for n, each in enumerate(places)})
    return saving.from_data(saving.to_data(fusion))


@pytest.mark.parametrize(
    ("k", "pins"), [(1, {}), (3, STREAMED), (5, STREAMED | {"grid_splits": 2}), (6, {}), (8, {}), (16, {})]
)
def test_the_first_of_equal_elements_wins_and_nan_is_the_largest(k, pins):
    rows = randn(12, 22)
    rows[0], rows[1], rows[2], rows[3, 2:] = 1.5, -inf, rows[2].round() + 0.5, -inf
    rows[4, 3], rows[4, 9], rows[4, 20], rows[5], rows[6] = nan, inf, -nan, nan, -rows[6].abs()
    values, places = rows.cpu().sort(dim=1, descending=True, stable=True)
    ours = schedulers.plan(chosen(k), {"x": rows}, dims=1, **pins).run(x=rows)
    for results in (ours, evaluate(chosen(k), [(1,)], {"x": rows}, {}, torch.float32)):
        found = torch.cat([results[f"value{n}"] for n in range(k)], 1).cpu()
        torch.testing.assert_close(found, values[:, :k], rtol=0, atol=0, equal_nan=True)
        assert torch.equal(torch.cat([results[f"place{n}"] for n in range(k)], 1).cpu(), places[:, :k])


def test_what_top_k_cannot_take_gets_an_error():
    with pytest.raises(ValueError, match="k from 1 to 16"):
        x.topk(17)
    assert "floats of up to 32 bits" in schedulers.why_not(chosen(2), {"x": randn(2, 8).double()}, dims=1)
    assert "has only 3" in schedulers.why_not(chosen(4), {"x": randn(2, 3)}, dims=1)


@pytest.mark.parametrize(
    ("dims", "second", "pins"), [(1, 0, {}), (1, 0, STREAMED), (0, 1, {}), (1, (0, 1), {})]
)
def test_a_second_maximum(dims, second, pins):
    rows = -randn(37, 24).abs()
    rows[3, 5], rows[:, 7] = nan if second != (0, 1) else -inf, -inf
    fusion = Fusion("f", y=x - x.amax(), most=x.amax(axis_set=1) * 2, least=x.amin(axis_set=1))
    results = schedulers.plan(fusion, {"x": rows}, dims=dims, second_dims=second, **pins).run(x=rows)
    right = {"most": rows.amax(second, True) * 2, "least": rows.amin(second, True)}
    torch.testing.assert_close(results, right | {"y": rows - rows.amax(dims, True)}, equal_nan=True)


def test_bits_and_shifts():
    floats, places = randn(4, 12) * 100, torch.arange(-2, 46, device=DEVICE, dtype=torch.int32).view(4, 12)
    tensors, n = {"x": floats, "n": places}, tensor("n")
    outputs = {
        "power": ((x.view("int32") >> 23) << 23).view("float32"),
        "short": (x * 3).to("bfloat16").view("int16"),
        "left": x.view("int32") << n,
        "right": x.view("int32") >> n,
        "tiny": (n - 140).exp2(),
        "exponent": (n.abs() + 1).exp2().log2(),
    }
    bits = floats.view(torch.int32)
    right = {
        "power": ((bits >> 23) << 23).view(torch.float32),
        "short": (floats * 3).bfloat16().view(torch.int16),
        "left": bits << places,
        "right": bits >> places,
        "tiny": (places - 140).double().exp2().float(),
        "exponent": places.abs() + 1.0,
    }
    fusion = saving.from_data(saving.to_data(Fusion("f", **outputs)))
    torch.testing.assert_close(schedulers.plan(fusion, tensors).run(**tensors), right, rtol=1e-6, atol=0)
    assert "cannot be viewed as int16" in schedulers.why_not(
        Fusion("f", y=(x * 2).view("int16")), {"x": floats}
    )


@pytest.mark.parametrize("pins", [{}, {"vectorize_factor": 1}], ids=["vectors", "elements"])
def test_tanh_is_accurate_near_zero_and_far_from_it(pins):
    near, far = torch.linspace(-0.54, 0.54, 4096), torch.linspace(-12, 12, 4096)
    rows = torch.stack([near, far, near * 1e-20, near * 1.2]).to(DEVICE)
    rows[3, :4] = torch.tensor([nan, inf, -inf, -0.0])
    found = schedulers.plan(Fusion("f", y=x.tanh()), {"x": rows}, dims=1, **pins).run(x=rows)["y"]
    torch.testing.assert_close(found, rows.double().tanh().float(), rtol=4e-7, atol=0, equal_nan=True)
    assert found[3, 3].signbit()
