"""Where the generator spares instructions, results stay torch's. On a GPU these run its assembly."""

from math import inf, nan

import pytest
import torch

from schedulers import Fusion, index, plan, tensor, where
from schedulers.ir.value import Value
from tests.conftest import DEVICE
from tests.schedulers.support import randn

x, w, target = tensor("x"), tensor("w"), tensor("target")
TYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


def run(outputs, inputs, uses, dims=1, **pins):
    planned = plan(Fusion("f", **outputs), inputs, dims, **pins)
    assert uses in planned.source
    return planned.run(**inputs)


def test_each_row_stores_its_own_results_of_any_type():
    data = (randn(37, 16) * 40).round()
    outputs = {f"as_{name}": x.amax().to(name) for name in TYPES}
    given = {f"as_{n}": torch.zeros(40, 1, dtype=getattr(torch, n), device=DEVICE) for n in TYPES}
    run(outputs, {"x": data} | {name: room[:37] for name, room in given.items()}, "store_from_holders")
    for room in given.values():
        assert torch.equal(room[:37], data.amax(1, keepdim=True).to(room.dtype))
        assert not room[37:].any()


def test_bytes_are_compared_where_they_lie():
    first, second = ((randn(9, 256, seed=seed) * 2).to(torch.int8) * 43 for seed in (1, 2))
    results = run({"same": x.eq(w).to("int8")}, {"x": first, "w": second}, "same_bytes", vectorize_factor=8)
    assert torch.equal(results["same"].bool(), first == second)


@pytest.mark.parametrize("dims", [0, 1])
def test_a_division_by_a_row_value_has_the_whole_range(dims):
    numbers = torch.tensor(
        [0, -0.0, 1e-44, 3e-39, 1e-20, 0.3, -7, 1e20, 1e38, -3e38, inf, nan], device=DEVICE
    )
    data, divisors = numbers.repeat(12, 1).movedim(1, dims).contiguous(), numbers.unsqueeze(dims)
    result = run({"y": x / w, "top": x.amax()}, {"x": data, "w": divisors}, "divided(", dims)["y"]
    torch.testing.assert_close(result, data / divisors, rtol=3e-7, atol=3e-45, equal_nan=True)


def test_the_normal_distribution_is_off_by_a_few_roundings_of_one():
    far = torch.tensor([14, 50, 1e4, 1e20, inf])
    data = torch.cat([torch.linspace(-9, 9, 4085), far, -far, torch.tensor([nan])]).view(4, -1).to(DEVICE)
    result = run({"y": Value("normal_cdf", (x,))}, {"x": data}, "normal_cdf")["y"]
    torch.testing.assert_close(
        result.double(), torch.special.ndtr(data.double()), rtol=0, atol=1.5e-7, equal_nan=True
    )
    assert not result[data < -14].any()


@pytest.mark.parametrize("length", [2048, 2051])
def test_a_target_is_found_in_whichever_block_has_it(length):
    """At the odd length, only a row's first block takes its two ends."""
    targets = torch.tensor([0, 1, 7, 1030, length - 1, length, -1, 2**32 + 5], device=DEVICE)[:, None]
    scales = torch.tensor([2, -3, 0.5, inf, 4, 5, nan, 6], device=DEVICE)[:, None]
    data = randn(8, length)
    outputs = {"y": where(index(1).eq(target), -1.0, 0.0) * w + x}
    pins = {"grid_splits": 3, "num_warps": 4, "vectorize_factor": 4, "peeled": bool(length % 2)}
    uses = "if split == 0:" if length % 2 else "% 4)"
    result = run(outputs, {"x": data, "w": scales, "target": targets}, uses, **pins)["y"]
    expected = torch.where(torch.arange(length, device=DEVICE) == targets, -1.0, 0.0) * scales + data
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
