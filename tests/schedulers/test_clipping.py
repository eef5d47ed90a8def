"""Many tensors in one launch: eagerly, and in a compiled graph."""

import math
from typing import NamedTuple

import pytest
import torch

from schedulers import functional, fuser
from schedulers.ops.list_operators import NORM_OF_EACH, SCALE_EACH
from schedulers.runtime import many_tensors
from tests.conftest import DEVICE
from tests.schedulers.fuser.support import FORCE, fast
from tests.schedulers.support import assert_close, randn


@pytest.fixture(autouse=True)
def _short_rows(monkeypatch):
    monkeypatch.setattr(many_tensors, "ROW_BYTES", 1024)
    yield
    many_tensors._listing.cache_clear()
    torch.compiler.reset()


class Parameter(NamedTuple):
    grad: torch.Tensor | None


def awkward():
    """With the tensors that they lie in, of which nothing else may change."""
    flat, matrix = randn(1400), randn(6, 10, seed=1)
    images = randn(2, 4, 3, 3, seed=2).to(memory_format=torch.channels_last)
    others = [images, randn(520, dtype=torch.float16, seed=3), randn(0, 3), randn(1, seed=4)[0].clone()]
    return [flat[4:604], flat[605:1300], matrix[:, ::2], *others], [flat, matrix, *others]


def clipped(clip, gradients, *options):
    return clip([Parameter(gradient) for gradient in (*gradients, None)], *options)


def ours(*gradients, order=2):
    return clipped(functional.clip_grad_norm_, gradients, 0.5, order)


def torchs(*gradients, order=2):
    return clipped(torch.nn.utils.clip_grad_norm_, gradients, 0.5, order, False, True)


def assert_clips(clip, order=2):
    (gradients, around), (twins, expected) = awkward(), awkward()
    total = torch.linalg.vector_norm(torch.cat([twin.double().flatten() for twin in twins]), order)
    for twin in twins:
        twin.copy_(twin.double() * 0.5 / total)
    assert_close(clip(*gradients), total, torch.float16)
    for found, right in zip(around, expected, strict=True):
        torch.testing.assert_close(found, right, rtol=2e-3, atol=1e-7)


@pytest.mark.parametrize("order", [1, 2, 2.5, math.inf])
def test_tensors_of_any_type_layout_and_alignment_are_clipped(order):
    assert_clips(lambda *all_: ours(*(g for g in all_ if g.numel() or order < math.inf), order=order), order)


@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_each_norm_sees_only_its_own_elements(order):
    flat = randn(1200, dtype=torch.float64)
    flat[299], flat[600], flat[1199] = math.nan, -math.inf, math.nan
    tensors = [*flat[:1199].split(300), flat[:0]]
    expected = [torch.linalg.vector_norm(t, order) for t in tensors[:-1]] + [flat.new_zeros(())]
    torch.testing.assert_close(
        NORM_OF_EACH(tensors, order, flat.dtype), torch.stack(expected), equal_nan=True
    )


def test_a_later_call_takes_a_short_cut_only_for_gradients_of_the_same_kind():
    for seed, step in enumerate([1, 1, 1, 2, 2]):
        gradients = [randn(300 * step, seed=seed)[::step], randn(3, 5, dtype=torch.float16, seed=seed)]
        twins = [gradient.double() for gradient in gradients]
        assert not seed or bool(many_tensors.known_kind(gradients)) == (step == 1)
        for found, right in zip([ours(*gradients), *gradients], [torchs(*twins), *twins], strict=True):
            assert_close(found, right, torch.float16)


def test_small_gradients_stay_and_bad_ones_are_named():
    small = randn(5) / 100
    assert ours(kept := small.clone()).shape == ()
    assert torch.equal(kept, small)
    assert (kept._version, ours(), ours(small[:0])) == (1, 0, 0)
    with pytest.raises(RuntimeError, match="non-finite"):
        clipped(functional.clip_grad_norm_, [small / 0], 1, 2, True)
    with pytest.raises(RuntimeError, match="a gradient is empty"):
        ours(small, small[:0], order=math.inf)
    with pytest.raises(ValueError, match="norm_type must be above 0"):
        ours(small, order=0)
    with pytest.raises(TypeError, match="dense"):
        ours(small.to_sparse())
    with pytest.raises(TypeError, match="complex64"):
        ours(small.cfloat())


def test_a_factor_of_one_writes_nothing():
    signalling = torch.full(
        (600,), 0x7F800001, dtype=torch.int32, device=DEVICE
    )  # any product changes this NaN
    for factor, stays in [(1.0, True), (0.5, False)]:
        bits = signalling.clone()
        SCALE_EACH([bits.view(torch.float32)], torch.tensor(factor, device=DEVICE))
        assert torch.equal(bits, signalling) == stays


def test_a_compiled_clip_runs_our_ops():
    graphs, gradients = [], [randn(300), randn(7, 3, seed=1), randn(40, dtype=torch.float16, seed=2)]
    twins = [gradient.double() for gradient in gradients]
    with fuser.report() as report:
        total = torch.compile(torchs, fullgraph=True, **fast(graphs))(*gradients)
    for found, right in zip([total, *gradients], [torchs(*twins), *twins], strict=True):
        assert_close(found, right, torch.float16)
    assert "aten._foreach" not in graphs[0].code
    assert [d.taken for d in report.decisions if d.op == "foreach_norm"] == [True, True]


def test_products_that_are_used_and_other_norms_stay_with_inductor():
    def function(*tensors):
        torch._foreach_mul_(tensors, torch._foreach_norm(tensors, 1)[1])
        return tensors[0] + 1, torch._foreach_norm(tensors, 0)

    graphs = []
    found = torch.compile(function, fullgraph=True, **fast(graphs))(randn(9), randn(4, seed=1))
    torch.testing.assert_close(found, function(randn(9), randn(4, seed=1)))
    assert ("norm_of_each" in graphs[0].code, "scale_each" in graphs[0].code) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize("clip", [ours, torchs])
def test_inductors_code_clips(clip):
    gradients = [randn(300), randn(7, 3, seed=1).T, randn(8, 8, seed=2)[:, ::2]]
    twins = [gradient.double() for gradient in gradients]
    total = torch.compile(clip, fullgraph=True, backend=fuser.backend, options=FORCE)(*gradients)
    for found, right in zip([total, *gradients], [torchs(*twins), *twins], strict=True):
        assert_close(found, right)


@pytest.mark.gpu
def test_two_cuda_graphs_keep_their_own_tables():
    lists, graphs, totals = [[randn(n, seed=n) for n in (5000, 7 + k)] for k in range(2)], [], []
    for gradients in lists:
        ours(*[gradient.clone() for gradient in gradients])
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=graphs[0].pool() if len(graphs) > 1 else None):
            totals.append(ours(*gradients) + ours(*[gradient * 3 for gradient in gradients]))
    many_tensors._listing.cache_clear()
    for graph, gradients, total in zip(graphs, lists, totals, strict=True):
        torch.ones(4096, device="cpu").pin_memory()
        twins = [gradient.double() for gradient in gradients]
        graph.replay()
        assert_close(total, torchs(*twins) + 1.5)
        assert_close(gradients[0], twins[0])
