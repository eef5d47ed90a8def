"""Inductor times nothing outside the lock that it is given."""

import threading

from torch._inductor.fx_passes import pad_mm
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from schedulers import torch_internals


def test_kernels_and_padded_products_are_timed_under_the_lock(monkeypatch):
    lock = threading.Lock()
    monkeypatch.setattr(CachingAutotuner, "bench", lambda self: lock.locked())
    monkeypatch.setitem(vars(benchmarker), "benchmark_gpu", lambda call, warmup: lock.locked())
    torch_internals.tune_while_holding(lock)
    assert CachingAutotuner.bench(None)
    assert pad_mm.get_do_bench()(print)
    assert not lock.locked()
