"""An output that shares memory with another tensor: an error for a plan, and the right result for an op."""

from itertools import product
from random import Random

import pytest
import torch

from schedulers import Fusion, functional, plan, tensor
from tests.conftest import DEVICE
from tests.schedulers.support import assert_close, randn

CENTRED = Fusion("centred", y=tensor("x") - tensor("x").mean())
OVERLAPPING = {
    "shifted rows": lambda base: (base[:63, ::2], base[1:, ::2]),
    "shifted back": lambda base: (base[1:, ::2], base[:63, ::2]),
    "the same elements": lambda base: (base[:, ::2], base[:, ::2]),
    "one dense": lambda base: (base[:32], base[::2]),
    "one column in common": lambda base: (base[:, :8], base[:, 7:15]),
    "half of each element": lambda base: (base[:, ::2], base.view(torch.float16)[:, 1::4]),
}
INTERLEAVED = {
    "columns": lambda base: (base[:, ::2], base[:, 1::2]),
    "rows": lambda base: (base[1::2], base[::2]),
    "halves of rows": lambda base: (base[:, :8], base[:, 8:]),
    "two types": lambda base: (base[:, ::2], base.view(torch.float16)[:, 2::4]),
}


@pytest.mark.parametrize("device", [DEVICE, "meta"])
@pytest.mark.parametrize("views", OVERLAPPING)
def test_a_run_refuses_an_output_that_overlaps_its_input(views, device):
    x, y = OVERLAPPING[views](randn(64, 16).to(device))
    with pytest.raises(ValueError, match="the output y shares memory with x"):
        plan(CENTRED, {"x": x, "y": y}, 1).run(x=x, y=y)


def test_a_run_refuses_outputs_that_overlap_each_other():
    x, base = randn(8, 8), randn(9, 16)
    tensors = {"x": x, "a": base[:8, ::2], "b": base[1:, ::2]}
    with pytest.raises(ValueError, match="shares memory"):
        plan(Fusion("two", a=tensor("x") * 2, b=tensor("x") * 3), tensors).run(**tensors)


@pytest.mark.parametrize("views", INTERLEAVED)
def test_a_run_takes_tensors_that_only_interleave(views):
    x, y = INTERLEAVED[views](randn(64, 16))
    before = x.clone()
    plan(CENTRED, {"x": x, "y": y}, 1).run(x=x, y=y)
    assert_close(y, before - before.mean(1, True))
    assert torch.equal(x, before)


def test_the_answer_is_exact_for_any_strides():
    def places(view):
        spots = product(*map(range, view.shape))
        return {view.storage_offset() + i * view.stride(0) + j * view.stride(1) for i, j in spots}

    random, base, refused = Random(0), torch.empty(400, device="meta"), []
    for _ in range(150):
        step = random.randint(1, 5)
        y = base.as_strided((3, 4), (4 * step + random.randint(0, 9), step), random.randint(0, 30))
        x = base.as_strided((3, 4), (random.randint(1, 30), random.randint(1, 9)), random.randint(0, 30))
        refused.append(not places(x).isdisjoint(places(y)))
        centred = plan(CENTRED, {"x": x, "y": y}, 1)
        if refused[-1]:
            with pytest.raises(ValueError, match="shares memory"):
                centred.run(x=x, y=y)
        else:
            assert centred.run(x=x, y=y)["y"] is y
    assert 20 < sum(refused) < 130


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("sliced", ["inside", "outside"])
def test_a_compiled_run_tells_overlapping_from_interleaved(sliced):
    def run(views, base):
        x, y = views(base)
        centred = plan(CENTRED, {"x": x, "y": y}, 1)
        if sliced == "outside":
            return compiled(lambda x, y: centred.run(x=x, y=y))(x, y)
        return compiled(lambda base: centred.run(x=views(base)[0], y=views(base)[1]))(base)

    with pytest.raises(RuntimeError, match="the output y shares memory with x"):
        run(OVERLAPPING["shifted rows"], randn(64, 16))
    run(INTERLEAVED["columns"], base := randn(64, 16))
    assert_close(base[:, 1::2], base[:, ::2] - base[:, ::2].mean(1, True))


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_an_ops_out_may_overlap_its_input(wrap):
    def run(base):
        functional.softmax(base[:63, ::2], 1, out=base[1:, ::2])
        functional.sum(base[:16], 0, out=base[:16, 3])

    base, expected = randn(64, 16), randn(64, 16)
    expected[1:, ::2] = expected[:63, ::2].softmax(1)
    expected[:16, 3] = expected[:16].sum(0)
    wrap(run)(base)
    assert_close(base, expected)
