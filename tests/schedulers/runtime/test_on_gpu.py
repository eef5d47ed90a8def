"""Launches from other threads and through Triton's launcher, and max-autotune with its real timer."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import triton

from schedulers.fuser.autotuning import contest, verdicts
from schedulers.fuser.lower.last_resort import ByInductor
from tests.schedulers import support
from tests.schedulers.fuser.support import assert_same_step, randn, real
from tests.schedulers.test_on_gpu import KINDS, kernel

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("own_streams", [False, True])
def test_new_threads_launch_one_kernel_at_once(kind, own_streams):
    calls = [kernel(kind, support.randn(4096, 96, seed=seed) + seed) for seed in range(3)]
    expected = [call() for call in calls]
    torch.cuda.synchronize()

    def work(call):
        if not own_streams:
            return [call() for _ in range(100)]
        with torch.cuda.stream(torch.cuda.Stream()):
            return [call() for _ in range(100)]

    with ThreadPoolExecutor(len(calls)) as threads:
        found = list(threads.map(work, calls))
    torch.cuda.synchronize()
    assert all((torch.stack(own) == wanted).all() for own, wanted in zip(found, expected, strict=True))


@pytest.mark.parametrize("kind", [KINDS[2], KINDS[-1]])
def test_a_profiler_hears_of_a_launch_that_gives_the_same_bits(kind):
    call, heard = kernel(kind, support.randn(4096, 96)), []
    expected, hook, listen = call(), triton.knobs.runtime.launch_enter_hook, heard.append
    hook.add(listen)
    try:
        assert torch.equal(call(), expected)
    finally:
        hook.remove(listen)
    assert len(heard) == 1


@pytest.mark.parametrize("inductor_wins", [False, True])
def test_max_autotune_in_cuda_graphs(inductor_wins, monkeypatch, tmp_path):
    def norm(x, weight):
        return F.layer_norm(x, weight.shape, weight)

    def timed(calls, turns):
        times, kinds = time_us(calls, turns), [type(call.func.__self__) for call in calls]
        assert min(times) > 0
        return [
            t / 100 if inductor_wins and k is ByInductor else t for t, k in zip(times, kinds, strict=True)
        ]

    time_us = contest.time_us
    monkeypatch.setattr(contest, "time_us", timed)
    monkeypatch.setattr(contest, "RIVALS", 2)
    monkeypatch.setattr(verdicts, "_known", {})
    monkeypatch.setattr(verdicts.compiling, "cache_folder", lambda: tmp_path)
    compiled = torch.compile(norm, **real(max_autotune=True, **{"triton.cudagraphs": True}))
    for _ in range(4):
        assert_same_step(compiled, norm, randn(512, 2000), randn(2000))
    assert len(verdicts._known) >= 2
    assert not inductor_wins or all(verdict.params is None for verdict in verdicts._known.values())
