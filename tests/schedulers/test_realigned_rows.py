"""Batch-invariant rows of an odd width are read in vectors, and keep their bits at any address."""

import pytest
import torch

from heuristics import Device, Problem, schedule
from schedulers import Fusion, plan, tensor
from tests.schedulers.support import assert_close, randn

H100 = Device.named("h100")
x, y = tensor("x"), tensor("y")
BOTH = Fusion("both", total=(x * y).sum(), spread=x.logsumexp())


def results(first, second, **pins):
    given = {"x": first, "y": second}
    given |= {name: first.new_empty(len(first), 1, dtype=torch.float32) for name in BOTH.outputs}
    planned = plan(BOTH, given, 1, batch_invariant=True, **pins)
    assert planned.params.realigned
    planned.run(**given)
    return torch.cat([given["total"], given["spread"]], 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("pins", [{}, {"grid_splits": 2, "num_warps": 1}])
def test_a_row_has_the_same_bits_at_every_distance_from_alignment(dtype, pins):
    row, weight = randn(2, 1027, dtype=dtype)
    copies = row.repeat(9, 1)
    found = results(copies, weight, **pins)
    expected = torch.stack([row.double() @ weight.double(), row.double().logsumexp(0)])
    torch.testing.assert_close(found[0].double(), expected, rtol=1e-5, atol=1e-5)
    assert torch.equal(found, found[:1].expand(9, 2))
    assert torch.equal(results(copies[3:4], weight, **pins), found[:1])
    assert torch.equal(results(copies[1:], weight.repeat(8, 1), **pins), found[1:])


def test_what_lies_beside_a_row_is_not_counted():
    row, weight = randn(2, 1025, dtype=torch.float16)
    rows = row.new_full((8, 1029), torch.nan)[:, 2:-2].copy_(row)
    assert torch.equal(results(rows, weight), results(row[None], weight).expand(8, 2))


def test_only_batch_invariance_picks_it_and_only_for_rows_that_are_read():
    rows = Problem.of("logsumexp", (512, 50_257), "bfloat16", dims=1)
    assert schedule(rows, H100, batch_invariant=True).vectorize_factor == 8
    assert not schedule(rows, H100).realigned
    assert not schedule(rows, H100, batch_invariant=True, peeled=False).realigned
    with pytest.raises(ValueError, match="one pass that only reads"):
        schedule(Problem.of("softmax", (512, 50_257), "bfloat16"), H100, peeled=True, realigned=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("pins", [{}, {"entrances": 3}, {"grid_splits": 2, "entrances": 3, "num_stages": 2}])
def test_peeled_rows_meet_their_weights_at_any_address(dtype, pins):
    rows, weight = randn(9, 301, dtype=dtype), randn(304, dtype=dtype, seed=1)[3:]
    fusion = Fusion("weighted", z=x * y - (x * y).logsumexp())
    shape = {"peeled": True, "persistent": True, "num_warps": 1, "tile_width": 128, "num_stages": 1}
    planned = plan(fusion, {"x": rows, "y": weight}, 1, **shape | pins)
    assert_close(planned.run(x=rows, y=weight)["z"], (rows.double() * weight.double()).log_softmax(1))
